"""Ops that treat each element alone, broadcasting their operands as NumPy does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from distrt.errors import DTypeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import BOOL, Array, DType, TensorType, broadcast_shapes, common_dtype


class Elementwise(Op):
    """By default, the array library's function named `ufunc`.

    A `vjp` here may return gradients of the result's shape; they are summed to the operand's.
    """

    ufunc: ClassVar[str] = ""
    floats_only: ClassVar[bool] = False
    numbers_only: ClassVar[bool] = False  # refuses booleans

    def infer(self, *operands: TensorType) -> TensorType:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        result = TensorType(shape, common_dtype(*operands))
        if self.numbers_only and result.dtype == BOOL:
            raise DTypeError(f"expected numbers, got {result}; convert it with astype")
        return result.require_float() if self.floats_only else result

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return getattr(xp, self.ufunc)(*operands)

    def split(self, *operands: TensorType) -> Axes:
        shapes = [operand.shape for operand in operands]
        return Axes.broadcast(shapes, broadcast_shapes(*shapes))


class Predicate(Elementwise):
    """An elementwise op that answers true or false."""

    def infer(self, *operands: TensorType) -> TensorType:
        return super().infer(*operands).with_dtype(BOOL)


class Stepwise(Elementwise):
    """An elementwise op whose slope is zero wherever it has one."""

    def vjp(self, dy: TensorLike, y: TensorLike, *operands: TensorLike) -> list[None]:
        return [None] * len(operands)


class Identity(Elementwise):
    widens = False

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return operands[0]

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike | None]:
        return (dy,)

    def is_linear(self, positions: frozenset[int]) -> bool:
        return True

    def view(self, x: View) -> View:
        return x


class StopGradient(Identity):
    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[None]:
        return (None,)


class GradientGate(Op):
    """The first operand. It takes a gradient only in calls in which one of the others needs one."""

    widens = False

    def infer(self, x: TensorType, *conditions: TensorType) -> TensorType:
        return x

    def compute(self, xp: ArrayModule, x: Array, *conditions: Array) -> Array:
        return x

    def vjp(self, dy: TensorLike, y: TensorLike, *operands: TensorLike) -> list[TensorLike | None]:
        return [dy, *[None] * (len(operands) - 1)]


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0].with_dtype(self.dtype)

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return operands[0].astype(self.dtype)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy.astype(x.dtype),)

    def is_linear(self, positions: frozenset[int]) -> bool:
        return TensorType((), self.dtype).is_float


class Add(Elementwise):
    ufunc = "add"

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return dy, dy

    def is_linear(self, positions: frozenset[int]) -> bool:
        return len(positions) == 2


class Subtract(Elementwise):
    ufunc, numbers_only = "subtract", True

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return dy, -dy

    def is_linear(self, positions: frozenset[int]) -> bool:
        return len(positions) == 2


class Multiply(Elementwise):
    ufunc = "multiply"

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return dy * b, dy * a

    def is_linear(self, positions: frozenset[int]) -> bool:
        return len(positions) == 1


class Divide(Elementwise):
    ufunc, floats_only = "true_divide", True

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        scaled = dy / b
        return scaled, -(scaled * y)

    def is_linear(self, positions: frozenset[int]) -> bool:
        return positions == {0}


class FloorDivide(Stepwise):
    ufunc, numbers_only = "floor_divide", True


class Remainder(Elementwise):
    ufunc, numbers_only = "remainder", True

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return dy, -(dy * (a // b))


class Power(Elementwise):
    ufunc, numbers_only = "power", True

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        base, exponent = operands
        if exponent.dtype.kind == "i":
            error = DTypeError("power: expected a float base for a negative exponent")
            xp.require(exponent >= 0, error)
        return xp.power(base, exponent)

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        # The guards give 0, not NaN, for a zero exponent and for a zero base.
        lowered = Where()(b == 0, b, b - 1)
        return dy * b * a**lowered, dy * y * Log()(Where()(a == 0, a + 1, a))


class Maximum(Elementwise):
    ufunc = "maximum"

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return _share(dy, a > b, a == b), _share(dy, b > a, a == b)


class Minimum(Elementwise):
    ufunc = "minimum"

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[TensorLike, TensorLike]:
        return _share(dy, a < b, a == b), _share(dy, b < a, a == b)


def _share(dy: TensorLike, wins: TensorLike, ties: TensorLike) -> TensorLike:
    return Where()(wins, dy, Where()(ties, dy * 0.5, dy.scalar(0)))


class Where(Elementwise):
    ufunc = "where"

    def infer(self, *operands: TensorType) -> TensorType:
        condition, *choices = operands
        if condition.dtype != BOOL:
            raise DTypeError(f"expected a boolean condition, got {condition}")
        return super().infer(condition.with_dtype(choices[0].dtype), *choices)

    def vjp(
        self, dy: TensorLike, y: TensorLike, condition: TensorLike, a: TensorLike, b: TensorLike
    ) -> tuple[None, TensorLike, TensorLike]:
        zero = dy.scalar(0)
        return None, self(condition, dy, zero), self(condition, zero, dy)

    def is_linear(self, positions: frozenset[int]) -> bool:
        return positions == {1, 2}


class Negative(Elementwise):
    ufunc, numbers_only = "negative", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (-dy,)

    def is_linear(self, positions: frozenset[int]) -> bool:
        return True


class Abs(Elementwise):
    ufunc = "absolute"

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * Sign()(x),)


class Sign(Stepwise):
    ufunc, numbers_only = "sign", True


class Floor(Stepwise):
    ufunc, floats_only = "floor", True


class Exp(Elementwise):
    ufunc, floats_only = "exp", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * y,)


class Log(Elementwise):
    ufunc, floats_only = "log", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy / x,)


class Sqrt(Elementwise):
    ufunc, floats_only = "sqrt", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * 0.5 / y,)


class Sin(Elementwise):
    ufunc, floats_only = "sin", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * Cos()(x),)


class Cos(Elementwise):
    ufunc, floats_only = "cos", True

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (-(dy * Sin()(x)),)


class Erf(Elementwise):
    floats_only = True

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return xp.special("erf", *operands)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy * (2 / math.sqrt(math.pi)) * Exp()(-(x * x)),)


class Equal(Predicate):
    ufunc = "equal"


class NotEqual(Predicate):
    ufunc = "not_equal"


class Less(Predicate):
    ufunc = "less"


class LessEqual(Predicate):
    ufunc = "less_equal"


class Bitwise(Elementwise):
    """Logic on booleans, and on the bits of integers."""

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        if result.is_float:
            raise DTypeError(f"expected booleans or integers, got {result}")
        return result


class And(Bitwise):
    ufunc = "bitwise_and"


class Or(Bitwise):
    ufunc = "bitwise_or"


class Xor(Bitwise):
    ufunc = "bitwise_xor"


class Not(Bitwise):
    ufunc = "invert"


def is_sum(op: Op, operands: Sequence[TensorType]) -> bool:
    """Whether `op` adds two arrays of one type, so that neither is broadcast."""
    return type(op) is Add and operands[0] == operands[1]
