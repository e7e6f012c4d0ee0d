"""Bind attention over pages to its two loops."""

from functools import partial

import numpy as np

from distrt.errors import IndexRangeError
from distrt.ir.types import FLOAT32, INT64, TensorType
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import suits_loops
from distrt.kernels.cpu.jit.compiler import direct
from distrt.kernels.cpu.jit.native import Checked
from distrt.kernels.cpu.jit.threads import call_together, shares
from distrt.kernels.cpu.paged.blocks import BLOCK, summary_size
from distrt.kernels.cpu.paged.loops import STRANDS, attend, store
from distrt.kernels.cpu.paged.tiles import HEIGHT, WIDTH
from distrt.opset.paged import PAGE, PagedAttention

_BAND = 16 * HEIGHT  # rows, unless one token has more
_LONG = 4096  # positions; lengths are data, so threads are provided for a context like this
_NO_SINKS = np.empty((0, 0), FLOAT32)
_outside = partial(IndexRangeError, "a position lies outside the cache's pages")


def paged_attention(op: PagedAttention, site: Site) -> bool:
    if not (suits_loops(site) and site.results[0].size):
        return False
    q, k, v = (x if x.strides[-1] == x.itemsize else site.dense(x) for x in site.operands[:3])
    positions, firsts, starts = (
        x if x.dtype == INT64 else site.dense(x, INT64) for x in site.operands[3:6]
    )
    pages, (y,) = site.dense(site.operands[6], np.dtype(np.int32)), site.results
    sinks, cache = op.extras(site.operands[7:])
    if not all(array.flags.c_contiguous for array in cache):
        return False
    # Zeros take no memory until they are written, which scratch of this size would be charged for.
    kinds = op.cache_types(TensorType.of(k), TensorType.of(v))
    cache = cache or [np.zeros(kind.shape, kind.dtype) for kind in kinds]

    tokens, heads, group, depth = q.shape
    size, band = summary_size(v.shape[2]), max(1, min(tokens, _BAND // group)) * group
    counters = site.scratch((tokens * heads + 1,), INT64)
    stored = k, v, positions, firsts, starts, pages, *cache, counters, y
    parts = shares(tokens, 2 * PAGE * k.size)  # a key's column is read and written with its page
    storing = (direct(partial(store(), *stored, part.start, part.stop)) for part in parts)
    call_together(site, [Checked(call, _outside) for call in storing])

    strands = site.scratch((heads, STRANDS, tokens * group, size), FLOAT32)
    numbers = float(op.scale), float(op.cap or 0)
    shared = q, positions, firsts, starts, pages, *(sinks or [_NO_SINKS]), *cache, *numbers
    calls = []
    for _ in shares(tokens * heads * STRANDS, (k.size + v.size) * min(op.capacity * PAGE, _LONG)):
        own = [site.scratch((STRANDS, band, size), FLOAT32)]
        own += [site.scratch((band, depth), FLOAT32), site.scratch((band, 2), INT64)]
        own += [site.scratch((HEIGHT, width), FLOAT32) for width in (BLOCK + WIDTH, size)]
        calls.append(partial(attend(), *shared, counters, strands, y, *own))
    call_together(site, calls)
    return True
