"""Links between threads of one process."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import TypeAlias

from distrt.ir.types import Array
from distrt.workers.transport.link import NOWHERE, HostLink, Link, Tag, pack
from distrt.workers.watch import POLL_SECONDS, Watch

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
            letter = self._inbox.get(timeout=POLL_SECONDS)
        except Empty:
            return
        if letter is None:
            self._inbox.put(None)  # for the next wait
            raise self._lost()
        self._arrived[letter[0]] = letter[1], NOWHERE


def connect_threads(watches: Sequence[Watch]) -> list[dict[int, Link]]:
    """Each worker's links to all the others."""
    links: list[dict[int, Link]] = [{} for _ in watches]
    for first, second in itertools.combinations(range(len(watches)), 2):
        there: Mailbox = SimpleQueue()
        back: Mailbox = SimpleQueue()
        links[first][second] = QueueLink(second, watches[first], back, there)
        links[second][first] = QueueLink(first, watches[second], there, back)
    return links
