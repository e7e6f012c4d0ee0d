"""Orders and results between the driver and a worker on its node, with no Ray call between."""

import pickle
import select
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

from distrt.workers.transport.link import Tag
from distrt.workers.transport.shm import ShmLink
from distrt.workers.transport.wire import pickled
from distrt.workers.watch import Watch

_RECENT_MESSAGES = 16  # a size that comes back this often is worth keeping the room for
_LEAST_BYTES = 1 << 18  # a segment this small is not worth leaving


class Channel(ShmLink):
    """Carries pickles, which is safe since only a holder of the pipeline's secret gets one."""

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


def wait_for_any(channels: Sequence[Channel], seconds: float | None) -> None:
    if not any(channel._arrived for channel in channels):
        poller = select.poll()
        for channel in channels:
            poller.register(channel._inbox, select.POLLIN)
        poller.poll(None if seconds is None else max(0.0, seconds) * 1e3)
