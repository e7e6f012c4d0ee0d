"""Store the new keys and values, then share the attention among threads as they come free.

A band is some consecutive tokens of one sequence, which share their loads. A sequence's blocks of
positions are dealt out in turn to a few strands, so that even one head of one token has work for
several threads. A task is one strand of one head of one band, and whichever thread ends the last
strand joins them. Blocks and strands follow from positions alone, and so does the order of sums.
"""

from functools import partial
from typing import Annotated, TypeAlias

from numba import types

from distrt.ir.types import Array
from distrt.kernels.cpu.jit.atomics import count_down
from distrt.kernels.cpu.jit.compiler import (
    Dense2,
    Dense3,
    Dense4,
    Integers,
    Strided4,
    f32,
    inline,
    loop,
)
from distrt.kernels.cpu.jit.lanes import LOWEST
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import load_first, splat, store_first
from distrt.kernels.cpu.paged.blocks import BLOCK, attend_block, begin, conclude, join
from distrt.kernels.cpu.paged.tiles import HEIGHT
from distrt.opset.paged import PAGE

STRANDS = 4

_Strided2: TypeAlias = Annotated[Array, types.float32[:, :]]
_Strided3: TypeAlias = Annotated[Array, types.float32[:, :, :]]
_Indices: TypeAlias = Annotated[Array, types.int64[:]]
_Ranges: TypeAlias = Annotated[Array, types.int64[:, ::1]]
_Pages: TypeAlias = Annotated[Array, types.int32[::1]]
_paged_loop = partial(loop, variant=f"{LANES}_{PAGE}")


@inline
def _copy(source: Array, factor: float, target: Array) -> None:
    for at in range(0, source.size, LANES):
        left = source.size - at
        store_first(target, at, left, load_first(source, at, left) * splat(factor))


@inline
def _has_pages(first: int, position: int, start: int, pages: Array, capacity: int) -> bool:
    if not (0 <= first <= position and 0 <= start < pages.size - position // PAGE):
        return False
    is_valid = True
    for page in pages[start + first // PAGE : start + position // PAGE + 1]:
        is_valid &= 0 <= page < capacity
    return is_valid


@_paged_loop
def store(
    k: _Strided3,
    v: _Strided3,
    positions: _Indices,
    firsts: _Indices,
    starts: _Indices,
    pages: _Pages,
    keys: Dense4,
    values: Dense4,
    counters: Integers,
    y: Dense4,
    first: int,
    stop: int,
) -> bool:
    """Whether `attend` will stay in bounds. It also clears the counters and padding's results."""
    heads = k.shape[1]
    if first == 0:
        counters[-1] = 0
    for token in range(first, stop):
        position = positions[token]
        if position < 0:
            y[token] = 0
            continue
        if not _has_pages(firsts[token], position, starts[token], pages, len(keys)):
            return False
        page, slot = pages[starts[token] + position // PAGE], position % PAGE
        for head in range(heads):
            counters[token * heads + head] = 0
            for at in range(k.shape[2]):
                keys[page, head, at, slot] = k[token, head, at]
            _copy(v[token, head], f32(1), values[page, head, slot])
    return True


@inline
def _band_before(
    stop: int, most: int, positions: Array, firsts: Array, starts: Array
) -> tuple[int, int]:
    """The first token of the band that ends at `stop`, and the first position that it sees."""
    first, earliest = stop - 1, firsts[stop - 1]
    while first > max(0, stop - most) and starts[first - 1] == starts[first]:
        if positions[first] == 0 or positions[first - 1] != positions[first] - 1:
            break
        first -= 1
        earliest = min(earliest, firsts[first])
    return first, earliest


@inline
def _to_rows(
    q: Array, firsts: Array, positions: Array, scale: float, queries: Array, ranges: Array
) -> None:
    for token in range(len(q)):
        for member in range(q.shape[1]):
            row = token * q.shape[1] + member
            _copy(q[token, member], scale, queries[row])
            ranges[row, 0], ranges[row, 1] = firsts[token], positions[token] + 1


@inline
def _join_strands(
    strands: Array, first_block: int, count: int, sinks: Array, head: int, whole: Array, y: Array
) -> None:
    """In the order of their own numbers, since a band's first block depends on its tokens."""
    for token in range(len(y)):
        for member in range(y.shape[1]):
            sink, weight = (sinks[head, member], 1.0) if sinks.size else (f32(LOWEST), 0.0)
            begin(whole, sink, weight)
            for strand in range(STRANDS):
                if (strand - first_block) % STRANDS < count:
                    join(whole, strands[strand, token * y.shape[1] + member])
            conclude(whole, y[token, member])


@_paged_loop
def attend(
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
    shared: Dense4,
    y: Dense4,
    private: Dense3,
    queries: Dense2,
    ranges: _Ranges,
    scores: Dense2,
    summaries: Dense2,
) -> None:
    """Every thread walks through all tasks, and does those whose numbers it draws.

    The arrays from `private` on are its own. That one, being in the cache, serves a lone strand.
    """
    stop, heads, group, _ = q.shape
    drawn, passed = -count_down(counters, counters.size - 1), 0
    while stop:  # from the end, where a prompt's longest tasks are
        if positions[stop - 1] < 0:
            stop -= 1
            continue
        first, earliest = _band_before(stop, len(queries) // group, positions, firsts, starts)
        band, rows, own = slice(first, stop), (stop - first) * group, pages[starts[first] :]
        first_block, last_block = earliest // BLOCK, positions[stop - 1] // BLOCK
        count = min(last_block + 1 - first_block, STRANDS)
        while drawn < passed + heads * count:
            turn, head = divmod(drawn - passed, heads)
            strands = private if count == 1 else shared[head, :, first * group :]
            strand = strands[(first_block + turn) % STRANDS]
            cache = keys[:, head], values[:, head], own
            _to_rows(q[band, head], firsts[band], positions[band], scale, queries, ranges)
            for row in range(rows):
                begin(strand[row], f32(LOWEST), 0.0)
            for block in range(first_block + turn, last_block + 1, STRANDS):
                for top in range(0, rows, HEIGHT):
                    tile = queries[top : min(top + HEIGHT, rows)]
                    attend_block(tile, ranges[top:], cache, block, cap, scores, summaries)
                    for row in range(len(tile)):
                        join(strand[top + row], summaries[row])
            if count == 1 or count_down(counters, first * heads + head) == 1 - count:
                _join_strands(strands, first_block, count, sinks, head, summaries[0], y[band, head])
            drawn = -count_down(counters, counters.size - 1)
        stop, passed = first, passed + heads * count
