"""Long float32 sums, for the ops' plain forms.

A sum that takes one term at a time loses more of each the larger it grows. Over millions of terms
that is percents, and it changes with how a batch is divided. So long sums are taken in float64, or
in parts that meet in float64. Short ones stay in their own type, which is faster.
"""

import math
from collections.abc import Sequence

from distrt.ir.arrays import ArrayModule
from distrt.ir.types import FLOAT32, FLOAT64, Array, DType

SHORT_SUM = 1024  # terms, whose error in float32 stays near 1e-5 at the worst
_LEAST_DEPTH, _MOST_DEPTH = 2**12, 2**16


def accumulator(dtype: DType, terms: int) -> DType:
    """The type in which to add so many terms, one at a time."""
    return FLOAT64 if dtype == FLOAT32 and terms > SHORT_SUM else dtype


def summed(x: Array, axes: Sequence[int], keepdims: bool = False) -> Array:
    along = {axis % x.ndim for axis in axes}
    if x.flags.c_contiguous:  # whose last axes NumPy adds in pairs, which is accurate
        last_kept = max(set(range(x.ndim)) - along, default=-1)
        along = {axis for axis in along if axis < last_kept}
    dtype = accumulator(x.dtype, math.prod(x.shape[axis] for axis in along))
    return x.sum(tuple(axes), dtype=dtype, keepdims=keepdims).astype(x.dtype, copy=False)


def parts_of(terms: int, most: int, dtype: DType) -> list[slice]:
    """The fewest even parts of a float32 sum that have at `most` terms. Other types need one."""
    count = max(1, -(-terms // most)) if dtype == FLOAT32 else 1
    return [slice(terms * n // count, terms * (n + 1) // count) for n in range(count)]


def depth_parts(a: Array, b: Array) -> list[slice]:
    """The parts of the sum in `a @ b`.

    Large products add block by block, so they bear longer parts than those of a few dot products.
    """
    most = min(max(a.shape[-2] * b.shape[-1], _LEAST_DEPTH), _MOST_DEPTH)
    return parts_of(a.shape[-1], most, a.dtype)


def product(xp: ArrayModule, a: Array, b: Array) -> Array:
    """`a @ b` for matrices, or stacks of them."""
    first, *others = depth_parts(a, b)
    if not others:
        return xp.matmul(a, b)
    total = xp.matmul(a[..., first], b[..., first, :]).astype(FLOAT64)
    for part in others:
        total += xp.matmul(a[..., part], b[..., part, :])
    return total.astype(a.dtype)
