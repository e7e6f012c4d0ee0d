"""Embedding look-ups and their gradient. Indices are checked before anything is written."""

import math
from collections.abc import Callable
from typing import Any

from distrt.ir.types import FLOAT32, INT64, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import clear
from distrt.kernels.cpu.jit.compiler import Dense3, Integers, inline, loop
from distrt.opset.index import Take, TakeGrad, out_of_range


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


def take(op: Take, site: Site) -> bool:
    (table, indices), (picked,) = site.operands, site.results
    if table.dtype != FLOAT32:
        return False
    _bind(site, _gather(), op.axis, site.dense(table), indices, op.from_end, picked)
    return True


def take_grad(op: TakeGrad, site: Site) -> bool:
    (picked, indices), (table,) = site.operands, site.results
    if table.dtype != FLOAT32:
        return False
    clear(site, table)
    _bind(site, _scatter(), op.axis, table, indices, True, site.dense(picked))
    return True


def _bind(
    site: Site,
    run: Callable[..., Any],
    axis: int,
    table: Array,
    indices: Array,
    from_end: bool,
    picked: Array,
) -> None:
    outer, inner = math.prod(table.shape[:axis]), math.prod(table.shape[axis + 1 :])
    table = table.reshape(outer, table.shape[axis], inner)
    indices = site.dense(indices, INT64).reshape(-1)
    site.call(_checked, run, table, indices, from_end, picked.reshape(outer, indices.size, inner))


def _checked(
    run: Callable[..., Any], table: Array, indices: Array, from_end: bool, picked: Array
) -> None:
    if not run(table, indices, from_end, picked):
        raise out_of_range(table.shape[1], from_end)
