"""Ops that put elements in order, or settle which of several writes to one place counts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import INT64, Array, TensorType
from distrt.opset.elementwise import Where
from distrt.opset.index import AddAlong, TakeAlong, positions_along


@dataclass(frozen=True)
class Argsort(Op):
    """The positions that sort each line along `axis`. Equal elements keep their order, and NaN
    counts as the largest."""

    axis: int
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(INT64)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        if not self.descending:
            return xp.argsort(x, self.axis, kind="stable").astype(INT64)
        # Negating would fail for unsigned integers, and leave NaN at the end.
        order = xp.argsort(xp.flip(x, self.axis), self.axis, kind="stable").astype(INT64)
        return x.shape[self.axis] - 1 - xp.flip(order, self.axis)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], x.shape, whole=[self.axis])

    def flops(self, x: TensorType) -> int:
        return 20 * x.size * x.shape[self.axis].bit_length()


@dataclass(frozen=True)
class LastWriter(Op):
    """`(indices)` gives, for each of `size` places on `axis`, the last index that names it, or -1.

    Plain assignment would leave the winner among repeated indices to the device.
    """

    axis: int
    size: int

    def infer(self, indices: TensorType) -> TensorType:
        return indices.require_integer().with_axis(self.axis, self.size).with_dtype(INT64)

    def compute(self, xp: ArrayModule, indices: Array) -> Array:
        writers = xp.full(self.infer(TensorType.of(indices)).shape, -1, np.int32)
        turns = xp.arange(indices.shape[self.axis], dtype=np.int32)
        turns = turns.reshape(len(turns), *[1] * (indices.ndim - self.axis - 1))
        places = positions_along(xp, writers, indices, self.axis)
        xp.maximum.at(writers, places, xp.broadcast_to(turns, indices.shape))
        return writers.astype(INT64)

    def split(self, indices: TensorType) -> Axes:
        return Axes.broadcast([indices.shape], indices.shape, whole=[self.axis])


@dataclass(frozen=True)
class CombineAlong(Op):
    """As `AddAlong`, with another ufunc. Equal extremes share the gradient."""

    ufunc: Literal["multiply", "maximum", "minimum"]
    axis: int

    def infer(self, x: TensorType, indices: TensorType, values: TensorType) -> TensorType:
        return AddAlong(self.axis).infer(x, indices, values)

    def compute(self, xp: ArrayModule, x: Array, indices: Array, values: Array) -> Array:
        y, combine = x.copy(), getattr(xp, self.ufunc)
        places = list(positions_along(xp, x, indices, self.axis))
        targets = places[self.axis]
        # One index of every line at a time, since those never collide.
        for turn in range(indices.shape[self.axis]):
            layer = (*[slice(None)] * self.axis, slice(turn, turn + 1))
            places[self.axis] = targets[layer]
            y[tuple(places)] = combine(y[tuple(places)], values[layer])
        return y

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, indices: TensorLike, values: TensorLike
    ) -> tuple[TensorLike, None, TensorLike]:
        read, add = TakeAlong(self.axis), AddAlong(self.axis)
        if self.ufunc != "multiply":
            kept, chosen = (x == y).astype(x.dtype), (values == read(y, indices)).astype(x.dtype)
            share = dy / add(kept, indices, chosen)
            return kept * share, None, chosen * read(share, indices)
        # A factor can be divided out of a product only if it is not zero, so zeros are counted.
        zero, one, is_zero = x.scalar(0), x.scalar(1), (values == 0).astype(x.dtype)
        factors = values + is_zero
        scaled = dy * self(one.broadcast_to(x.shape), indices, factors)
        zeros = add(zero.broadcast_to(x.shape), indices, is_zero)
        dvalues = Where()(
            read(zeros, indices) == is_zero, read(scaled * x, indices) / factors, zero
        )
        return Where()(zeros == 0, scaled, zero), None, dvalues

    def split(self, x: TensorType, indices: TensorType, values: TensorType) -> Axes:
        return AddAlong(self.axis).split(x, indices, values)
