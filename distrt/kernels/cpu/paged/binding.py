"""Store the new keys and values, then share the attention among threads as they come free.

A band is some consecutive tokens of one sequence, which share their loads. A sequence's blocks of
positions are dealt out in turn to a few strands, so that even one head of one token has work for
several threads. A task is one strand of one head of one band, and whichever thread ends the last
strand joins them. Blocks and strands follow from positions alone, and so does the order of sums.
"""

from functools import partial
from typing import Annotated, Any, TypeAlias

import numpy as np
from numba import types

from distrt.ir.types import FLOAT32, INT64, Array, TensorType
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import suits_loops
from distrt.kernels.cpu.jit.compiler import (
    Dense2,
    Dense4,
    Integers,
    Strided4,
    f32,
    inline,
    intrinsic,
    loop,
)
from distrt.kernels.cpu.jit.lanes import LOWEST
from distrt.kernels.cpu.jit.threads import call_in_ranges, call_together, shares
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import load_first, splat, store_first
from distrt.kernels.cpu.paged.blocks import (
    BLOCK,
    attend_block,
    begin,
    conclude,
    join,
    summary_size,
)
from distrt.kernels.cpu.paged.tiles import HEIGHT, WIDTH
from distrt.opset.paged import PAGE, PagedAttention

_STRANDS = 4
_BAND = 16 * HEIGHT  # rows, unless one token has more
_LONG = 4096  # positions; lengths are data, so threads are provided for a context like this
_NO_SINKS = np.empty((0, 0), FLOAT32)

_Strided2: TypeAlias = Annotated[Array, types.float32[:, :]]
_Strided3: TypeAlias = Annotated[Array, types.float32[:, :, :]]
_Indices: TypeAlias = Annotated[Array, types.int64[:]]
_Ranges: TypeAlias = Annotated[Array, types.int64[:, ::1]]
_Pages: TypeAlias = Annotated[Array, types.int32[::1]]
_tiled_loop = partial(loop, variant=f"{LANES}_{PAGE}")


@intrinsic
def _count(typing: Any, counters: Any, index: Any) -> Any:
    """Add one to a counter that threads share, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        index = arguments[1]
        return builder.atomic_rmw("add", builder.gep(data, [index]), index.type(1), "acq_rel")

    return types.int64(counters, types.int64), emit


@inline
def _copy(source: Array, factor: float, target: Array) -> None:
    for at in range(0, source.size, LANES):
        left = source.size - at
        store_first(target, at, left, load_first(source, at, left) * splat(factor))


@_tiled_loop
def _store(
    k: _Strided3,
    v: _Strided3,
    positions: _Indices,
    starts: _Indices,
    pages: _Pages,
    keys: Dense4,
    values: Dense4,
    counters: Integers,
    y: Dense4,
    first: int,
    stop: int,
) -> None:
    """It also clears the counters, and the results of padding."""
    heads = k.shape[1]
    if first == 0:
        counters[-1] = 0
    for token in range(first, stop):
        position = positions[token]
        if position < 0:
            y[token] = 0
            continue
        page, slot = pages[starts[token] + position // PAGE], position % PAGE
        for head in range(heads):
            counters[token * heads + head] = 0
            for at in range(k.shape[2]):
                keys[page, head, at, slot] = k[token, head, at]
            _copy(v[token, head], f32(1), values[page, head, slot])


@inline
def _band_before(stop: int, most: int, positions: Array, firsts: Array, starts: Array) -> Any:
    """The first token of the band that ends at `stop`, and the first position that it sees."""
    first, earliest = stop - 1, firsts[stop - 1]
    while first > max(0, stop - most) and starts[first - 1] == starts[first]:
        if positions[first] <= 0 or positions[first - 1] != positions[first] - 1:
            break
        first -= 1
        earliest = min(earliest, firsts[first])
    return first, max(earliest, 0)


@_tiled_loop
def _attend(
    q: Strided4,
    positions: _Indices,
    firsts: _Indices,
    starts: _Indices,
    pages: _Pages,
    sinks: _Strided2,
    keys: Dense4,
    values: Dense4,
    scale: float,
    cap: float,
    counters: Integers,
    strands: Dense4,
    y: Dense4,
    queries: Dense2,
    ranges: _Ranges,
    scores: Dense2,
    summaries: Dense2,
) -> None:
    """Every thread walks through all tasks, and does those whose numbers it draws."""
    stop, heads, group, _ = q.shape
    drawn, passed = _count(counters, counters.size - 1), 0
    while stop:  # from the end, where a prompt's longest tasks are
        if positions[stop - 1] < 0:
            stop -= 1
            continue
        first, earliest = _band_before(stop, len(queries) // group, positions, firsts, starts)
        rows, own_pages = (stop - first) * group, pages[starts[first] :]
        first_block, last_block = earliest // BLOCK, positions[stop - 1] // BLOCK
        count = max(1, min(last_block + 1 - first_block, _STRANDS))
        while drawn < passed + heads * count:
            turn, head = divmod(drawn - passed, heads)
            own = strands[head, (first_block + turn) % _STRANDS, first * group :]
            for token in range(first, stop):
                for member in range(group):
                    row = (token - first) * group + member
                    _copy(q[token, head, member], scale, queries[row])
                    ranges[row, 0], ranges[row, 1] = firsts[token], positions[token] + 1
                    begin(own[row], LOWEST, 0.0)
            for block in range(first_block + turn, last_block + 1, _STRANDS):
                for top in range(0, rows, HEIGHT):
                    tile = queries[top : min(top + HEIGHT, rows)]
                    attend_block(
                        tile,
                        ranges[top:],
                        keys[:, head],
                        values[:, head],
                        own_pages,
                        block * BLOCK,
                        cap,
                        scores,
                        summaries,
                    )
                    for row in range(len(tile)):
                        join(own[top + row], summaries[row])
            if count == 1 or _count(counters, first * heads + head) == count - 1:
                for token in range(first, stop):
                    for member in range(group):
                        whole = summaries[0]
                        if sinks.size:
                            begin(whole, sinks[head, member], 1.0)
                        else:
                            begin(whole, LOWEST, 0.0)
                        for strand in range(_STRANDS):
                            if (strand - first_block) % _STRANDS < count:
                                join(whole, strands[head, strand, token * group + member])
                        conclude(whole, y[token, head, member])
            drawn = _count(counters, counters.size - 1)
        stop, passed = first, passed + heads * count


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
    stored = k, v, positions, starts, pages, *cache, counters, y
    call_in_ranges(site, tokens, k.size * PAGE, _store(), *stored)

    strands = site.scratch((heads, _STRANDS, tokens * group, size), FLOAT32)
    numbers = float(op.scale), float(op.cap or 0)
    shared = q, positions, firsts, starts, pages, *(sinks or [_NO_SINKS]), *cache, *numbers
    calls = []
    for _ in shares(tokens * heads * _STRANDS, (k.size + v.size) * min(op.capacity * PAGE, _LONG)):
        own = [site.scratch((band, depth), FLOAT32), site.scratch((band, 2), INT64)]
        own += [site.scratch((HEIGHT, width), FLOAT32) for width in (BLOCK + WIDTH, size)]
        calls.append(partial(_attend(), *shared, counters, strands, y, *own))
    call_together(site, calls)
    return True
