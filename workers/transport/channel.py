"""Orders and results between the driver and a worker on its node, with no Ray call between."""

import pickle
import select
from collections.abc import Sequence
from typing import Any

from distrt.workers.transport.link import Tag
from distrt.workers.transport.shm import ShmLink
from distrt.workers.transport.wire import pickled


class Channel(ShmLink):
    """Carries pickles, which is safe since only a holder of the pipeline's secret gets one."""

    def put(self, attempt: int, value: Any) -> None:
        parts = pickled(value)
        size = sum(map(len, parts))
        start = end = self._claim(size)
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
