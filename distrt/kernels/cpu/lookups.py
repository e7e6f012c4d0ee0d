"""Embedding look-ups and their gradient. Indices are checked before anything is written."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeAlias

import numpy as np
from numba import types

from distrt.ir.types import FLOAT32, FLOAT64, INT64, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import clear
from distrt.kernels.cpu.jit.compiler import Dense3, Integers, Wide2, inline, loop
from distrt.kernels.cpu.jit.native import Checked
from distrt.kernels.cpu.jit.scalars import RUN, carry
from distrt.opset.index import Take, TakeGrad, out_of_range
from distrt.opset.summing import SHORT_SUM

_WORD = FLOAT32.itemsize
_Marks: TypeAlias = Annotated[Array, types.int32[::1]]


@inline
def _in_range(indices: Array, size: int, from_end: bool) -> bool:
    lowest, fits = -size if from_end else 0, True
    for i in range(indices.size):
        fits &= (indices[i] >= lowest) & (indices[i] < size)
    return fits


@loop
def _gather(table: Dense3, indices: Integers, from_end: bool, picked: Dense3) -> bool:
    if not _in_range(indices, table.shape[1], from_end):
        return False
    for outer in range(table.shape[0]):
        for i in range(indices.size):
            source, target = table[outer, indices[i]], picked[outer, i]
            for j in range(source.size):
                target[j] = source[j]
    return True


@loop
def _scatter(table: Dense3, indices: Integers, from_end: bool, picked: Dense3) -> bool:
    if not _in_range(indices, table.shape[1], from_end):
        return False
    for outer in range(table.shape[0]):
        for i in range(indices.size):
            source, target = picked[outer, i], table[outer, indices[i]]
            for j in range(source.size):
                target[j] += source[j]
    return True


@inline
def _find_frequent(indices: Array, marks: Array, counts: Array) -> None:
    """Mark each row that is picked over `RUN` times with `-1 - slot`, and count its picks there."""
    for i in range(indices.size):
        marks[indices[i]] = 0
    slots = 0
    for i in range(indices.size):
        mark = marks[indices[i]]
        if mark < 0:
            counts[-1 - mark] += 1
        elif mark < RUN:
            marks[indices[i]] = mark + 1
        else:
            marks[indices[i]], counts[slots] = -1 - slots, RUN + 1
            slots += 1


@loop
def _scatter_many(
    table: Dense3,
    indices: Integers,
    from_end: bool,
    picked: Dense3,
    marks: _Marks,
    counts: Integers,
    done: Integers,
    totals: Wide2,
) -> bool:
    """As `_scatter`, with float64 totals for the rows that are picked often."""
    if not _in_range(indices, table.shape[1], from_end):
        return False
    _find_frequent(indices, marks, counts)
    for outer in range(table.shape[0]):
        for slot in range(done.size):
            done[slot] = 0
        for i in range(indices.size):
            source, target = picked[outer, i], table[outer, indices[i]]
            for j in range(source.size):
                target[j] += source[j]
            slot = -1 - marks[indices[i]]
            if slot >= 0:
                done[slot] += 1
                carry(done[slot], counts[slot], target, totals[slot])
    return True


def take(op: Take, site: Site) -> bool:
    (table, indices), (picked,) = site.operands, site.results
    axis = op.axis
    if table.dtype != FLOAT32:  # the loop only moves bits, so any rows of whole words will do
        row = math.prod(table.shape[axis + 1 :]) * table.itemsize
        if not (table.size and picked.size and table.flags.c_contiguous):
            return False
        if row % _WORD or table.ctypes.data % _WORD or picked.ctypes.data % _WORD:
            return False
        table = table.reshape(*table.shape[: axis + 1], -1).view(FLOAT32)
        picked = picked.reshape(-1).view(FLOAT32)
    _bind(site, _gather(), axis, site.dense(table), indices, op.from_end, picked)
    return True


def take_grad(op: TakeGrad, site: Site) -> bool:
    (picked, indices), (table,) = site.operands, site.results
    if table.dtype != FLOAT32:
        return False
    clear(site, table)
    arrays = table, indices, True, site.dense(picked)
    if indices.size <= SHORT_SUM:
        _bind(site, _scatter(), op.axis, *arrays)
        return True
    slots, inner = indices.size // RUN, math.prod(table.shape[op.axis + 1 :])
    marks = site.scratch((op.size,), np.dtype(np.int32))
    counts, done = (site.scratch((slots,), INT64) for _ in range(2))
    totals = site.scratch((slots, inner), FLOAT64)
    _bind(site, _scatter_many(), op.axis, *arrays, marks, counts, done, totals)
    return True


def _bind(
    site: Site,
    run: Callable[..., Any],
    axis: int,
    table: Array,
    indices: Array,
    from_end: bool,
    picked: Array,
    *scratch: Array,
) -> None:
    outer, inner = math.prod(table.shape[:axis]), math.prod(table.shape[axis + 1 :])
    table = table.reshape(outer, table.shape[axis], inner)
    indices = site.dense(indices, INT64).reshape(-1)
    picked = picked.reshape(outer, indices.size, inner)
    error = partial(out_of_range, table.shape[1], from_end)
    site.calls.append(Checked(partial(run, table, indices, from_end, picked, *scratch), error))
