"""Attention of a few rows to one block of positions, and the joining of blocks.

A row is one head of one token. Its summary of some positions has three parts: the sums of their
weighted values, padded to whole tiles; a vector whose lanes add up to their weights; and a vector
of the top score, which the weights are relative to (Milakov and Gimelshein 2018).
"""

from distrt.ir.types import Array
from distrt.kernels.cpu.jit.compiler import f32, inline
from distrt.kernels.cpu.jit.lanes import LOWEST, between, higher, highest, summed, tanh, weight
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import load, load_first, multiply_add, splat, store, store_first
from distrt.kernels.cpu.paged.tiles import LEG, WIDTH, add_leg, score_leg
from distrt.opset.paged import PAGE

BLOCK = 256  # positions

_TOTAL, _TOP = 2 * LANES, LANES  # where those parts begin, counted back from a summary's end


def summary_size(width: int) -> int:
    return width + -width % WIDTH + _TOTAL


@inline
def begin(summary: Array, top: float, total: float) -> None:
    """A summary of one score with no value, or with a `total` of zero, of nothing."""
    for at in range(0, summary.size - _TOP, LANES):
        store(summary, at, splat(f32(0)))
    summary[summary.size - _TOTAL] = total
    store(summary, summary.size - _TOP, higher(splat(f32(LOWEST)), splat(top)))


@inline
def join(summary: Array, other: Array) -> None:
    """Add `other` to `summary`. A summary of nothing changes no number."""
    end = summary.size - _TOP
    own_top, other_top = load(summary, end), load(other, end)
    top = higher(own_top, other_top)
    own_factor, other_factor = weight(own_top - top), weight(other_top - top)
    for at in range(0, end, LANES):
        own = load(summary, at) * own_factor
        store(summary, at, multiply_add(load(other, at), other_factor, own))
    store(summary, end, top)


@inline
def conclude(summary: Array, y: Array) -> None:
    factor = splat(f32(1)) / summed(load(summary, summary.size - _TOTAL))
    for at in range(0, y.size, LANES):
        # Adding zero settles the sign of a zero, which a summary of nothing can change.
        store_first(y, at, y.size - at, multiply_add(load(summary, at), factor, splat(f32(0))))


@inline
def _to_weights(scores: Array, start: int, stop: int, cap: float, summary: Array) -> None:
    """Replace the scores from `start` to before `stop`, which is later, and note their weight."""
    first, last = start & -LANES, (stop - 1) & -LANES
    if cap:
        for at in range(first, stop, LANES):
            store(scores, at, tanh(load(scores, at) / splat(cap)) * splat(cap))
    for at in (first, last):
        store(scores, at, between(load(scores, at), start - at, stop - at))
    top, total = splat(f32(LOWEST)), splat(f32(0))
    for at in range(first, stop, LANES):
        top = higher(load(scores, at), top)
    top = highest(top)
    for at in range(first, stop, LANES):
        weights = weight(load(scores, at) - top)
        store(scores, at, weights)
        total = total + weights
    store(summary, summary.size - _TOTAL, total)
    store(summary, summary.size - _TOP, top)


@inline
def _add_values(
    weights: Array, values: Array, pages: Array, origin: int, start: int, stop: int, sums: Array
) -> None:
    """What `add_leg` does, for one row."""
    width = values.shape[2]
    for position in range(start, stop):
        factor = splat(weights[position - origin])
        row = values[pages[position // PAGE], position % PAGE]
        for at in range(0, width, LANES):
            store(sums, at, multiply_add(factor, load_first(row, at, width - at), load(sums, at)))


@inline
def attend_block(
    queries: Array,
    ranges: Array,
    cache: tuple[Array, Array, Array],
    block: int,
    cap: float,
    scores: Array,
    summaries: Array,
) -> None:
    """Summarise a block, for as many rows as a tile has at most.

    Each row sees a range of positions. The ranges leave no gap between them. The `cache` is one
    head's keys and values, and the sequence's pages.
    """
    (keys, values, pages), origin, end = cache, block * BLOCK, (block + 1) * BLOCK
    earliest, latest, shared_start, shared_stop = end, origin, origin, end
    for row in range(len(queries)):
        start, stop = max(ranges[row, 0], origin), min(ranges[row, 1], end)
        earliest, latest = min(earliest, start), max(latest, stop)
        shared_start, shared_stop = max(shared_start, start), min(shared_stop, stop)
    shared_stop = max(shared_start, shared_stop)
    first = earliest & -PAGE if earliest < latest else latest
    for at in range(first, latest, LEG):
        wanted, ahead = (keys, at + LEG) if at + LEG < latest else (values, first)
        score_leg(queries, keys, pages, (at, ahead, latest - 1), wanted, scores[:, at - origin :])

    # A value that a row does not see may be NaN, so a tile takes only those that all of them see.
    for row in range(len(queries)):
        start, stop = max(ranges[row, 0], origin), min(ranges[row, 1], end)
        begin(summaries[row], f32(LOWEST), 0.0)
        if start < stop:
            _to_weights(scores[row], start - origin, stop - origin, cap, summaries[row])
            stop = min(stop, shared_start)
            _add_values(scores[row], values, pages, origin, start, stop, summaries[row])
    if shared_start < shared_stop:
        for at in range(shared_start & -PAGE, shared_stop, LEG):
            weights = scores[: len(queries), at - origin :]
            add_leg(weights, values, pages, (at, shared_start, shared_stop), summaries)
    for row in range(len(queries)):
        stop = min(ranges[row, 1], end)
        _add_values(scores[row], values, pages, origin, shared_stop, stop, summaries[row])
