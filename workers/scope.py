"""A worker's portions of tensors, in flat memory that never moves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from distrt.buffers import BufferKind, Moment, Role, buffer_dtype, has_only_share, padded_size
from distrt.ir.slices import Portion
from distrt.ir.strides import View
from distrt.ir.types import Array, DType
from distrt.kernels.backend import Backend
from distrt.protocol import Piece

_CACHED_RUNS = 256

Runs: TypeAlias = Sequence[Sequence[Array]]


class _Tensor(NamedTuple):
    dtype: DType
    portion: Portion
    whole: range  # its array's elements, and the zeros that pad them
    share: range  # those that this worker updates


class _Buffer(NamedTuple):
    """Buffers of one kind and dtype that are made together share their `memory`."""

    memory: Array
    dtype: DType
    origin: int  # where the array's first element lies, or would lie if it had more than a share


class Scope:
    """A buffer is made, as zeros, when it is first needed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tensors: dict[str, _Tensor] = {}
        self._buffers: dict[str, dict[BufferKind, _Buffer]] = defaultdict(dict)
        self._runs: dict[tuple[tuple[str, ...], tuple[BufferKind, ...], bool], Runs] = {}

    def declare(self, name: str, dtype: DType, portion: Portion, share: range | None) -> None:
        """Only the share can change, when a tensor gains holders. No plan is bound to a share."""
        whole = range(padded_size(portion.size))
        tensor = _Tensor(dtype, portion, whole, whole if share is None else share)
        if self._tensors.setdefault(name, tensor) != tensor:
            self._tensors[name] = tensor
            self._drop([name], has_only_share)

    def dtype_of(self, name: str) -> DType:
        return self._tensors[name].dtype

    def portion_of(self, name: str) -> Portion:
        return self._tensors[name].portion

    def array(self, name: str, kind: BufferKind, view: View | None = None) -> Array:
        self._allocate([name], kind)
        view = view or View.dense(self._tensors[name].portion.shape)
        return self._window(self._buffers[name][kind], view)

    def piece(self, piece: Piece) -> Array:
        name, kind, block = piece
        return self.array(name, kind, self._tensors[name].portion.view_of(block))

    def runs(self, names: tuple[str, ...], *kinds: BufferKind) -> Runs:
        """As few flat arrays as cover `names` and the zeros that pad them, one for each kind."""
        return self._covering(names, kinds, False)

    def shares(self, names: tuple[str, ...], *kinds: BufferKind) -> Runs:
        """The same for this worker's shares. Its share of an unsharded state is all of it."""
        return self._covering(names, kinds, True)

    def forget(self, optimizer: int) -> None:
        self._drop(self._buffers, lambda k: isinstance(k, Moment) and k.optimizer == optimizer)

    def reset(self, names: tuple[str, ...], kind: BufferKind) -> None:
        """A master becomes its value, and any other buffer zeros."""
        earlier = tuple(name for name in names if kind in self._buffers[name])
        self._allocate(names, kind)
        if kind is Role.MASTER:
            for master, value in self.shares(names, kind, Role.VALUE):
                self._backend.xp.copyto(master, value, casting="unsafe")
            return
        for (run,) in self._covering(earlier, (kind,), has_only_share(kind)):
            self._backend.clear(run)

    def _drop(self, names: Iterable[str], is_dropped: Callable[[BufferKind], bool]) -> None:
        for buffers in map(self._buffers.__getitem__, names):
            for kind in list(filter(is_dropped, buffers)):
                del buffers[kind]
        self._runs.clear()

    def _covering(
        self, names: tuple[str, ...], kinds: tuple[BufferKind, ...], in_shares: bool
    ) -> Runs:
        if (runs := self._runs.get((names, kinds, in_shares))) is None:
            if len(self._runs) >= _CACHED_RUNS:
                self._runs.clear()
            for kind in kinds:
                self._allocate(names, kind)
            runs = self._runs[names, kinds, in_shares] = [
                [self._window(buffer, View.dense((len(part),), part.start)) for buffer in buffers]
                for buffers, part in self._stretches(names, kinds, in_shares)
            ]
        return runs

    def _allocate(self, names: Iterable[str], kind: BufferKind) -> None:
        missing: dict[DType, set[str]] = defaultdict(set)
        for name in names:
            if kind not in self._buffers[name]:
                missing[buffer_dtype(self._tensors[name].dtype, kind)].add(name)
        for dtype, some in missing.items():
            parts = self._in_order(some, has_only_share(kind))
            memory = self._backend.allocate(sum(map(len, parts.values())) * dtype.itemsize)
            self._backend.clear(memory)
            start = 0
            for name, part in parts.items():
                self._buffers[name][kind] = _Buffer(memory, dtype, start - part.start)
                start += len(part)

    def _stretches(
        self, names: Iterable[str], kinds: Sequence[BufferKind], in_shares: bool
    ) -> list[tuple[list[_Buffer], range]]:
        """Join the tensors whose buffers are neighbours in every kind."""
        stretches: list[tuple[list[_Buffer], range]] = []
        open_ends: dict[tuple[tuple[int, int], ...], int] = {}  # where each stretch would go on
        for name, part in self._in_order(names, in_shares).items():
            buffers = [self._buffers[name][kind] for kind in kinds]
            position = open_ends.pop(_addresses(buffers, part.start), len(stretches))
            if position == len(stretches):
                stretches.append((buffers, part[:0]))
            first, so_far = stretches[position]
            stretches[position] = first, range(so_far.start, so_far.stop + len(part))
            open_ends[_addresses(buffers, part.stop)] = position
        return stretches

    def _in_order(self, names: Iterable[str], in_shares: bool) -> dict[str, range]:
        """Each one's elements. The order is one for every kind, so that runs are long, and for a
        worker that replaces this one, so that it rounds its sums alike.
        """
        tensors = {name: self._tensors[name] for name in sorted(names)}
        ordered = sorted(tensors.items(), key=lambda pair: pair[1].share != pair[1].whole)
        return {name: one.share if in_shares else one.whole for name, one in ordered}

    def _window(self, buffer: _Buffer, view: View) -> Array:
        start = buffer.origin * buffer.dtype.itemsize
        return self._backend.window(buffer.memory, start, buffer.dtype, view)


def _addresses(buffers: Iterable[_Buffer], offset: int) -> tuple[tuple[int, int], ...]:
    return tuple((id(buffer.memory), buffer.origin + offset) for buffer in buffers)
