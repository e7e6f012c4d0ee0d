"""The rarer elementwise functions, and the running product."""

from __future__ import annotations

from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import INT64, Array, TensorType
from distrt.opset.activations import Sigmoid
from distrt.opset.elementwise import Elementwise, Exp, Sqrt, Stepwise, Where
from distrt.opset.reduce import Cumsum


class Tan(Elementwise):
    ufunc, floats_only = "tan", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * (1 + y * y),)


class Arcsin(Elementwise):
    ufunc, floats_only = "arcsin", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy / Sqrt()((1 - x) * (1 + x)),)


class Arccos(Elementwise):
    ufunc, floats_only = "arccos", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (-dy / Sqrt()((1 - x) * (1 + x)),)


class Arctan2(Elementwise):
    ufunc, floats_only = "arctan2", True

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        square = a * a + b * b
        scaled = dy / Where()(square == 0, square.scalar(1), square)  # 0, not NaN, at the origin
        return scaled * b, -(scaled * a)


class Sinh(Elementwise):
    ufunc, floats_only = "sinh", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * Cosh()(x),)


class Cosh(Elementwise):
    ufunc, floats_only = "cosh", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * Sinh()(x),)


class Arcsinh(Elementwise):
    ufunc, floats_only = "arcsinh", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy / Cosh()(y),)


class Arccosh(Elementwise):
    ufunc, floats_only = "arccosh", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy / Sinh()(y),)


class Arctanh(Elementwise):
    ufunc, floats_only = "arctanh", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy / ((1 - x) * (1 + x)),)


class Expm1(Elementwise):
    ufunc, floats_only = "expm1", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * Exp()(x),)


class Log1p(Elementwise):
    ufunc, floats_only = "log1p", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy / (1 + x),)


class Logaddexp(Elementwise):
    ufunc, floats_only = "logaddexp", True

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        lead = Where()(a == b, a.scalar(0), a - b)  # equal infinities have no difference
        return dy * Sigmoid()(lead), dy * Sigmoid()(-lead)


class Ceil(Stepwise):
    ufunc, floats_only = "ceil", True


class Round(Stepwise):
    ufunc, floats_only = "rint", True


class Trunc(Stepwise):
    ufunc, floats_only = "trunc", True


@dataclass(frozen=True)
class Cumprod(Op):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cumprod(x, self.axis, dtype=x.dtype)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        def sums_to_end(terms: TensorLike) -> TensorLike:
            return Cumsum(self.axis).vjp(terms, terms, terms)[0]

        # Dividing a factor out fails for zeros. The first gets the products without it, and
        # whatever follows it gets nothing.
        zero, one = x == 0, x.scalar(1)
        first = zero & (Cumsum(self.axis)(zero.astype(INT64)) == 1)
        without_first = sums_to_end(dy * self(Where()(first, one, x)))
        return (Where()(first, without_first, sums_to_end(dy * y) / Where()(zero, one, x)),)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], x.shape, whole=[self.axis])
