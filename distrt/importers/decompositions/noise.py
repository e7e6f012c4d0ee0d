"""Random tensors. Like dropout masks, they depend only on the call, the site and the position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distrt.ir.arrays import ArrayModule
from distrt.ir.op import Op
from distrt.ir.types import FLOAT64, Array, DType, Shape, TensorType
from distrt.ops.arithmetic import cos, log, sqrt
from distrt.opset.dropout import GAMMA, mix
from distrt.tracing.expr import Expr, evaluator


@dataclass(frozen=True)
class Uniform(Op):
    """`(context)` gives numbers strictly between 0 and 1, which float32 holds exactly."""

    shape: Shape
    site: int

    def infer(self, context: TensorType) -> TensorType:
        return TensorType(self.shape, FLOAT64)

    def compute(self, xp: ArrayModule, context: Array) -> Array:
        key = mix(context[:1].astype(np.uint64) + np.uint64((self.site + 1) * GAMMA % 2**64))
        index = xp.arange(math.prod(self.shape), dtype=np.uint64)
        bits = mix(key + index * np.uint64(GAMMA)) >> np.uint64(41)
        return ((bits + 0.5) / 2**23).reshape(self.shape)


def uniform(shape: Sequence[int], dtype: DType) -> Expr:
    site, context = evaluator().dropout_site()
    return Uniform(tuple(shape), site)(context).astype(dtype)


def normal(shape: Sequence[int], dtype: DType) -> Expr:
    """By the transform of Box and Muller (1958)."""
    return sqrt(-2 * log(uniform(shape, dtype))) * cos(2 * math.pi * uniform(shape, dtype))
