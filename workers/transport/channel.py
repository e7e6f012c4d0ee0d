"""Orders and results between the driver and a worker, with no Ray call between.

They are pickles, which is safe since only a holder of the pipeline's secret gets a channel.
"""

import pickle
import select
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from distrt.errors import WorkerLostError
from distrt.workers.transport.link import Tag
from distrt.workers.transport.shm import ShmLink
from distrt.workers.transport.stream import Stream, cut
from distrt.workers.transport.wire import pickled
from distrt.workers.watch import Watch

_RECENT_MESSAGES = 16  # a size that comes back this often is worth keeping the room for
_LEAST_BYTES = 1 << 18  # a segment this small is not worth leaving


class ShmChannel(ShmLink):
    """To a worker on the driver's node."""

    def __init__(self, peer: int, watch: Watch, connection: socket.socket) -> None:
        super().__init__(peer, watch, connection)
        self._reached = deque[int](maxlen=_RECENT_MESSAGES)  # how far into the segment

    def put(self, attempt: int, value: Any) -> None:
        parts = pickled(value)
        size = sum(map(len, parts))
        needed = max(size, _LEAST_BYTES, *self._reached)
        if len(self._ours) > 4 * needed:
            self._move(2 * needed)
        start = end = self._claim(size)
        self._reached.append(start + size)
        for part in parts:
            self._ours[end : end + len(part)] = part
            end += len(part)
        self._announce(Tag(attempt, 0), start, size)

    def take(self) -> list[tuple[int, Any]]:
        """The attempt and the value of all that has come, in order."""
        self._drain()
        taken = []
        for tag in sorted(self._arrived):
            data, position = self._arrived.pop(tag)
            taken.append((tag[0], pickle.loads(data)))
            self._release(data, position)
        return taken

    def fileno(self) -> int:
        return self._inbox.fileno()

    def has_arrivals(self) -> bool:
        """Those that `poll` would not show."""
        return bool(self._arrived)


class TcpChannel:
    """To a worker on another node."""

    def __init__(self, connection: socket.socket) -> None:
        self._stream = Stream(connection)

    def put(self, attempt: int, value: Any) -> None:
        self._stream.send(Tag(attempt, 0), pickled(value))

    def take(self) -> list[tuple[int, Any]]:
        letters = []
        try:
            while letter := self._stream.read(waits=False):
                letters.append(letter)
        except OSError:
            raise WorkerLostError("the channel was cut") from None
        return [(tag.attempt, pickle.loads(data)) for tag, data in letters]

    def fileno(self) -> int:
        return self._stream.connection.fileno()

    def has_arrivals(self) -> bool:
        return False

    def close(self) -> None:
        cut(self._stream.connection)
        self._stream.close()


Channel: TypeAlias = ShmChannel | TcpChannel


def channel_over(connection: socket.socket) -> Channel:
    is_local = connection.family == socket.AF_UNIX
    return ShmChannel(0, Watch(), connection) if is_local else TcpChannel(connection)


def wait_for_any(channels: Sequence[Channel], seconds: float | None) -> None:
    if not any(channel.has_arrivals() for channel in channels):
        poller = select.poll()
        for channel in channels:
            poller.register(channel, select.POLLIN)
        poller.poll(None if seconds is None else max(0.0, seconds) * 1e3)
