"""The cross-entropy of logits whose classes are divided among shards."""

from __future__ import annotations

from dataclasses import dataclass

from distrt.errors import ProgramError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, TensorType
from distrt.opset.softmax import CrossEntropy


@dataclass(frozen=True, kw_only=True)
class ShardedCrossEntropy(CrossEntropy):
    """`(logits, labels, context)` gives a term of each row's loss. The members' terms add up to it.

    The labels count among all the `classes`, which make `units` equal runs. A member has the
    logits of its span of `divide(units, shards)`. Every member is given the loss's whole gradient.
    """

    classes: int
    units: int
    shards: int

    def infer(self, logits: TensorType, labels: TensorType, *context: TensorType) -> TensorType:
        return super().infer(logits, labels)

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        raise ProgramError(f"{self.name} runs only on a pipeline's workers")

    def vjp(self, dy: TensorLike, y: TensorLike, *operands: TensorLike) -> list[TensorLike | None]:  # type: ignore[override]
        return [ShardedCrossEntropyGrad(self)(dy, *operands), None, None]

    def split(self, logits: TensorType, labels: TensorType, *context: TensorType) -> Axes:
        rows = range(labels.ndim)
        return Axes([[*rows, None], rows, [None]], [rows])

    def flops(self, logits: TensorType, labels: TensorType, *context: TensorType) -> int:
        return super().flops(logits, labels)


@dataclass(frozen=True)
class ShardedCrossEntropyGrad(Op):
    """`(dy, logits, labels, context)` gives the gradient of a member's logits."""

    loss: ShardedCrossEntropy

    def infer(self, dy: TensorType, logits: TensorType, *_: TensorType) -> TensorType:
        return logits

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        return self.loss.compute(xp, *operands)
