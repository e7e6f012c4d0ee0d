"""Special functions that no composition of other ops gives to full precision, by SciPy's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array
from distrt.opset.elementwise import Elementwise, Exp, Sign, Where

_ROOT_PI, _ROOT_TAU = math.sqrt(math.pi), math.sqrt(math.tau)


@dataclass(frozen=True)
class Special(Elementwise):
    """One of the functions in `SLOPES`."""

    function: str

    floats_only = True

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return xp.special(self.function, operands[0])

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * SLOPES[self.function](x, y),)


@dataclass(frozen=True)
class Zeta(Elementwise):
    """Hurwitz's: the sum of `(x + k) ** -order` over every `k` from 0 up."""

    order: int

    floats_only = True

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return xp.special("zeta", float(self.order), operands[0])

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * -self.order * Zeta(self.order + 1)(x),)


def _over(y: TensorLike, x: TensorLike) -> TensorLike:
    """A Bessel function of order one, over its argument."""
    return Where()(x == 0, x.scalar(0.5), y / Where()(x == 0, x.scalar(1), x))


SLOPES: Mapping[str, Callable[[TensorLike, TensorLike], TensorLike]] = {
    "erfc": lambda x, y: -2 / _ROOT_PI * Exp()(-(x * x)),
    "erfcx": lambda x, y: 2 * x * y - 2 / _ROOT_PI,
    "erfinv": lambda x, y: _ROOT_PI / 2 * Exp()(y * y),
    "ndtri": lambda x, y: _ROOT_TAU * Exp()(y * y / 2),
    "log_ndtr": lambda x, y: Exp()(-(y + x * x / 2)) / _ROOT_TAU,
    "gammaln": lambda x, y: Special("digamma")(x),
    "digamma": lambda x, y: Zeta(2)(x),
    "i0": lambda x, y: Special("i1")(x),
    "i1": lambda x, y: Special("i0")(x) - _over(y, x),
    "i0e": lambda x, y: Special("i1e")(x) - Sign()(x) * y,
    "i1e": lambda x, y: Special("i0e")(x) - Sign()(x) * y - _over(y, x),
}
"""Each from the argument and the function's value."""
