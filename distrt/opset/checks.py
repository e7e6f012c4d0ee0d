"""Conditions on values that must hold when a program runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from distrt.errors import CheckError, DTypeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import REPLICATE, Axes, Shard, Split
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import BOOL, Array, TensorType


class _Unanimous(Axes):
    """Every micro-batch that gets past the op has the same result, whichever rows it saw."""

    def follow(self, position: int, rows: Shard) -> Split:
        return Split((rows,), (REPLICATE,))


@dataclass(frozen=True)
class Check(Op):
    """`(flags)` fails the call unless each is as `expected`, and else gives one true value."""

    message: str = field(repr=False)
    expected: bool = True

    def infer(self, flags: TensorType) -> TensorType:
        if flags.dtype != BOOL:
            raise DTypeError(f"expected booleans, got {flags}")
        return flags.with_shape(())

    def compute(self, xp: ArrayModule, flags: Array) -> Array:
        xp.require(flags if self.expected else ~flags, CheckError(self.message))
        return xp.ones((), BOOL)

    def split(self, flags: TensorType) -> Axes:
        return _Unanimous([range(flags.ndim)], [[]])


@dataclass(frozen=True)
class Checked(Op):
    """`(x, passed)` gives `x`. Whatever needs it then needs the check too, which no pass drops."""

    widens = False

    def infer(self, x: TensorType, passed: TensorType) -> TensorType:
        passed.require_shape(())
        return x

    def compute(self, xp: ArrayModule, x: Array, passed: Array) -> Array:
        return x

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, passed: TensorLike
    ) -> tuple[TensorLike, None]:
        return dy, None

    def split(self, x: TensorType, passed: TensorType) -> Axes:
        return Axes([range(x.ndim), []], [range(x.ndim)])

    def is_linear(self, positions: frozenset[int]) -> bool:
        return positions == {0}

    def view(self, x: View) -> View:
        return x
