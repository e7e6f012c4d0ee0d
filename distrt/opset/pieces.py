"""Ops that only micro-batching adds, to bring a shared value into another layout."""

from __future__ import annotations

from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Shard
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import Array, TensorType


@dataclass(frozen=True)
class RowIndices(Op):
    """`(context)` gives the positions that this micro-batch has on an axis of the full batch."""

    sharding: Shard
    batch: int
    rows: int

    def infer(self, context: TensorType) -> TensorType:
        return context.with_shape([self.sharding.outer * self.rows * self.sharding.inner])

    def compute(self, xp: ArrayModule, context: Array) -> Array:
        outer, inner = self.sharding.outer, self.sharding.inner
        starts = (xp.arange(outer)[:, None] * self.batch + context[1:]) * inner
        return (starts + xp.arange(self.rows * inner)).reshape(-1)


@dataclass(frozen=True)
class OnlyAt(Op):
    """`(a, b, context)` gives `a` in the micro-batch that begins at row `start`, and else `b`."""

    start: int

    def infer(self, a: TensorType, b: TensorType, context: TensorType) -> TensorType:
        return a

    def compute(self, xp: ArrayModule, a: Array, b: Array, context: Array) -> Array:
        return xp.where(context[1] == self.start, a, b)

    def vjp(
        self, dy: TensorLike, y: TensorLike, a: TensorLike, b: TensorLike, context: TensorLike
    ) -> tuple[TensorLike, None, None]:
        return self(dy, dy.scalar(0), context), None, None  # b is zero, or state
