"""The link from a worker to itself, for when it has two stages."""

from collections.abc import Sequence

from distrt.ir.types import Array
from distrt.kernels.backend import Backend, copy_of
from distrt.workers.transport.link import Tag


class LocalLink:
    """A worker's own order puts every send before its receive."""

    name = "a copy"
    rendezvous = sends_in_background = False
    shared_bytes = 0

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._held: dict[Tag, list[Array]] = {}

    def reserve(self, nbytes: int) -> None:
        """Copies are allocated as they are made."""

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        if self._held and next(iter(self._held)).attempt != tag.attempt:
            self._held.clear()
        self._held[tag] = [copy_of(self._backend, array) for array in arrays]

    def receive(self, tag: Tag, into: Sequence[Array]) -> None:
        for target, source in zip(into, self._held.pop(tag), strict=True):
            self._backend.xp.copyto(target, source)

    def close(self) -> None:
        self._held.clear()
