"""Normalisations. Gradients work the statistics out again, which is cheaper than keeping them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, TensorType, common_dtype
from distrt.opset.reduce import needs_whole, reduced
from distrt.opset.summing import summed


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return summed(x, axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _standardize(
    xp: ArrayModule, x: Array, axes: tuple[int, ...], eps: float, center: bool = True
) -> tuple[Array, Array]:
    """The normalised values, and the factor that scaled them."""
    x = x - _mean(x, axes) if center else x
    factor = 1 / xp.sqrt(_mean(x * x, axes) + eps)
    return x * factor, factor


def _standardize_grad(
    xp: ArrayModule, dy: Array, x: Array, axes: tuple[int, ...], eps: float, center: bool = True
) -> Array:
    y, factor = _standardize(xp, x, axes, eps, center)
    dx = dy - y * _mean(dy * y, axes)
    return (dx - _mean(dy, axes) if center else dx) * factor


@dataclass(frozen=True)
class LayerNorm(Op):
    """`(x, weight, bias)` over the last axis. Without `center` it is an RMS norm."""

    eps: float
    center: bool = True

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        common_dtype(x, weight.require_shape(x.shape[-1:]), bias.require_shape(x.shape[-1:]))
        return x.require_float()

    def compute(self, xp: ArrayModule, x: Array, weight: Array, bias: Array) -> Array:
        return _standardize(xp, x, (-1,), self.eps, self.center)[0] * weight + bias

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, weight: TensorLike, bias: TensorLike
    ) -> tuple[TensorLike, TensorLike, TensorLike]:
        return (
            LayerNormGrad(self.eps, self.center)(dy, x, weight),
            LayerNormWeightGrad(self.eps, self.center)(dy, x),
            dy.sum_to(bias.shape),
        )

    def split(self, x: TensorType, weight: TensorType, bias: TensorType) -> Axes:
        return Axes.broadcast([x.shape, weight.shape, bias.shape], x.shape, whole=[x.ndim - 1])


@dataclass(frozen=True)
class LayerNormGrad(Op):
    eps: float
    center: bool

    def infer(self, dy: TensorType, x: TensorType, weight: TensorType) -> TensorType:
        return x

    def compute(self, xp: ArrayModule, dy: Array, x: Array, weight: Array) -> Array:
        return _standardize_grad(xp, dy * weight, x, (-1,), self.eps, self.center)


@dataclass(frozen=True)
class LayerNormWeightGrad(Op):
    eps: float
    center: bool

    def infer(self, dy: TensorType, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[-1:])

    def compute(self, xp: ArrayModule, dy: Array, x: Array) -> Array:
        y, _ = _standardize(xp, x, (-1,), self.eps, self.center)
        return summed(dy * y, range(x.ndim - 1))


@dataclass(frozen=True)
class Standardize(Op):
    """Zero mean and unit variance over `axes`: the heart of batch, instance and group norm."""

    axes: tuple[int, ...]
    eps: float

    def infer(self, x: TensorType) -> TensorType:
        return x.require_float()

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return _standardize(xp, x, self.axes, self.eps)[0]

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (StandardizeGrad(self.axes, self.eps)(dy, x),)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], x.shape, whole=self.axes)


@dataclass(frozen=True)
class BatchNorm(Standardize):
    """`Standardize` by a batch's own statistics, under the name that users know it by."""


@dataclass(frozen=True)
class StandardizeGrad(Op):
    axes: tuple[int, ...]
    eps: float

    def infer(self, dy: TensorType, x: TensorType) -> TensorType:
        return x

    def compute(self, xp: ArrayModule, dy: Array, x: Array) -> Array:
        return _standardize_grad(xp, dy, x, self.axes, self.eps)


@dataclass(frozen=True)
class RunningMoments(Op):
    """`(x, mean, variance)` gives the running statistics after seeing `x`, with no gradient.

    `momentum` is the share of the old value that stays.
    """

    axes: tuple[int, ...]
    momentum: float
    unbiased: bool

    def infer(
        self, x: TensorType, mean: TensorType, variance: TensorType
    ) -> tuple[TensorType, TensorType]:
        shape = reduced(x.require_float(), self.axes).shape
        return mean.require_shape(shape), variance.require_shape(shape)

    def compute(
        self, xp: ArrayModule, x: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array]:
        x = x.astype(mean.dtype, copy=False)
        center = _mean(x, self.axes)
        spread = _mean(xp.square(x - center), self.axes)
        if self.unbiased:
            count = math.prod(x.shape[axis] for axis in self.axes)
            spread = spread * (count / max(count - 1, 1))
        return (
            self.momentum * mean + (1 - self.momentum) * center.reshape(mean.shape),
            self.momentum * variance + (1 - self.momentum) * spread.reshape(mean.shape),
        )

    def vjp(
        self, dy: tuple[TensorLike, ...], y: tuple[TensorLike, ...], *operands: TensorLike
    ) -> list[None]:
        return [None] * 3

    def split(self, x: TensorType, mean: TensorType, variance: TensorType) -> Axes:
        rule = needs_whole(x, self.axes, results=2)
        return Axes([*rule.operands, *rule.results], rule.results)
