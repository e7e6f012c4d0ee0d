"""Bind-time views that bring operands into the few forms that the loops take."""

import math
from collections.abc import Collection

import numpy as np
from numpy.lib.stride_tricks import as_strided

from distrt.ir.types import FLOAT32, FLOAT64, Array, Shape
from distrt.kernels.backend import Site
from distrt.kernels.cpu.jit.scalars import RUN
from distrt.kernels.cpu.jit.threads import call_shared


def suits_loops(site: Site) -> bool:
    """Whether the first operand is float32 and has elements, and no other float type is in use."""
    first, *others = *site.operands, *site.results
    return bool(first.dtype == FLOAT32 and first.size) and all(
        array.dtype == FLOAT32 or array.dtype.kind in "iu" for array in others
    )


def flat(site: Site, array: Array) -> Array:
    return site.dense(array).reshape(-1)


def rows(site: Site, array: Array) -> Array:
    """`array` as a dense matrix that keeps the last axis."""
    return site.dense(array).reshape(math.prod(array.shape[:-1]), array.shape[-1])


def expanded(array: Array, shape: Shape) -> Array:
    """`array` broadcast to `shape`, without the read-only flag that loops would refuse."""
    if array.shape == shape:
        return array
    return as_strided(array, shape, np.broadcast_to(array, shape).strides)


def grouped(shape: Shape, axes: Collection[int]) -> Shape | None:
    """`shape` merged into four axes of which the second and fourth hold `axes`, if it can be.

    Two of `axes` never merge across another, whose size would then decide the order of their sum.
    """
    between = set(range(min(axes, default=0), max(axes, default=0))) - set(axes)
    sizes, place = [1, 1, 1, 1], 3
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1 and axis not in between:
            continue
        if (axis in axes) != (place % 2 == 1):
            place -= 1
        if place < 0:
            return None
        sizes[place] *= shape[axis]
    return tuple(sizes)


def clear(site: Site, array: Array) -> None:
    """Zero a result, unless the operation adds to it."""
    if not site.accumulate:
        site.call(np.ndarray.fill, array, 0)


def overwritten(site: Site) -> Array:
    """The first result, which begins as a copy of the first operand unless it is that already."""
    source, result = site.operands[0], site.results[0]
    if not np.may_share_memory(source, result):
        call_shared(site, np.copyto, [result, source], axes=())
    return result


def carried(site: Site, count: int, size: int) -> Array:
    """The totals that `carry` needs for `size` sums of `count` terms."""
    return site.scratch((size if count > RUN else 0,), FLOAT64)
