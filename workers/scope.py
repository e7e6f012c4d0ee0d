"""A worker's parameters, gradients and optimizer state, in flat buffers that never move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from distrt.ir.strides import View
from distrt.ir.types import Array, DType, TensorType
from distrt.kernels.backend import Backend, aligned

BufferKind: TypeAlias = Hashable
"""Which array of a parameter: `VALUE`, `GRADIENT`, or an optimizer's id and a moment's number."""
VALUE, GRADIENT = "value", "gradient"

_CACHED_RUNS = 256


@dataclass(eq=False)
class _Group:
    """Parameters of one dtype that arrived together. Each layer is a buffer with one layout."""

    dtype: DType
    nbytes: int = 0
    buffers: dict[BufferKind, Array] = field(default_factory=dict)


class Scope:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._homes: dict[str, tuple[_Group, int, TensorType]] = {}
        self._runs: dict[tuple[BufferKind, tuple[str, ...]], list[Array]] = {}

    def declare(self, types: Mapping[str, TensorType]) -> None:
        """Make room for the names that are new. A layer takes memory only once it is used."""
        groups: dict[DType, _Group] = {}
        for name, kind in types.items():
            if name not in self._homes:
                group = groups.setdefault(kind.dtype, _Group(kind.dtype))
                self._homes[name] = (group, group.nbytes, kind)
                group.nbytes += aligned(kind.nbytes)

    def array(self, name: str, layer: BufferKind = VALUE, view: View | None = None) -> Array:
        group, start, kind = self._homes[name]
        return self._window(group, layer, start, view or View.dense(kind.shape))

    def runs(self, names: tuple[str, ...], layer: BufferKind) -> Sequence[Array]:
        """As few flat arrays as cover `names`, with the zeros that pad them."""
        if (layer, names) not in self._runs:
            if len(self._runs) >= _CACHED_RUNS:
                self._runs.clear()
            self._runs[layer, names] = [
                self._window(group, layer, start, View.dense((size // group.dtype.itemsize,)))
                for group, start, size in self._stretches(names)
            ]
        return self._runs[layer, names]

    def forget(self, optimizer: int) -> None:
        for group, _, _ in self._homes.values():
            for layer in [k for k in group.buffers if isinstance(k, tuple) and k[0] == optimizer]:
                del group.buffers[layer]
        self._runs.clear()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._homes)

    def _stretches(self, names: Iterable[str]) -> list[tuple[_Group, int, int]]:
        spans: dict[_Group, list[tuple[int, int]]] = defaultdict(list)
        for group, start, kind in map(self._homes.__getitem__, names):
            spans[group].append((start, aligned(kind.nbytes)))
        stretches: list[tuple[_Group, int, int]] = []
        for group, found in spans.items():
            for start, size in sorted(found):
                if stretches and stretches[-1][0] is group and sum(stretches[-1][1:]) == start:
                    start, size = stretches[-1][1], stretches.pop()[2] + size
                stretches.append((group, start, size))
        return stretches

    def _window(self, group: _Group, layer: BufferKind, start: int, view: View) -> Array:
        if layer not in group.buffers:
            group.buffers[layer] = self._backend.allocate(group.nbytes)
            self._backend.clear(group.buffers[layer])
        return self._backend.window(group.buffers[layer], start, group.dtype, view)
