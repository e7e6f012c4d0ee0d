"""Activations, and the op that fuses one with the bias before it and the residual after it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, TensorType
from distrt.opset.elementwise import Elementwise

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


class Activation(Elementwise):
    """A function of one float, given with its derivative."""

    floats_only = True

    def function(self, xp: ArrayModule, x: Array) -> Array:
        raise NotImplementedError

    def slope(self, xp: ArrayModule, x: Array) -> Array:
        raise NotImplementedError

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return self.function(xp, *operands)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (ActivationGrad(self)(dy, x),)


class Relu(Activation):
    def function(self, xp: ArrayModule, x: Array) -> Array:
        return xp.maximum(x, 0)

    def slope(self, xp: ArrayModule, x: Array) -> Array:
        return (x > 0).astype(x.dtype)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        # The result is positive where `x` is, and the next layer keeps it anyway.
        return (ActivationGrad(self)(dy, y),)


class Tanh(Activation):
    def function(self, xp: ArrayModule, x: Array) -> Array:
        return xp.tanh(x)

    def slope(self, xp: ArrayModule, x: Array) -> Array:
        return 1 - xp.square(xp.tanh(x))


class Sigmoid(Activation):
    def function(self, xp: ArrayModule, x: Array) -> Array:
        return 1 / (1 + xp.exp(-x))

    def slope(self, xp: ArrayModule, x: Array) -> Array:
        return self.function(xp, x) * self.function(xp, -x)


class Silu(Activation):
    def function(self, xp: ArrayModule, x: Array) -> Array:
        return x * Sigmoid().function(xp, x)

    def slope(self, xp: ArrayModule, x: Array) -> Array:
        gate = Sigmoid().function(xp, x)
        return gate * (1 + x * (1 - gate))


class Gelu(Activation):
    def function(self, xp: ArrayModule, x: Array) -> Array:
        return 0.5 * x * (1 + xp.special("erf", x * math.sqrt(0.5)))

    def slope(self, xp: ArrayModule, x: Array) -> Array:
        density = xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * (1 + xp.special("erf", x * math.sqrt(0.5))) + x * density


class GeluTanh(Activation):
    """GELU by the tanh approximation of Hendrycks and Gimpel (2016)."""

    def function(self, xp: ArrayModule, x: Array) -> Array:
        return 0.5 * x * (1 + self._gate(xp, x))

    def slope(self, xp: ArrayModule, x: Array) -> Array:
        gate, growth = self._gate(xp, x), _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        return 0.5 * (1 + gate + x * (1 - gate * gate) * growth)

    def _gate(self, xp: ArrayModule, x: Array) -> Array:
        return xp.tanh(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))


@dataclass(frozen=True)
class ActivationGrad(Elementwise):
    """`(dy, x[, bias])` gives `dy * slope(x + bias)`."""

    activation: Activation

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        dy, x, *bias = operands
        return dy * self.activation.slope(xp, x + bias[0] if bias else x)


@dataclass(frozen=True)
class Epilogue(Elementwise):
    """`(x, bias[, residual])` gives `activation(x + bias) + residual` in one pass over memory.

    The bias runs along the last axis, and the residual has the shape of `x`.
    """

    activation: Activation | None

    def infer(self, *operands: TensorType) -> TensorType:
        x, bias, *residual = operands
        bias.require_shape(x.shape[-1:])
        for term in residual:
            term.require_shape(x.shape)
        return super().infer(*operands).require_float()

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        x, bias, *residual = operands
        y = self.activation.function(xp, x + bias) if self.activation else x + bias
        return y + residual[0] if residual else y

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, bias: TensorLike, *residual: TensorLike
    ) -> list[TensorLike]:
        dx = ActivationGrad(self.activation)(dy, x, bias) if self.activation else dy
        return [dx, dx, *(dy for _ in residual)]

    def is_linear(self, positions: frozenset[int]) -> bool:
        return self.activation is None and positions == {0, 1, 2}
