"""Attention in a half type as kernels of our own, which keep the scores out of memory."""

from collections.abc import Sequence

import numpy as np

from distrt.ir.types import FLOAT32, HALVES, Array
from distrt.kernels.backend import Site
from distrt.kernels.cuda.binding import arrays_of, copy, launch
from distrt.kernels.cuda.device import CHUNK, Grid, Module, ceil_div
from distrt.kernels.cuda.walks import steps
from distrt.opset.softmax import Attention, AttentionGradGivenOutput

DIMS = (32, 64, 80, 96, 128)
_KEPT, _THREADS = 64, 128  # as in source/tiles.cuh
_PROBLEM = np.dtype([("sizes", "i8", 4), ("strides", "i8", (6, 4)), ("scale", "f8")])


def attention(op: Attention, site: Site) -> bool:
    q, k, v, *mask = site.operands
    if not _suits(op, site, q, v):
        return False
    arguments = _arguments(op, site, [q, k, v], mask)
    launch(site, _module(q), "flash_forward", _grid(q), *site.results, *arguments)
    return True


def attention_grad(op: AttentionGradGivenOutput, site: Site) -> bool:
    """Queries and keys get a kernel each, so that neither needs atomics."""
    (y, dy, q, k, v, *mask), (dq, dk, dv) = site.operands, site.results
    if not _suits(op.attention, site, q, v):
        return False
    summaries = site.scratch((*q.shape[:3], 4), FLOAT32)
    arguments = summaries, *_arguments(op.attention, site, [q, k, v, dy, y], mask)
    launch(site, _module(q), "flash_queries", _grid(q), dq, *arguments)
    launch(site, _module(q), "flash_keys", _grid(k), dk, dv, *arguments[:-1])
    return True


def _suits(op: Attention, site: Site, q: Array, v: Array) -> bool:
    return (
        q.dtype in HALVES
        and not op.dropout
        and q.shape[3] == v.shape[3]
        and q.shape[3] in DIMS
        and op.scale > 0  # the largest score is found before it is scaled
        and all(map(_is_aligned, site.results))
        and arrays_of(site).gpu.properties["major"] >= 8  # the products' instruction is Ampere's
    )


def _module(q: Array) -> Module:
    return Module("flash", q.dtype, dim=q.shape[3])


def _grid(kept: Array) -> Grid:
    batch, heads, length, _ = kept.shape
    return Grid(batch * heads * ceil_div(length, _KEPT), _THREADS)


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
    op: Attention, site: Site, operands: Sequence[Array], mask: Sequence[Array]
) -> tuple[object, ...]:
    arrays = [_aligned(site, x) for x in operands]
    (batch, heads, queries, _), keys = arrays[0].shape, arrays[1].shape[2]
    problem = np.zeros(1, _PROBLEM)
    problem["sizes"] = heads, queries, keys, op.causal
    problem["scale"] = op.scale
    problem["strides"][0, : len(arrays)] = [steps(x, x.shape) for x in arrays]
    for term in mask:
        problem["strides"][0, -1] = steps(term, (batch, heads, queries, keys))
    return problem, *(mask or [None]), *arrays
