"""Inverses and determinants, which spatial transformers and flows need."""

from dataclasses import dataclass

from distrt.errors import ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.types import Array, TensorType
from distrt.opset.reduce import needs_whole
from distrt.tracing.expr import Expr


@dataclass(frozen=True)
class Inverse(Op):
    """Of the matrices on the last two axes."""

    def infer(self, x: TensorType) -> TensorType:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ShapeError(f"expected square matrices, got {x}")
        return x.require_float()

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.linalg.inv(x)

    def vjp(self, dy: Expr, y: Expr, x: Expr) -> tuple[Expr]:
        turned = y.swapaxes(-1, -2)
        return (-(turned @ dy @ turned),)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], x.shape, whole=[x.ndim - 2, x.ndim - 1])

    def flops(self, x: TensorType) -> int:
        return 2 * x.size * x.shape[-1]


@dataclass(frozen=True)
class Determinant(Op):
    """Its gradient exists here only where the matrix has an inverse."""

    def infer(self, x: TensorType) -> TensorType:
        return Inverse().infer(x).with_shape(x.shape[:-2])

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        return xp.linalg.det(x)

    def vjp(self, dy: Expr, y: Expr, x: Expr) -> tuple[Expr]:
        return ((dy * y)[..., None, None] * Inverse()(x).swapaxes(-1, -2),)

    def split(self, x: TensorType) -> Axes:
        return needs_whole(x, (x.ndim - 2, x.ndim - 1))
