"""Ops that make or rearrange arrays without computing on their elements."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

from distrt.errors import ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes, Regroup, Sharding
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, Shape, TensorType, broadcast_shapes, common_dtype


@dataclass(frozen=True)
class Constant(Op):
    """A host array that is part of the program. Two constants are equal only if they are one."""

    array: Array = field(repr=False)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def infer(self) -> TensorType:
        return TensorType.of(self.array)

    def compute(self, xp: ArrayModule) -> Array:
        return xp.asarray(self.array)

    def __str__(self) -> str:
        return f"constant{{{self.array.tolist()}}}" if self.array.size <= 4 else "constant"


class Rearrangement(Op):
    """Each element of the result is one of the operand's, or zero."""

    widens = False

    def is_linear(self, positions: frozenset[int]) -> bool:
        return True


@dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if math.prod(self.shape) != x.size or any(size < 0 for size in self.shape):
            raise ShapeError(f"expected a shape of {x.size} elements for {x}, got {self.shape}")
        return x.with_shape(self.shape)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return x.reshape(self.shape)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy.reshape(x.shape),)

    def split(self, x: TensorType) -> Regroup:
        return Regroup(x.shape, self.shape)

    def view(self, x: View) -> View | None:
        return x.reshaped(self.shape)

    def for_piece(self, sharding: Sharding, piece: TensorType, whole: TensorType) -> Op:
        return Reshape(piece.shape)


@dataclass(frozen=True)
class Transpose(Rearrangement):
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"expected each axis of {x} once, got {self.axes}")
        return x.with_shape(self._permute(x.shape))

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return x.transpose(self.axes)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy.transpose([self.axes.index(axis) for axis in range(x.ndim)]),)

    def split(self, x: TensorType) -> Axes:
        return Axes([range(x.ndim)], [self.axes])

    def view(self, x: View) -> View:
        return View(self._permute(x.shape), self._permute(x.strides), x.offset)

    def _permute(self, sizes: Shape) -> Shape:
        return tuple(sizes[axis] for axis in self.axes)


@dataclass(frozen=True)
class Broadcast(Rearrangement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise ShapeError(f"expected a shape that {x} broadcasts to, got {self.shape}")
        return x.with_shape(self.shape)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.broadcast_to(x, self.shape)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy.sum_to(x.shape),)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], self.shape)

    def view(self, x: View) -> View:
        kept = (0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True))
        return View(self.shape, (0,) * (len(self.shape) - len(x.shape)) + tuple(kept), x.offset)

    def for_piece(self, sharding: Sharding, piece: TensorType, whole: TensorType) -> Op:
        return Broadcast(piece.shape)


def _along(axis: int, positions: range) -> tuple[slice, ...]:
    if not positions:
        return (*[slice(None)] * axis, slice(0, 0))
    stop = positions.stop if positions.stop >= 0 else None
    return (*[slice(None)] * axis, slice(positions.start, stop, positions.step))


def _require_within(positions: range, size: int) -> None:
    if positions and not (0 <= positions[0] < size and 0 <= positions[-1] < size):
        raise ShapeError(f"expected positions below {size}, got {positions}")


@dataclass(frozen=True)
class Slice(Rearrangement):
    """Keep evenly spaced `positions` of one axis."""

    axis: int
    positions: range

    def infer(self, x: TensorType) -> TensorType:
        _require_within(self.positions, x.shape[self.axis])
        return x.with_axis(self.axis, len(self.positions))

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return x[_along(self.axis, self.positions)]

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (Spread(self.axis, self.positions, x.shape[self.axis])(dy),)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], x.shape, whole=[self.axis])

    def view(self, x: View) -> View:
        shape, strides = list(x.shape), list(x.strides)
        skipped = self.positions.start * strides[self.axis] if self.positions else 0
        shape[self.axis] = len(self.positions)
        strides[self.axis] *= self.positions.step
        return View(tuple(shape), tuple(strides), x.offset + skipped)


@dataclass(frozen=True)
class Spread(Rearrangement):
    """Put the operand at `positions` of an axis of `size` zeros: padding, and a slice undone."""

    axis: int
    positions: range
    size: int

    @property
    def index(self) -> tuple[slice, ...]:
        return _along(self.axis, self.positions)

    def infer(self, x: TensorType) -> TensorType:
        _require_within(self.positions, self.size)
        x.require_shape(x.with_axis(self.axis, len(self.positions)).shape)
        return x.with_axis(self.axis, self.size)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        y = xp.zeros(TensorType.of(x).with_axis(self.axis, self.size).shape, x.dtype)
        y[self.index] = x
        return y

    def add_to(self, xp: ArrayModule, total: Array, x: Array) -> None:
        part = total[self.index]
        xp.add(part, x, out=part)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (Slice(self.axis, self.positions)(dy),)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], x.shape, whole=[self.axis])


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    count: int = field(repr=False)  # of operands

    def infer(self, *parts: TensorType) -> TensorType:
        common_dtype(*parts)
        first = parts[0]
        for part in parts:
            if part.ndim != first.ndim or part.with_axis(self.axis) != first.with_axis(self.axis):
                raise ShapeError(
                    f"expected shapes that differ only on axis {self.axis}, got {first} and {part}"
                )
        return first.with_axis(self.axis, sum(part.shape[self.axis] for part in parts))

    def compute(self, xp: ArrayModule, *parts: Array) -> Array:
        return xp.concatenate(parts, self.axis)

    def vjp(self, dy: TensorLike, y: TensorLike, *parts: TensorLike) -> list[TensorLike]:
        ends = itertools.accumulate((part.shape[self.axis] for part in parts), initial=0)
        return [Slice(self.axis, range(*span))(dy) for span in itertools.pairwise(ends)]

    def split(self, *parts: TensorType) -> Axes:
        labels = [None if axis == self.axis else axis for axis in range(parts[0].ndim)]
        return Axes([labels] * len(parts), [labels])

    def is_linear(self, positions: frozenset[int]) -> bool:
        return len(positions) == self.count
