"""A sum of half values that is never rounded to their type."""

from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.op import Op
from distrt.ir.types import FLOAT32, Array, TensorType


@dataclass(frozen=True)
class Widened(Op):
    """The one result of `op` as float32. Programs are differentiated before this is applied."""

    op: Op

    def infer(self, *operands: TensorType) -> TensorType:
        (result,) = self.op.result_types(operands)
        return result.with_dtype(FLOAT32)

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return self.op.compute(xp, *operands).astype(FLOAT32, copy=False)

    def flops(self, *operands: TensorType) -> int:
        return self.op.flops(*operands)
