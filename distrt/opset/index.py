"""Ops that read or write at positions given by an array."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from distrt.errors import IndexRangeError, ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import INT64, Array, TensorType, common_dtype
from distrt.opset.summing import accumulator


def out_of_range(size: int, from_end: bool) -> IndexRangeError:
    return IndexRangeError(f"expected indices from {-size if from_end else 0} to {size - 1}")


def checked(xp: ArrayModule, indices: Array, size: int, from_end: bool = True) -> Array:
    """`indices` as positions from the start. With `from_end`, negative ones count from the end."""
    indices = indices.astype(INT64)
    lowest = -size if from_end else 0
    xp.require((indices >= lowest) & (indices < size), out_of_range(size, from_end))
    return indices % max(size, 1)


@dataclass(frozen=True)
class Take(Op):
    """`(x, indices)` puts the shape of `indices` in the place of `axis`. An embedding is one."""

    axis: int
    from_end: bool = True

    widens = False

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return x.with_axis(self.axis, *indices.require_integer().shape)

    def compute(self, xp: ArrayModule, x: Array, indices: Array) -> Array:
        positions = checked(xp, indices, x.shape[self.axis], self.from_end)
        if x.flags.c_contiguous:
            return xp.take(x, positions, self.axis)
        return x[(*[slice(None)] * self.axis, xp.asarray(positions))]  # `take` would copy all of x

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, indices: TensorLike
    ) -> tuple[TensorLike, None]:
        return TakeGrad(self.axis, x.shape[self.axis])(dy, indices), None

    def split(self, x: TensorType, indices: TensorType) -> Axes:
        before, after = range(self.axis), range(self.axis + 1, x.ndim)
        picks = [("index", axis) for axis in range(indices.ndim)]
        return Axes([[*before, None, *after], picks], [[*before, *picks, *after]])

    def is_linear(self, positions: frozenset[int]) -> bool:
        return positions == {0}


@dataclass(frozen=True)
class TakeGrad(Op):
    """`(values, indices)` adds what `Take` read back into an axis of `size` zeros."""

    axis: int
    size: int

    def infer(self, values: TensorType, indices: TensorType) -> TensorType:
        before, after = values.shape[: self.axis], values.shape[self.axis + indices.ndim :]
        values.require_shape((*before, *indices.require_integer().shape, *after))
        return values.with_shape((*before, self.size, *after))

    def compute(self, xp: ArrayModule, values: Array, indices: Array) -> Array:
        shape = self.infer(TensorType.of(values), TensorType.of(indices)).shape
        total = xp.zeros(shape, values.dtype)
        self.add_to(xp, total, values, indices)
        return total

    def add_to(self, xp: ArrayModule, total: Array, values: Array, indices: Array) -> None:
        before, indices = [slice(None)] * self.axis, checked(xp, indices, self.size)
        index, dtype = (*before, indices), accumulator(values.dtype, indices.size)
        if indices.size == 1:  # nothing repeats, and a plain addition is far quicker
            total[index] = total[index] + values
        elif dtype == values.dtype:
            xp.scatter_add(total, index, values)
        else:
            rows, places = xp.distinct(indices, self.size)  # so as not to widen a large table
            sums = total[(*before, rows)].astype(dtype)
            xp.scatter_add(sums, (*before, places), values.astype(dtype))
            total[(*before, rows)] = sums.astype(total.dtype)

    def vjp(
        self, dy: TensorLike, y: TensorLike, values: TensorLike, indices: TensorLike
    ) -> tuple[TensorLike, None]:
        return Take(self.axis)(dy, indices), None

    def split(self, values: TensorType, indices: TensorType) -> Axes:
        after = self.axis + indices.ndim
        return Axes(
            [range(values.ndim), range(self.axis, after)],
            [[*range(self.axis), None, *range(after, values.ndim)]],
        )


def _require_aligned(x: TensorType, indices: TensorType, axis: int) -> None:
    indices.require_integer()
    if x.ndim != indices.ndim or x.with_axis(axis).shape != indices.with_axis(axis).shape:
        raise ShapeError(f"expected indices shaped like {x} except on axis {axis}, got {indices}")


def positions_along(xp: ArrayModule, x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The index tuple that picks `indices` along `axis`, and every position of the other axes."""
    return tuple(
        checked(xp, indices, size)
        if other == axis
        else xp.arange(size).reshape([size if a == other else 1 for a in range(x.ndim)])
        for other, size in enumerate(x.shape)
    )


@dataclass(frozen=True)
class TakeAlong(Op):
    """`(x, indices)`, where each line along `axis` has indices of its own."""

    axis: int

    widens = False

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _require_aligned(x, indices, self.axis)
        return x.with_shape(indices.shape)

    def compute(self, xp: ArrayModule, x: Array, indices: Array) -> Array:
        return x[positions_along(xp, x, indices, self.axis)]

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, indices: TensorLike
    ) -> tuple[TensorLike, None]:
        return TakeAlongGrad(self.axis, x.shape[self.axis])(dy, indices), None

    def split(self, x: TensorType, indices: TensorType) -> Axes:
        picks = range(x.ndim)
        return Axes([[None if axis == self.axis else axis for axis in picks], picks], [picks])


@dataclass(frozen=True)
class TakeAlongGrad(Op):
    """`(values, indices)` adds what `TakeAlong` read back into an axis of `size` zeros."""

    axis: int
    size: int

    def infer(self, values: TensorType, indices: TensorType) -> TensorType:
        values.require_shape(indices.require_integer().shape)
        return values.with_axis(self.axis, self.size)

    def compute(self, xp: ArrayModule, values: Array, indices: Array) -> Array:
        total = xp.zeros(TensorType.of(values).with_axis(self.axis, self.size).shape, values.dtype)
        self.add_to(xp, total, values, indices)
        return total

    def add_to(self, xp: ArrayModule, total: Array, values: Array, indices: Array) -> None:
        sums = total.astype(accumulator(total.dtype, indices.shape[self.axis]), copy=False)
        positions = positions_along(xp, total, indices, self.axis)
        xp.scatter_add(sums, positions, values.astype(sums.dtype, copy=False))
        if sums.dtype != total.dtype:
            xp.copyto(total, sums)


@dataclass(frozen=True)
class SumOfParts(Op):
    """The sum of several ops that have `add_to`. Each takes the next `count` of the operands."""

    parts: tuple[tuple[Op, int], ...] = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return self.parts[0][0].result_types(operands[: self.parts[0][1]])[0]

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        kind, rest = self.infer(*map(TensorType.of, operands)), iter(operands)
        total = xp.zeros(kind.shape, kind.dtype)
        for op, count in self.parts:
            assert op.add_to is not None
            op.add_to(xp, total, *itertools.islice(rest, count))
        return total


@dataclass(frozen=True)
class AddAlong(Op):
    """`(x, indices, values)` gives `x` with `values` added where `TakeAlong` would read."""

    axis: int

    def infer(self, x: TensorType, indices: TensorType, values: TensorType) -> TensorType:
        _require_aligned(x, indices, self.axis)
        common_dtype(x, values.require_shape(indices.shape))
        return x

    def compute(self, xp: ArrayModule, x: Array, indices: Array, values: Array) -> Array:
        y = x.copy()
        TakeAlongGrad(self.axis, x.shape[self.axis]).add_to(xp, y, values, indices)
        return y

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, indices: TensorLike, values: TensorLike
    ) -> tuple[TensorLike, None, TensorLike]:
        return dy, None, TakeAlong(self.axis)(dy, indices)

    def split(self, x: TensorType, indices: TensorType, values: TensorType) -> Axes:
        return Axes.broadcast([x.shape] * 3, x.shape, whole=[self.axis])
