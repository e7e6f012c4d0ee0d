"""The contract of a link between two workers, and what all links through host memory share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from distrt.errors import ClusterError, WorkerLostError
from distrt.ir.types import Array
from distrt.kernels.backend import aligned
from distrt.workers.watch import Watch


class Tag(NamedTuple):
    attempt: int
    message: int


class Link(Protocol):
    """One end. Every wait ends in an error if the attempt is aborted or the peer dies."""

    name: str
    rendezvous: bool  # if so, both ends must take their messages in one order
    sends_in_background: bool  # if so, a message travels while its sender computes

    @property
    def shared_bytes(self) -> int:
        """The shared host memory that it sends through, which no backend counts."""

    def reserve(self, nbytes: int) -> None:
        """Expect this many bytes to be sent and not yet received. More must still work."""

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        """The arrays may be strided, and may be overwritten as soon as this returns."""

    def receive(self, tag: Tag, into: Sequence[Array]) -> None:
        """Fill dense arrays. Messages of earlier attempts are dropped."""

    def close(self) -> None: ...


Message: TypeAlias = tuple[Array, int]
"""Flat bytes, and their position in the sender's memory if they lie there."""
Merge: TypeAlias = Callable[[Array, Array], object]
"""Puts an array that has come into its target, which is the first argument."""
NOWHERE = -1
SPIN_SECONDS = 3e-4  # before a wait sleeps, since waking takes longer than a small stage does


class HostLink:
    """Matches messages by tag, in whatever order they arrive."""

    rendezvous = sends_in_background = False

    def __init__(self, peer: int, watch: Watch) -> None:
        self._peer, self._watch = peer, watch
        self._arrived: dict[tuple[int, int], Message] = {}  # by tag
        self._attempt = 0

    @property
    def shared_bytes(self) -> int:
        return 0

    def reserve(self, nbytes: int) -> None:
        """Buffers come from the heap unless a link says otherwise."""

    def receive(self, tag: Tag, into: Sequence[Array], merge: Merge | None = None) -> None:
        """`merge` reads the arrays where they lie in the message, in place of a copy."""
        while tag not in self._arrived:
            self._watch.check()
            self._wait()
        data, position = self._arrived.pop(tag)
        start = 0
        for target in into:
            source = np.ndarray(target.shape, target.dtype, data, start)
            if merge:
                merge(target, source)
            else:
                target[...] = source
            start += aligned(target.nbytes)
        if start != len(data):
            raise ClusterError(f"expected {start} bytes from worker {self._peer}, got {len(data)}")
        self._release(data, position)
        if tag.attempt != self._attempt:
            self._attempt = tag.attempt
            for stale in [other for other in self._arrived if other[0] < tag.attempt]:
                self._release(*self._arrived.pop(stale))

    def _release(self, data: Array, position: int) -> None:
        """A message is no longer needed."""

    def _wait(self) -> None:
        """Move what has come into `_arrived`, waiting for no longer than `POLL_SECONDS`."""
        raise NotImplementedError

    def _lost(self) -> WorkerLostError:
        return WorkerLostError(f"the link to worker {self._peer} was cut")


def message_bytes(arrays: Sequence[Array]) -> int:
    return sum([aligned(array.nbytes) for array in arrays])


def pack(arrays: Sequence[Array], data: Array | None = None) -> Array:
    """Copy `arrays` into `data`, or into a new message whose padding leaks nothing."""
    data = np.zeros(message_bytes(arrays), np.uint8) if data is None else data
    start = 0
    for source in arrays:
        np.ndarray(source.shape, source.dtype, data, start)[...] = source
        start += aligned(source.nbytes)
    return data
