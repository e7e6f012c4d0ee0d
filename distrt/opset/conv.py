"""Convolution over any number of spatial axes, channels first, and its two gradients.

The three ops are one trilinear form seen from its three sides, so each one's gradients are the
other two.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from distrt.errors import ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes, Labels
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, Shape, TensorType, common_dtype
from distrt.opset.summing import product
from distrt.opset.window import Window


@dataclass(frozen=True)
class Conv(Op):
    """`(x, weight)` on `[batch, in, *sizes]` and `[out, in / groups, *kernel]`, with no flip."""

    window: Window
    groups: int = 1

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        common_dtype(x.require_float(), weight)
        slid = self.window.slide(x)
        weight.require_shape((*weight.shape[:2], *self.window.kernel))
        if x.shape[1] != weight.shape[1] * self.groups:
            raise ShapeError(
                f"expected {weight.shape[1] * self.groups} input channels for the weight {weight} "
                f"in {self.groups} group(s), got {x}"
            )
        if weight.shape[0] % self.groups:
            raise ShapeError(f"expected filters that {self.groups} groups share out, got {weight}")
        return slid.with_axis(1, weight.shape[0])

    def compute(self, xp: ArrayModule, x: Array, weight: Array) -> Array:
        y = product(xp, self.filters(weight), self.columns(xp, x))
        return y.reshape(x.shape[0], weight.shape[0], *self.window.places(x.shape[2:]))

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, weight: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return ConvInputGrad(self, x.shape[2:])(dy, weight), ConvWeightGrad(self)(dy, x)

    def split(self, x: TensorType, weight: TensorType) -> Axes:
        inputs, filters, outputs = self.labels()
        return Axes([inputs, filters], [outputs], within_rows=True)

    def flops(self, x: TensorType, weight: TensorType) -> int:
        return 2 * self.infer(x, weight).size * math.prod(weight.shape[1:])

    def is_linear(self, positions: frozenset[int]) -> bool:
        return len(positions) == 1

    def labels(self) -> tuple[Labels, Labels, Labels]:
        """The split labels of the input, the weight and the output."""
        rest = [None] * self.window.rank
        return ["batch", None, *rest], [None, None, *rest], ["batch", None, *rest]

    def filters(self, weight: Array) -> Array:
        """The weight as `[groups, out / groups, depth]`."""
        depth = math.prod(weight.shape[1:])
        return weight.reshape(self.groups, weight.shape[0] // self.groups, depth)

    def columns(self, xp: ArrayModule, x: Array) -> Array:
        """What the filters see, as `[batch, groups, depth, places]`."""
        depth = x.shape[1] // self.groups * self.window.volume
        places = math.prod(self.window.places(x.shape[2:]))
        return self.window.unfold(xp, x).reshape(x.shape[0], self.groups, depth, places)

    def grouped(self, y: Array) -> Array:
        """An output as `[batch, groups, out / groups, places]`."""
        batch, channels, *places = y.shape
        return y.reshape(batch, self.groups, channels // self.groups, math.prod(places))


@dataclass(frozen=True)
class ConvInputGrad(Op):
    """`(dy, weight)` gives the gradient of an input of `sizes`: a transposed convolution."""

    conv: Conv
    sizes: Shape

    def infer(self, dy: TensorType, weight: TensorType) -> TensorType:
        weight.require_rank(dy.require_rank(len(self.sizes) + 2).ndim)
        x = dy.with_shape((dy.shape[0], weight.shape[1] * self.conv.groups, *self.sizes))
        dy.require_shape(self.conv.infer(x, weight).shape)
        return x

    def compute(self, xp: ArrayModule, dy: Array, weight: Array) -> Array:
        conv, window = self.conv, self.conv.window
        columns = xp.matmul(conv.filters(weight).swapaxes(1, 2), conv.grouped(dy))
        shape = (dy.shape[0], weight.shape[1] * conv.groups, window.volume, *dy.shape[2:])
        return window.fold(xp, columns.reshape(shape), self.sizes)

    def vjp(
        self, ddx: TensorLike, dx: TensorLike, dy: TensorLike, weight: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return self.conv(ddx, weight), ConvWeightGrad(self.conv)(dy, ddx)

    def split(self, dy: TensorType, weight: TensorType) -> Axes:
        inputs, filters, outputs = self.conv.labels()
        return Axes([outputs, filters], [inputs], within_rows=True)

    def flops(self, dy: TensorType, weight: TensorType) -> int:
        return 2 * dy.size * math.prod(weight.shape[1:])

    def is_linear(self, positions: frozenset[int]) -> bool:
        return len(positions) == 1


@dataclass(frozen=True)
class ConvWeightGrad(Op):
    """`(dy, x)` gives the gradient of the weight."""

    conv: Conv

    def infer(self, dy: TensorType, x: TensorType) -> TensorType:
        conv = self.conv
        weight = dy.with_shape((dy.shape[1], x.shape[1] // conv.groups, *conv.window.kernel))
        dy.require_shape(conv.infer(x, weight).shape)
        return weight

    def compute(self, xp: ArrayModule, dy: Array, x: Array) -> Array:
        # Joining batch and places gives one deep product, not a weight-sized result per row.
        dy_wide, x_wide = (
            part.transpose(1, 2, 0, 3).reshape(*part.shape[1:3], part.shape[0] * part.shape[3])
            for part in (self.conv.grouped(dy), self.conv.columns(xp, x))
        )
        shape = self.infer(TensorType.of(dy), TensorType.of(x)).shape
        return product(xp, dy_wide, x_wide.swapaxes(1, 2)).reshape(shape)

    def vjp(
        self, ddw: TensorLike, dw: TensorLike, dy: TensorLike, x: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return self.conv(x, ddw), ConvInputGrad(self.conv, x.shape[2:])(dy, ddw)

    def split(self, dy: TensorType, x: TensorType) -> Axes:
        inputs, filters, outputs = self.conv.labels()
        return Axes([outputs, inputs], [filters])

    def flops(self, dy: TensorType, x: TensorType) -> int:
        return 2 * dy.size * math.prod(self.infer(dy, x).shape[1:])

    def is_linear(self, positions: frozenset[int]) -> bool:
        return len(positions) == 1
