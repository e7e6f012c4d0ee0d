"""Pooling over any number of spatial axes, channels first. An average is a sum over a count."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distrt.errors import DTypeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import BOOL, Array, Shape, TensorType
from distrt.opset.summing import accumulator
from distrt.opset.window import Window


def _per_channel(window: Window, operands: int) -> Axes:
    labels = [0, 1, *[None] * window.rank]
    return Axes([labels] * operands, [labels], within_rows=True)


@dataclass(frozen=True)
class MaxPool(Op):
    """The largest element in each place of the window. Padding never wins."""

    window: Window

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype == BOOL:
            raise DTypeError(f"expected numbers, got {x}")
        return self.window.slide(x)

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        kind = self.window.slide(TensorType.of(x))
        y = xp.full(kind.shape, -math.inf if kind.is_float else np.iinfo(x.dtype).min, x.dtype)
        for _, at, read in self.window.taps(x.shape[2:]):
            xp.maximum(y[at], x[read], out=y[at])
        return y

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (MaxPoolGrad(self.window)(dy, y, x),)

    def split(self, x: TensorType) -> Axes:
        return _per_channel(self.window, 1)

    def flops(self, x: TensorType) -> int:
        return self.window.slide(x).size * self.window.volume


@dataclass(frozen=True)
class MaxPoolGrad(Op):
    """`(dy, y, x)` gives each place's gradient to the first of its largest elements."""

    window: Window

    def infer(self, dy: TensorType, y: TensorType, x: TensorType) -> TensorType:
        return x

    def compute(self, xp: ArrayModule, dy: Array, y: Array, x: Array) -> Array:
        dx, waiting = xp.zeros(x.shape, x.dtype), xp.ones(y.shape, BOOL)
        for _, at, read in self.window.taps(x.shape[2:]):
            wins = ((x[read] == y[at]) | xp.isnan(x[read])) & waiting[at]
            dx[read] += xp.where(wins, dy[at], 0)
            waiting[at] ^= wins
        return dx

    def flops(self, dy: TensorType, y: TensorType, x: TensorType) -> int:
        return 4 * y.size * self.window.volume


@dataclass(frozen=True)
class SumPool(Op):
    """The sum over each place of the window."""

    window: Window

    def infer(self, x: TensorType) -> TensorType:
        return self.window.slide(x.require_float())

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        dtype = accumulator(x.dtype, self.window.volume)
        y = xp.zeros(self.window.slide(TensorType.of(x)).shape, dtype)
        for _, at, read in self.window.taps(x.shape[2:]):
            y[at] += x[read]
        return y.astype(x.dtype, copy=False)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (SumPoolGrad(self.window, x.shape[2:])(dy),)

    def split(self, x: TensorType) -> Axes:
        return _per_channel(self.window, 1)

    def flops(self, x: TensorType) -> int:
        return self.window.slide(x).size * self.window.volume

    def is_linear(self, positions: frozenset[int]) -> bool:
        return True


@dataclass(frozen=True)
class SumPoolGrad(Op):
    """`(dy)` gives the gradient of an input of `sizes`."""

    window: Window
    sizes: Shape

    def infer(self, dy: TensorType) -> TensorType:
        return dy.with_shape((*dy.shape[:2], *self.sizes))

    def compute(self, xp: ArrayModule, dy: Array) -> Array:
        dx = xp.zeros((*dy.shape[:2], *self.sizes), accumulator(dy.dtype, self.window.volume))
        for _, at, read in self.window.taps(self.sizes):
            dx[read] += dy[at]
        return dx.astype(dy.dtype, copy=False)

    def flops(self, dy: TensorType) -> int:
        return dy.size * self.window.volume
