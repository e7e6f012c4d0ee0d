"""A GPU worker's end of a link through host memory."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.cuda.backend import CudaBackend
from distrt.workers.transport.link import Link, Tag


def staged_name(host: str) -> str:
    return f"pinned memory and {host}"


class StagedLink:
    """A thread waits for the downloads and passes them on, while the worker queues more work.

    `host` must allow a send on one thread during a receive on another.
    """

    rendezvous = False

    def __init__(self, host: Link, backend: CudaBackend) -> None:
        self._host, self._backend = host, backend
        self.name = staged_name(host.name)
        self.sends_in_background = host.sends_in_background
        self._sender = futures.ThreadPoolExecutor(1, "distrt sender")
        self._pending = deque[futures.Future[None]]()
        backend.background.add(self)

    @property
    def shared_bytes(self) -> int:
        return self._host.shared_bytes

    def reserve(self, nbytes: int) -> None:
        self._later(lambda: self._host.reserve(nbytes))

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        downloads = [self._backend.downloads.start(array) for array in arrays]
        self._later(lambda: self._host.send(tag, [download.result() for download in downloads]))

    def receive(self, tag: Tag, into: Sequence[Array]) -> None:
        landed = [np.empty(array.shape, array.dtype) for array in into]
        self._host.receive(tag, landed)
        for target, source in zip(into, landed, strict=True):
            self._backend.upload(target, source)

    def finish(self) -> None:
        pending, self._pending = self._pending, deque()
        futures.wait(pending)
        for one in pending:
            one.result()

    def close(self) -> None:
        self._sender.shutdown()
        self._host.close()

    def _later(self, work: Callable[[], None]) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        self._pending.append(self._sender.submit(work))
