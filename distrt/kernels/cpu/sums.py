"""Sums over any axes."""

import numpy as np

from distrt.ir.types import HALVES
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import grouped, suits_loops
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, Dense4, f32, loop
from distrt.kernels.cpu.jit.scalars import plus
from distrt.kernels.cpu.jit.threads import call_in_ranges
from distrt.opset.reduce import Sum


@loop
def _column_sums(x: Dense3, accumulate: bool, y: Dense2) -> None:
    for outer in range(x.shape[0]):
        totals = y[outer]
        if not accumulate:
            for j in range(totals.size):
                totals[j] = 0
        for i in range(x.shape[1]):
            for j in range(totals.size):
                totals[j] += x[outer, i, j]


@loop
def _row_sums(x: Dense4, accumulate: bool, y: Dense2, first: int, last: int) -> None:
    for outer in range(x.shape[0]):
        for kept in range(first, last):
            total = np.float64(y[outer, kept] if accumulate else f32(0))  # a row may be very long
            for i in range(x.shape[1]):
                for j in range(x.shape[3]):
                    total = plus(total, x[outer, i, kept, j])
            y[outer, kept] = total


def sum_axes(op: Sum, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    shape = grouped(x.shape, op.axes)
    if not suits_loops(site) or shape is None:
        if site.accumulate or x.dtype in HALVES:  # halves are summed in float32
            return False
        site.call(np.add.reduce, x, op.axes, y.dtype, y)
        return True
    x, y = site.dense(x), y.reshape(shape[0], shape[2])
    if shape[3] == 1:
        site.call(_column_sums(), x.reshape(shape[:3]), site.accumulate, y)
    else:
        call_in_ranges(site, shape[2], x.size, _row_sums(), x.reshape(shape), site.accumulate, y)
    return True
