"""A worker's portions of tensors, in flat memory that never moves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distrt.buffers import BufferKind, Moment, Role, buffer_dtype, padded_size
from distrt.ir.slices import Portion
from distrt.ir.strides import View
from distrt.ir.types import Array, DType
from distrt.kernels.backend import Backend
from distrt.protocol import Piece

_CACHED_RUNS = 256


class _Buffer(NamedTuple):
    """Buffers of one kind and dtype that are made together share their `memory`."""

    memory: Array
    dtype: DType
    start: int  # in elements


class Scope:
    """A buffer is made, as zeros, when it is first needed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tensors: dict[str, tuple[DType, Portion]] = {}
        self._buffers: dict[tuple[str, BufferKind], _Buffer] = {}
        self._runs: dict[tuple[tuple[str, ...], tuple[BufferKind, ...]], list[list[Array]]] = {}

    def declare(self, name: str, dtype: DType, portion: Portion) -> None:
        self._tensors.setdefault(name, (dtype, portion))

    def dtype_of(self, name: str) -> DType:
        return self._tensors[name][0]

    def _portion(self, name: str) -> Portion:
        return self._tensors[name][1]

    def array(self, name: str, kind: BufferKind, view: View | None = None) -> Array:
        self._allocate([name], kind)
        return self._window(
            self._buffers[name, kind], view or View.dense(self._portion(name).shape)
        )

    def piece(self, piece: Piece) -> Array:
        return self.array(piece.name, piece.kind, self._portion(piece.name).view_of(piece.block))

    def runs(self, names: tuple[str, ...], *kinds: BufferKind) -> Sequence[Sequence[Array]]:
        """As few flat arrays as cover `names` and the zeros that pad them, one for each kind."""
        if (runs := self._runs.get((names, kinds))) is None:
            if len(self._runs) >= _CACHED_RUNS:
                self._runs.clear()
            for kind in kinds:
                self._allocate(names, kind)
            runs = self._runs[names, kinds] = [
                [self._window(buffer, View.dense((size,))) for buffer in buffers]
                for buffers, size in self._stretches(names, kinds)
            ]
        return runs

    def forget(self, optimizer: int) -> None:
        for name, kind in list(self._buffers):
            if isinstance(kind, Moment) and kind.optimizer == optimizer:
                del self._buffers[name, kind]
        self._runs.clear()

    def reset(self, names: tuple[str, ...], kind: BufferKind) -> None:
        """A master becomes its value, and any other buffer zeros."""
        earlier = tuple(name for name in names if (name, kind) in self._buffers)
        self._allocate(names, kind)
        if kind is Role.MASTER:
            for master, value in self.runs(names, kind, Role.VALUE):
                self._backend.xp.copyto(master, value, casting="unsafe")
            return
        for (run,) in self.runs(earlier, kind):
            self._backend.clear(run)

    def _allocate(self, names: Iterable[str], kind: BufferKind) -> None:
        missing: dict[DType, set[str]] = defaultdict(set)
        for name in names:
            if (name, kind) not in self._buffers:
                missing[buffer_dtype(self._tensors[name][0], kind)].add(name)
        for dtype, some in missing.items():
            # In one order for every kind, so that runs are long, and for a worker that replaces
            # this one, so that it rounds its sums alike.
            sizes = {name: self._size(name) for name in sorted(some)}
            memory, start = self._backend.allocate(sum(sizes.values()) * dtype.itemsize), 0
            self._backend.clear(memory)
            for name, size in sizes.items():
                self._buffers[name, kind] = _Buffer(memory, dtype, start)
                start += size

    def _stretches(
        self, names: Iterable[str], kinds: Sequence[BufferKind]
    ) -> list[tuple[list[_Buffer], int]]:
        """Join the tensors whose buffers are neighbours in every kind."""
        stretches: list[tuple[list[_Buffer], int]] = []
        open_ends: dict[tuple[tuple[int, int], ...], int] = {}  # where each stretch would go on
        for name in sorted(set(names)):
            buffers, size = [self._buffers[name, kind] for kind in kinds], self._size(name)
            position = open_ends.pop(_addresses(buffers, 0), len(stretches))
            if position == len(stretches):
                stretches.append((buffers, 0))
            stretches[position] = stretches[position][0], stretches[position][1] + size
            open_ends[_addresses(buffers, size)] = position
        return stretches

    def _size(self, name: str) -> int:
        return padded_size(self._portion(name).size)

    def _window(self, buffer: _Buffer, view: View) -> Array:
        start = buffer.start * buffer.dtype.itemsize
        return self._backend.window(buffer.memory, start, buffer.dtype, view)


def _addresses(buffers: Iterable[_Buffer], offset: int) -> tuple[tuple[int, int], ...]:
    return tuple((id(buffer.memory), buffer.start + offset) for buffer in buffers)
