"""The geometry of a window that slides over the axes after batch and channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from distrt.errors import ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.types import Array, Shape, TensorType
from distrt.opset.summing import accumulator

Index: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis. `padding` is (before, after), and a negative one crops."""

    kernel: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def volume(self) -> int:
        return math.prod(self.kernel)

    @property
    def extent(self) -> Shape:
        """How far the window reaches, gaps included."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def is_pointwise(self) -> bool:
        return set(self.kernel + self.stride) == {1} and set(self.padding) == {(0, 0)}

    def places(self, sizes: Shape) -> Shape:
        """How many places the window takes along axes of these sizes."""
        padded = [size + sum(pair) for size, pair in zip(sizes, self.padding, strict=True)]
        if any(size < extent for size, extent in zip(padded, self.extent, strict=True)):
            raise ShapeError(
                f"expected sizes of at least the window's {list(self.extent)}, "
                f"got {padded} after padding"
            )
        spans = zip(padded, self.extent, self.stride, strict=True)
        return tuple((size - extent) // stride + 1 for size, extent, stride in spans)

    def slide(self, x: TensorType) -> TensorType:
        """The type with one element for each place of the window in `x`."""
        x.require_rank(self.rank + 2)
        return x.with_shape((*x.shape[:2], *self.places(x.shape[2:])))

    def taps(self, sizes: Shape) -> Iterator[tuple[int, Index, Index]]:
        """Each element of the kernel: its number, the places where it misses the padding, and
        what it reads there. Both indices begin with the batch and channel axes."""
        places = self.places(sizes)
        axes = [
            [self._reach(axis, tap, size, places[axis]) for tap in range(self.kernel[axis])]
            for axis, size in enumerate(sizes)
        ]
        whole = (slice(None), slice(None))
        for number, spans in enumerate(itertools.product(*axes)):
            at, read = zip(*spans, strict=True)
            yield number, whole + at, whole + read

    def unfold(self, xp: ArrayModule, x: Array) -> Array:
        """What the window sees, as `[batch, channels, volume, *places]`. Padding is zero."""
        if self.is_pointwise:
            return x[:, :, None]
        columns = xp.zeros((*x.shape[:2], self.volume, *self.places(x.shape[2:])), x.dtype)
        for number, at, read in self.taps(x.shape[2:]):
            columns[:, :, number][at] = x[read]
        return columns

    def fold(self, xp: ArrayModule, columns: Array, sizes: Shape) -> Array:
        """Add each element of `columns` to where `unfold` would read it."""
        if self.is_pointwise:
            return columns[:, :, 0]
        x = xp.zeros((*columns.shape[:2], *sizes), accumulator(columns.dtype, self.volume))
        for number, at, read in self.taps(sizes):
            x[read] += columns[:, :, number][at]
        return x.astype(columns.dtype, copy=False)

    def _reach(self, axis: int, tap: int, size: int, places: int) -> tuple[slice, slice]:
        stride, shift = self.stride[axis], tap * self.dilation[axis] - self.padding[axis][0]
        first, last = max(0, -(shift // stride)), min(places - 1, (size - 1 - shift) // stride)
        if last < first:
            return slice(0, 0), slice(0, 0)
        read = slice(first * stride + shift, last * stride + shift + 1, stride)
        return slice(first, last + 1), read

    def __str__(self) -> str:
        parts = ["x".join(map(str, self.kernel))]
        if set(self.stride) != {1}:
            parts.append(f"stride {list(self.stride)}")
        if set(self.padding) != {(0, 0)}:
            parts.append(f"padding {list(self.padding)}")
        if set(self.dilation) != {1}:
            parts.append(f"dilation {list(self.dilation)}")
        return " ".join(parts)
