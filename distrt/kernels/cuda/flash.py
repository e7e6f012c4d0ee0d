"""Attention in a half type as kernels of our own, which keep the scores out of memory."""

from collections.abc import Sequence

import numpy as np

from distrt.ir.types import FLOAT32, HALVES, Array
from distrt.kernels.backend import Site
from distrt.kernels.cuda.binding import arrays_of, copy, dense, launch
from distrt.kernels.cuda.device import CHUNK, Grid, Module, ceil_div
from distrt.kernels.cuda.walks import steps
from distrt.opset.softmax import Attention, AttentionGradGivenOutput

DIMS = (32, 64, 80, 96, 128, 256)
_KEPT, _SLICE_THREADS, _WIDEST_SLICE = 64, 128, 128  # as in source/tiles.cuh
_PROBLEM = np.dtype([("sizes", "i8", 4), ("strides", "i8", (6, 4)), ("scale", "f8")])
_DROPOUT = np.dtype([("numbers", "u8", 5), ("gain", "f8")])  # as in source/dropped_weights.cuh


def attention(op: Attention, site: Site) -> bool:
    q, k, v, *rest = site.operands
    if not _suits(op, site, q, v):
        return False
    mask, *dropout = extras(op, site, rest)
    arguments = *_arguments(op, site, [q, k, v], mask), *dropout
    launch(site, _module(op, q), "flash_forward", _grid(q), *site.results, *arguments)
    return True


def attention_grad(op: AttentionGradGivenOutput, site: Site) -> bool:
    """Queries and keys get a kernel each, so that neither needs atomics."""
    (y, dy, q, k, v, *rest), (dq, dk, dv) = site.operands, site.results
    if not _suits(op.attention, site, q, v):
        return False
    summaries = site.scratch((*q.shape[:3], 4), FLOAT32)
    module, (mask, *dropout) = _module(op.attention, q), extras(op.attention, site, rest)
    arguments = summaries, *_arguments(op.attention, site, [q, k, v, dy, y], mask)
    launch(site, module, "flash_queries", _grid(q), dq, *arguments, *dropout)
    launch(site, module, "flash_keys", _grid(k), dk, dv, *arguments[:-1], *dropout)
    return True


def extras(
    op: Attention, site: Site, rest: Sequence[Array]
) -> tuple[Array | None, Array | None, Array]:
    """From the operands after `v`: the mask, the context and the dropout, as kernels take them."""
    mask, context = (next(iter(part), None) for part in op.extras(rest))
    record = np.zeros(1, _DROPOUT)
    if dropout := op.dropout:
        place = dropout.run, dropout.stride, dropout.row
        record["numbers"] = np.array([dropout.site_offset, dropout.threshold, *place], np.uint64)
        record["gain"] = dropout.gain
    return mask, None if context is None else dense(site, context), record


def _suits(op: Attention, site: Site, q: Array, v: Array) -> bool:
    return (
        q.dtype in HALVES
        and q.shape[3] == v.shape[3]
        and q.shape[3] in DIMS
        and op.scale > 0  # the largest score is found before it is scaled
        and all(map(_is_aligned, site.results))
        and arrays_of(site).gpu.properties["major"] >= 8  # the products' instruction is Ampere's
    )


def _module(op: Attention, q: Array) -> Module:
    return Module("flash", q.dtype, dim=q.shape[3], option=op.dropout is not None)


def _grid(kept: Array) -> Grid:
    batch, heads, length, dim = kept.shape
    threads = _SLICE_THREADS * ceil_div(dim, _WIDEST_SLICE)
    return Grid(batch * heads * ceil_div(length, _KEPT), threads)


def _is_aligned(x: Array) -> bool:
    *outer, inner = steps(x, x.shape)
    return inner == 1 and not any(n % CHUNK for n in (*outer, x.data.ptr // x.itemsize))


def _aligned(site: Site, x: Array) -> Array:
    if _is_aligned(x):
        return x
    scratch = site.scratch(x.shape, x.dtype)
    copy(site, scratch, x)
    return scratch


def _arguments(
    op: Attention, site: Site, operands: Sequence[Array], mask: Array | None
) -> tuple[object, ...]:
    arrays = [_aligned(site, x) for x in operands]
    (batch, heads, queries, _), keys = arrays[0].shape, arrays[1].shape[2]
    problem = np.zeros(1, _PROBLEM)
    problem["sizes"] = heads, queries, keys, op.causal
    problem["scale"] = op.scale
    problem["strides"][0, : len(arrays)] = [steps(x, x.shape) for x in arrays]
    if mask is not None:
        problem["strides"][0, -1] = steps(mask, (batch, heads, queries, keys))
    return problem, mask, *arrays
