"""Random tensors. Like dropout masks, they depend only on the call, the site and the position."""

from __future__ import annotations

import math
from collections.abc import Sequence

from distrt.ir.types import DType
from distrt.ops.arithmetic import cos, log, sqrt
from distrt.opset.dropout import Uniform
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import evaluator


def uniform(shape: Sequence[int], dtype: DType) -> Expr:
    site, context = evaluator().dropout_site()
    return Uniform(tuple(shape), site)(context).astype(dtype)


def normal(shape: Sequence[int], dtype: DType) -> Expr:
    """By the transform of Box and Muller (1958)."""
    return sqrt(-2 * log(uniform(shape, dtype))) * cos(2 * math.pi * uniform(shape, dtype))
