"""A GPU worker's end of a link through host memory."""

from collections.abc import Sequence

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.backend import Backend
from distrt.workers.transport.link import Link, Tag


class StagedLink:
    rendezvous = False

    def __init__(self, host: Link, backend: Backend) -> None:
        self._host, self._backend = host, backend
        self.name = f"pinned memory and {host.name}"

    def reserve(self, nbytes: int) -> None:
        self._host.reserve(nbytes)

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        self._host.send(tag, [self._backend.download(array) for array in arrays])

    def receive(self, tag: Tag, into: Sequence[Array]) -> None:
        landed = [np.empty(array.shape, array.dtype) for array in into]
        self._host.receive(tag, landed)
        for target, source in zip(into, landed, strict=True):
            self._backend.upload(target, source)

    def close(self) -> None:
        self._host.close()
