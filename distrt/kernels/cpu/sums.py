"""Sums over any axes."""

import math
from collections.abc import Sequence

import numpy as np

from distrt.ir.types import HALVES, Array, Shape
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import carried, grouped, suits_loops
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, Dense4, Wide1, f32, loop
from distrt.kernels.cpu.jit.scalars import carry, plus
from distrt.kernels.cpu.jit.threads import call_in_ranges
from distrt.opset.reduce import Sum
from distrt.opset.summing import accumulator


@loop
def _column_sums(x: Dense3, accumulate: bool, y: Dense2, totals: Wide1) -> None:
    for outer in range(x.shape[0]):
        sums = y[outer]
        if not accumulate:
            for j in range(sums.size):
                sums[j] = 0
        for i in range(x.shape[1]):
            for j in range(sums.size):
                sums[j] += x[outer, i, j]
            carry(i + 1, x.shape[1], sums, totals)


@loop
def _row_sums(x: Dense4, accumulate: bool, y: Dense2, first: int, last: int) -> None:
    for outer in range(x.shape[0]):
        for kept in range(first, last):
            total = np.float64(y[outer, kept] if accumulate else f32(0))  # a row may be very long
            for i in range(x.shape[1]):
                for j in range(x.shape[3]):
                    total = plus(total, x[outer, i, kept, j])
            y[outer, kept] = total


def _in_fixed_order(x: Array, axes: Sequence[int]) -> tuple[Array, Shape]:
    """`x` with `axes` side by side, and its four axes for the loop that `axes` alone choose."""
    end = max(axes, default=-1) + 1
    count, after = math.prod(x.shape[axis] for axis in axes), math.prod(x.shape[end:])
    before = math.prod(x.shape[axis] for axis in range(end) if axis not in axes)
    moved = np.moveaxis(x, axes, range(end - len(axes), end))
    return moved, (1, 1, before, count) if end == x.ndim else (before, count, after, 1)


def sum_axes(op: Sum, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    shape = grouped(x.shape, op.axes)
    if op.fixed_order and suits_loops(site):
        x, shape = _in_fixed_order(x, op.axes)
    if not suits_loops(site) or shape is None:
        is_long = accumulator(x.dtype, x.size // max(y.size, 1)) != x.dtype
        if site.accumulate or x.dtype in HALVES or is_long:
            return False  # the plain form sums in a wider type
        site.call(np.add.reduce, x, op.axes, y.dtype, y)
        return True
    x, y = site.dense(x), y.reshape(shape[0], shape[2])
    if shape[3] == 1:
        totals = carried(site, shape[1], shape[2])
        site.call(_column_sums(), x.reshape(shape[:3]), site.accumulate, y, totals)
    else:
        call_in_ranges(site, shape[2], x.size, _row_sums(), x.reshape(shape), site.accumulate, y)
    return True
