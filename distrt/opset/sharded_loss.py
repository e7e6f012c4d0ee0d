"""The cross-entropy and the log-softmax of logits whose classes are divided among shards.

Each stays one op until its gradient is known, so that an output layer can run in chunks with it.
transforms/sharded_losses.py then writes it out.
"""

from __future__ import annotations

from dataclasses import dataclass

from distrt.errors import ProgramError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, TensorType
from distrt.opset.collectives import Across, AllReduce
from distrt.opset.elementwise import Exp
from distrt.opset.softmax import CrossEntropy, LogSoftmax


def _needs_workers(op: Op) -> ProgramError:
    return ProgramError(f"{op.name} runs only on a pipeline's workers")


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
        raise _needs_workers(self)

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
    padding: int = 0  # zeros after each row

    def infer(self, dy: TensorType, logits: TensorType, *_: TensorType) -> TensorType:
        return logits.with_axis(logits.ndim - 1, logits.shape[-1] + self.padding)

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        raise _needs_workers(self)


@dataclass(frozen=True)
class ShardedLogSoftmax(LogSoftmax):
    """`(logits, context)` gives a member's share of the log-softmax over all the `classes`."""

    classes: int
    shards: int

    def infer(self, x: TensorType, *context: TensorType) -> TensorType:
        return super().infer(x)

    def compute(self, xp: ArrayModule, *operands: Array) -> Array:
        raise _needs_workers(self)

    def vjp(self, dy: TensorLike, y: TensorLike, *operands: TensorLike) -> tuple[TensorLike, None]:  # type: ignore[override]
        own = dy.sum(self.axis, keepdims=True)
        return dy - Exp()(y) * AllReduce(Across.SHARDS, self.shards)(own, operands[1]), None

    def split(self, x: TensorType, *context: TensorType) -> Axes:
        labels = [None if axis == self.axis else axis for axis in range(x.ndim)]
        return Axes([labels, [None]], [labels])
