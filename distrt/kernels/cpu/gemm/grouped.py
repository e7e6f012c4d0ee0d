"""Grouped products: each group's rows are copied side by side, and go through BLAS together."""

from functools import partial
from typing import Annotated, TypeAlias

from numba import types

from distrt.ir.types import FLOAT32, INT64, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import rows, suits_loops
from distrt.kernels.cpu.jit.blas import INDEX_LIMIT, blas_operand, gemm_address, multiply
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, Integers, inline, loop
from distrt.kernels.cpu.jit.native import Checked
from distrt.opset.grouped import GroupedMatMul, GroupedOuter
from distrt.opset.index import out_of_range

_MOST_ROWS = 2048  # in one product, which bounds both the scratch and the length of a float32 sum

_Stack: TypeAlias = Annotated[Array, types.float32[:, :, :]]


@loop
def _counting_sort(groups: Integers, order: Integers, starts: Integers) -> bool:
    """Group `g` gets `order[starts[g] : starts[g + 1]]`. False if a number is out of range."""
    starts[:] = 0
    for group in groups:
        if not 0 <= group < starts.size - 1:
            return False
        starts[group] += 1
    for group in range(1, starts.size):
        starts[group] += starts[group - 1]
    for row in range(groups.size - 1, -1, -1):
        starts[groups[row]] -= 1
        order[starts[groups[row]]] = row
    return True


@inline
def _gather(x: Array, members: Array, room: Array) -> None:
    for i in range(members.size):
        source, target = x[members[i]], room[i]
        for j in range(source.size):
            target[j] = source[j]


@loop
def _products(
    gemm: int,
    x: Dense2,
    matrices: _Stack,
    order: Integers,
    starts: Integers,
    x_room: Dense2,
    y_room: Dense2,
    y: Dense2,
) -> None:
    for group in range(len(matrices)):
        for first in range(starts[group], starts[group + 1], _MOST_ROWS):
            members = order[first : min(first + _MOST_ROWS, starts[group + 1])]
            left, part = x_room[: members.size], y_room[: members.size]
            _gather(x, members, left)
            multiply(gemm, 1, left, matrices[group], 0, part)
            for i in range(members.size):
                source, target = part[i], y[members[i]]
                for j in range(source.size):
                    target[j] = source[j]
    for row in order[starts[len(matrices)] :]:
        y[row] = 0


@loop
def _outer_sums(
    gemm: int,
    a: Dense2,
    b: Dense2,
    order: Integers,
    starts: Integers,
    a_room: Dense2,
    b_room: Dense2,
    accumulate: bool,
    sums: Dense3,
) -> None:
    for group in range(len(sums)):
        if starts[group] == starts[group + 1] and not accumulate:
            sums[group] = 0
        for first in range(starts[group], starts[group + 1], _MOST_ROWS):
            members = order[first : min(first + _MOST_ROWS, starts[group + 1])]
            left, right = a_room[: members.size], b_room[: members.size]
            _gather(a, members, left)
            _gather(b, members, right)
            beta = 1 if accumulate or first > starts[group] else 0
            multiply(gemm, 1, left.T, right, beta, sums[group])


def _suits(site: Site) -> bool:
    arrays = *site.operands, *site.results
    return suits_loops(site) and all(x.size and max((0, *x.shape)) < INDEX_LIMIT for x in arrays)


def sorted_by_group(site: Site, groups: Array, count: int) -> tuple[Array, Array]:
    """The rows in their groups' order, and where each group starts. The last has those of none."""
    groups = site.dense(groups, INT64).reshape(-1)
    order, starts = site.scratch(groups.shape, INT64), site.scratch((count + 2,), INT64)
    error = partial(out_of_range, count + 1, from_end=False)
    site.calls.append(Checked(partial(_counting_sort(), groups, order, starts), error))
    return order, starts


def _prepared(site: Site, count: int, *matrices: Array) -> tuple[Array, ...]:
    """What `sorted_by_group` gives, and room for each of `matrices`."""
    rooms = (site.scratch(x[:_MOST_ROWS].shape, FLOAT32) for x in matrices)
    return *sorted_by_group(site, site.operands[2], count), *rooms


def grouped_matmul(op: GroupedMatMul, site: Site) -> bool:
    if not _suits(site):
        return False
    x, y = rows(site, site.operands[0]), rows(site, site.results[0])
    matrices = blas_operand(site, site.operands[1])
    matrices = matrices.swapaxes(1, 2) if op.transposed else matrices
    prepared = _prepared(site, len(matrices), x, y)
    site.call(_products(), gemm_address(FLOAT32), x, matrices, *prepared, y)
    return True


def grouped_outer(op: GroupedOuter, site: Site) -> bool:
    if not _suits(site):
        return False
    a, b = (rows(site, x) for x in site.operands[:2])
    prepared = _prepared(site, op.count, a, b)
    site.call(_outer_sums(), gemm_address(FLOAT32), a, b, *prepared, site.accumulate, *site.results)
    return True
