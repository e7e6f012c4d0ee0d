"""Kernels that add many values into one: sums, a norm's weight gradient, and embeddings."""

import math

from distrt.ir.op import Op
from distrt.ir.types import INT64, Array
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import arrays_of, dense, for_floats, launch
from distrt.kernels.cuda.device import CHUNK, LARGEST_BLOCK, WARP, Grid, Module, ceil_div, real
from distrt.kernels.cuda.walks import memory_order
from distrt.opset.index import Take, TakeGrad, out_of_range
from distrt.opset.norms import LayerNormWeightGrad
from distrt.opset.reduce import Sum

_BUSY_THREADS = 2**17  # about what it takes to keep a large GPU's memory busy
_LEAST_ROWS = 16  # in one part of a column sum; fewer would mostly write partial sums
_ROW_SPAN = 2**15  # elements in one part of a row sum
_MOST_INDICES = 2**16  # each row of an embedding's gradient scans all the indices


def _add_up(
    site: Site,
    y: Array,
    x: Array,
    length: int,
    inner: int,
    accumulate: bool,
    normed: tuple[Array, Array] | None = None,
    fixed_columns: bool = False,
) -> None:
    """Sum the middle axis of a dense `x`, seen as `[outer, length, inner]`.

    Rows are summed in an order that depends only on `length`. So are `fixed_columns`, even one.
    """
    module, outer = Module("sums", x.dtype), x.size // (length * inner)
    threads = outer * ceil_div(inner, CHUNK)
    by_rows = inner == 1 and normed is None and not fixed_columns
    span = _ROW_SPAN if by_rows else _LEAST_ROWS
    if not by_rows and not fixed_columns:
        span = max(span, ceil_div(length * threads, _BUSY_THREADS))
    parts = ceil_div(length, span)
    partial = site.scratch((outer, parts, inner), real(x.dtype))
    if by_rows:
        grid = Grid.of_rows(outer * parts, min(length, span))
        launch(site, module, "sum_rows", grid, partial, x, length, parts, span)
    else:
        arrays, grid = (partial, x, *(normed or (None, None))), Grid.of_threads(threads * parts)
        launch(site, module, "sum_columns", grid, *arrays, outer, length, inner, parts, span)
    grid = Grid(ceil_div(y.size, WARP), min(LARGEST_BLOCK, WARP * parts))
    sizes = outer, inner, parts
    launch(site, Module("sums", y.dtype), "sum_parts", grid, y, partial, *sizes, accumulate)


@for_floats
def _sum(op: Sum, site: Site) -> bool:
    (x,) = site.operands
    if not op.axes:
        return False
    axes, order = sorted(axis % x.ndim for axis in op.axes), memory_order(x)
    kept = [axis for axis in order if axis not in axes]
    is_permuted = kept == sorted(kept) and x.transpose(order).flags.c_contiguous
    if is_permuted and not op.fixed_order:  # such as channels last
        x, axes = x.transpose(order), sorted(map(order.index, axes))
    x = dense(site, x)
    while axes:  # neighbouring axes are summed together, the last ones first
        start = stop = axes[-1] + 1
        while axes and axes[-1] == start - 1:
            start = axes.pop()
        left = (*x.shape[:start], *x.shape[stop:])
        y = site.scratch(left, real(x.dtype)) if axes else site.results[0]
        length, inner = math.prod(x.shape[start:stop]), math.prod(x.shape[stop:])
        adds, is_fixed = site.accumulate and not axes, op.fixed_order and stop < x.ndim
        _add_up(site, y, x, length, inner, adds, fixed_columns=is_fixed)
        x = y
    return True


@for_floats
def _layer_norm_weight_grad(op: LayerNormWeightGrad, site: Site) -> bool:
    dy, x = (dense(site, operand) for operand in site.operands)
    width = x.shape[-1]
    rows = x.size // width
    moments, grid = site.scratch((rows, 2), real(x.dtype)), Grid.of_rows(rows, width)
    numbers = width, float(op.eps), op.center
    launch(site, Module("norms", x.dtype), "moments", grid, moments, x, *numbers)
    _add_up(site, site.results[0], dy, rows, width, site.accumulate, (x, moments))
    return True


@for_floats
def _take(op: Take, site: Site) -> bool:
    (table, indices), (y,), xp = site.operands, site.results, arrays_of(site)
    if math.prod(table.shape[: op.axis]) > 1:
        return False
    size, width = table.shape[op.axis], math.prod(table.shape[op.axis + 1 :])
    arrays = y, dense(site, table), dense(site, indices, INT64)
    sizes = indices.size, size, width, -size if op.from_end else 0
    check = xp.failure, xp.number(out_of_range(size, op.from_end))
    grid = Grid.of_threads(indices.size * ceil_div(width, CHUNK))
    launch(site, Module("embedding", y.dtype), "take", grid, *arrays, *sizes, *check)
    return True


@for_floats
def _take_grad(op: TakeGrad, site: Site) -> bool:
    (values, indices), (table,), xp = site.operands, site.results, arrays_of(site)
    if op.axis or indices.size > _MOST_INDICES:
        return False
    if not site.accumulate:
        site.calls.append(xp.gpu.clearer(table))
    width = math.prod(table.shape[1:])
    arrays = table, dense(site, values), dense(site, indices, INT64)
    sizes = indices.size, op.size, width
    check = xp.failure, xp.number(out_of_range(op.size, from_end=True))
    grid = Grid(indices.size * ceil_div(width, WARP * CHUNK), WARP)
    launch(site, Module("embedding", table.dtype), "take_grad", grid, *arrays, *sizes, *check)
    return True


KERNELS: dict[type[Op], Kernel] = {
    Sum: _sum,
    LayerNormWeightGrad: _layer_norm_weight_grad,
    Take: _take,
    TakeGrad: _take_grad,
}
