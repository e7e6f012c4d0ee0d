"""Links between threads of one process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeAlias, TypeVar

from distrt.ir.types import Array
from distrt.workers.transport.link import NOWHERE, HostLink, Link, Tag, pack
from distrt.workers.watch import POLL_SECONDS, Watch

Key = TypeVar("Key")
Item = TypeVar("Item")
Mailbox: TypeAlias = "SimpleQueue[tuple[Tag, Array] | None]"
"""None says that nothing more will come."""


class QueueLink(HostLink):
    name = "queue"

    def __init__(self, peer: int, watch: Watch, inbox: Mailbox, outbox: Mailbox) -> None:
        super().__init__(peer, watch)
        self._inbox, self._outbox = inbox, outbox

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        self._outbox.put((tag, pack(arrays)))

    def close(self) -> None:
        self._outbox.put(None)

    def _wait(self) -> None:
        try:
            if letter := take_letter(self._inbox):
                self._arrived[letter[0]] = letter[1], NOWHERE
        except OSError:
            raise self._lost() from None


def take_letter(inbox: Mailbox) -> tuple[Tag, Array] | None:
    """None if none comes soon."""
    try:
        letter = inbox.get(timeout=POLL_SECONDS)
    except Empty:
        return None
    if letter is None:
        inbox.put(None)  # for the next wait
        raise ConnectionResetError
    return letter


class OnDemand(dict[Key, Item]):
    """Makes each item when it is first asked for. Iteration gives only those made so far."""

    def __init__(self, make: Callable[[Key], Item]) -> None:
        self._make = make

    def __missing__(self, key: Key) -> Item:
        # Threads that ask at once must all get the same item.
        return self.setdefault(key, self._make(key))


def connect_threads(watches: Sequence[Watch]) -> list[dict[int, Link]]:
    """Each worker's links, by peer. Few of all the pairs ever talk, so each opens on first use."""
    mailboxes = OnDemand[tuple[int, int], Mailbox](lambda sender_and_receiver: SimpleQueue())

    def open_link(worker: int, peer: int) -> Link:
        return QueueLink(peer, watches[worker], mailboxes[peer, worker], mailboxes[worker, peer])

    return [OnDemand(partial(open_link, worker)) for worker in range(len(watches))]
