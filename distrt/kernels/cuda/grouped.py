"""Grouped products. The device alone learns the groups' sizes, so the host never waits for them."""

import numpy as np

from distrt.ir.op import Op
from distrt.ir.types import INT64, Array
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import arrays_of, dense, for_floats, launch
from distrt.kernels.cuda.device import BLOCK, Grid, Module, ceil_div
from distrt.opset.grouped import GroupedMatMul, GroupedOuter
from distrt.opset.index import out_of_range

SIDE = 128  # as in source/squares.cuh
_INT32 = np.dtype(np.int32)


def _module(site: Site) -> Module:
    return Module("grouped", site.operands[0].dtype, site.results[0].dtype)


def sorted_rows(site: Site, count: int) -> tuple[Array, Array]:
    """The rows in their groups' order, and where each group starts. The last operand has these."""
    groups, xp = dense(site, site.operands[-1], INT64), arrays_of(site)
    order, starts = site.scratch((groups.size,), _INT32), site.scratch((count + 2,), _INT32)
    check = xp.failure, xp.number(out_of_range(count + 1, from_end=False))
    arguments = order, starts, groups, groups.size, count, *check
    launch(site, _module(site), "sort_rows", Grid(count + 1, BLOCK), *arguments)
    return order, starts


def squares(rows: int, count: int, columns: int) -> Grid:
    """However the rows are shared out, each group leaves at most one tile partly empty."""
    return Grid((rows // SIDE + count + 1) * ceil_div(columns, SIDE), BLOCK)


@for_floats
def _grouped_matmul(op: GroupedMatMul, site: Site) -> bool:
    (x, matrices, groups), (y,) = site.operands, site.results
    count, depth, columns = matrices.shape[0], x.shape[-1], y.shape[-1]
    arrays = y, dense(site, x), dense(site, matrices), *sorted_rows(site, count)
    grid = squares(groups.size, count, columns)
    name = "grouped_transposed" if op.transposed else "grouped_plain"
    launch(site, _module(site), name, grid, *arrays, count, depth, columns)
    return True


@for_floats
def _grouped_outer(op: GroupedOuter, site: Site) -> bool:
    (a, b, _), (sums,) = site.operands, site.results
    arrays = sums, dense(site, a), dense(site, b), *sorted_rows(site, op.count)
    _, height, width = sums.shape
    grid = Grid(op.count * ceil_div(height, SIDE) * ceil_div(width, SIDE), BLOCK)
    launch(site, _module(site), "grouped_outer", grid, *arrays, height, width, site.accumulate)
    return True


KERNELS: dict[type[Op], Kernel] = {GroupedMatMul: _grouped_matmul, GroupedOuter: _grouped_outer}
