"""Orders and results between the driver and a worker on its node, with no Ray call between."""

import pickle
import select
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt.ir.types import INT64
from distrt.kernels.backend import aligned
from distrt.workers.transport.link import Tag
from distrt.workers.transport.shm import ShmLink


class Channel(ShmLink):
    """Carries pickles, which is safe since only a holder of the pipeline's secret gets one."""

    def put(self, attempt: int, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
        views = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        parts = [np.frombuffer(view, np.uint8) for view in views]
        sizes = np.array([len(parts), *map(len, parts)], INT64)
        self.send(Tag(attempt, 0), [sizes, *parts])

    def take(self) -> list[tuple[int, Any]]:
        """The attempt and the value of all that has come, in order."""
        self._drain()
        taken = []
        for tag in sorted(self._arrived):
            shared, release = self._arrived.pop(tag)
            data = shared.copy()
            release()
            count = int(data[:8].view(INT64)[0])
            start, parts = aligned(8 * (count + 1)), []
            for size in data[8 : 8 * (count + 1)].view(INT64).tolist():
                parts.append(data[start : start + size].data)
                start += aligned(size)
            taken.append((tag.attempt, pickle.loads(parts[0], buffers=parts[1:])))
        return taken


def wait_for_any(channels: Sequence[Channel], seconds: float | None) -> None:
    if not any(channel._arrived for channel in channels):
        poller = select.poll()
        for channel in channels:
            poller.register(channel._connection, select.POLLIN)
        poller.poll(None if seconds is None else max(0.0, seconds) * 1e3)
