"""Attention, one head and one band of queries at a time, so that the scores stay in the cache.

A causal band never reads the keys and values beyond its last query. A NaN or an infinity among
those therefore does not reach it, although the plain form spreads it through a zero weight.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from distrt.ir.types import FLOAT32, INT64, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import expanded, suits_loops
from distrt.kernels.cpu.dropout import apply_factors, draw_columns, dropout_numbers
from distrt.kernels.cpu.gemm.panels import HEIGHT, WIDTH, copy_across, multiply_panels, pack
from distrt.kernels.cpu.gemm.prefetch import idle, through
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
from distrt.kernels.cpu.jit.threads import PRODUCTS_PER_ELEMENT, call_together, shares
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import load_first, store_first
from distrt.kernels.cpu.scores import BAND, add_mask, hide_later_keys, to_slopes, to_weights
from distrt.opset.softmax import Attention, AttentionGrad, AttentionScoresGrad

_DEPTH = 128  # keys whose weights stay in the first cache while they are multiplied
_NO_MASK = np.empty((0, 0, 0, 0), FLOAT32)
_NO_DROPOUT = np.empty(0, INT64), np.empty(0, INT64), 1.0
_tiled_loop = partial(loop, variant=str(LANES))


@inline
def _multiply(a: Array, panels: Array, c: Array, add: bool) -> None:
    """Each strip fetches the next one's results, which long sequences push out of the cache."""
    across, pitch = -(-c.shape[1] // WIDTH), HEIGHT * c.strides[0]
    for k in range(0, a.shape[1], _DEPTH):
        part = a[:, k : k + _DEPTH]
        near = through(c[HEIGHT : 2 * HEIGHT], across, part.shape[1], panels)
        multiply_panels(part, panels[:, k:], c, add or k > 0, near, pitch, idle(panels))


@inline
def _gather(source: Array, target: Array) -> None:
    """A head's rows often lie so far apart that they fight over cache sets."""
    if source.strides[1] != source.itemsize:
        copy_across(source, target)
        return
    width = source.shape[1]
    for i in range(len(source)):
        for j in range(0, width, LANES):
            store_first(target[i], j, width - j, load_first(source[i], j, width - j))


@inline
def _dot_products(rows: Array, band: Array, turned: Array, scores: Array) -> None:
    """Each of the `rows` with each row of the `band`. Lanes beyond the band become zeros."""
    pack(band.T, turned)
    _multiply(rows, turned, scores[:, : len(band) + -len(band) % LANES], False)


@inline
def _weights(
    keys: Array,
    queries: Array,
    first: int,
    mask: Array,
    scale: float,
    causal: bool,
    turned: Array,
    scores: Array,
    spare: Array,
) -> None:
    _dot_products(keys, queries, turned, scores)
    add_mask(scores, len(queries), scale, mask[first : first + BAND, : len(keys)], spare)
    if causal:
        hide_later_keys(scores[first:])
    to_weights(scores, len(queries))


@_tiled_loop
def _attend(
    q: Strided4,
    k: Strided4,
    v: Strided4,
    mask: Strided4,
    scale: float,
    causal: bool,
    context: Integers,
    numbers: Integers,
    gain: float,
    y: Dense4,
    states: Integers,
    scores: Dense2,
    spare: Dense2,
    keys: Dense2,
    turned: Dense3,
    value_panels: Dense3,
    start: int,
    stop: int,
) -> None:
    for index in range(start, stop):
        b, h = divmod(index, q.shape[1])
        _gather(k[b, h], keys)
        pack(v[b, h], value_panels)
        for first in range(0, q.shape[2], BAND):
            last = min(first + BAND, q.shape[2])
            seen = min(last, len(keys)) if causal else len(keys)
            queries, weights = q[b, h, first:last], scores[:seen]
            _weights(keys[:seen], queries, first, mask[b, h], scale, causal, turned, weights, spare)
            if context.size:
                row = index * q.shape[2] + first
                draw_columns(context, numbers, gain, row, len(keys), states, spare[:seen])
                apply_factors(spare[:seen], weights, weights)
            _multiply(weights[:, : last - first].T, value_panels, y[b, h, first:last], False)


@_tiled_loop
def _attend_grad(
    dy: Strided4,
    q: Strided4,
    k: Strided4,
    v: Strided4,
    mask: Strided4,
    scale: float,
    causal: bool,
    context: Integers,
    numbers: Integers,
    gain: float,
    dq: Dense4,
    dk: Dense4,
    dv: Dense4,
    states: Integers,
    scores: Dense2,
    spare: Dense2,
    keys: Dense2,
    turned: Dense3,
    values: Dense2,
    factors: Dense2,
    key_panels: Dense3,
    band_panels: Dense3,
    start: int,
    stop: int,
) -> None:
    for index in range(start, stop):
        b, h = divmod(index, q.shape[1])
        _gather(k[b, h], keys)
        _gather(v[b, h], values)
        pack(k[b, h], key_panels)
        # The last band goes first, since it writes every key that any band sees.
        for first in range((q.shape[2] - 1) // BAND * BAND, -1, -BAND):
            last = min(first + BAND, q.shape[2])
            seen, add = min(last, len(keys)) if causal else len(keys), last < q.shape[2]
            queries, incoming = q[b, h, first:last], dy[b, h, first:last]
            weights, slopes = scores[:seen], spare[:seen]
            _weights(keys[:seen], queries, first, mask[b, h], scale, causal, turned, weights, spare)
            if context.size:
                row = index * q.shape[2] + first
                draw_columns(context, numbers, gain, row, len(keys), states, factors[:seen])
                apply_factors(factors[:seen], weights, slopes)
            used = slopes if context.size else weights
            pack(incoming, band_panels)
            _multiply(used[:, : last - first], band_panels, dv[b, h, :seen], add)
            _dot_products(values[:seen], incoming, turned, slopes)
            if context.size:
                apply_factors(factors[:seen], slopes, slopes)
            to_slopes(weights, last - first, scale, slopes)
            _multiply(slopes[:, : last - first].T, key_panels, dq[b, h, first:last], False)
            pack(queries, band_panels)
            _multiply(slopes[:, : last - first], band_panels, dk[b, h, :seen], add)


@_tiled_loop
def _attend_scores_grad(
    dy: Strided4,
    q: Strided4,
    k: Strided4,
    v: Strided4,
    mask: Strided4,
    scale: float,
    causal: bool,
    context: Integers,
    numbers: Integers,
    gain: float,
    dscores: Dense4,
    states: Integers,
    weights: Dense2,
    slopes: Dense2,
    keys: Dense2,
    turned: Dense3,
    values: Dense2,
    factors: Dense2,
    start: int,
    stop: int,
) -> None:
    for index in range(start, stop):
        b, h = divmod(index, q.shape[1])
        _gather(k[b, h], keys)
        _gather(v[b, h], values)
        for first in range(0, q.shape[2], BAND):
            queries, incoming = q[b, h, first : first + BAND], dy[b, h, first : first + BAND]
            _weights(keys, queries, first, mask[b, h], scale, causal, turned, weights, slopes)
            _dot_products(values, incoming, turned, slopes)
            if context.size:
                row = index * q.shape[2] + first
                draw_columns(context, numbers, gain, row, len(keys), states, factors)
                apply_factors(factors, slopes, slopes)
            to_slopes(weights, len(queries), f32(1), slopes)
            copy_across(slopes[:, : len(queries)].T, dscores[b, h, first:])


def attention(op: Attention, site: Site) -> bool:
    if not _suits(site):
        return False
    _bind(site, _attend(), op, [], [_panels(*site.operands[2].shape[2:])])
    return True


def attention_grad(op: AttentionGrad, site: Site) -> bool:
    if not _suits(site):
        return False
    dy, _, k, v = site.operands[:4]
    if op.attention.causal and k.shape[2] > dy.shape[2]:
        for gradient in site.results[1:]:
            site.call(gradient[:, :, dy.shape[2] :].fill, 0)  # keys that no query sees
    panels = _panels(*k.shape[2:]), _panels(BAND, max(k.shape[3], v.shape[3]))
    _bind(site, _attend_grad(), op.attention, [dy], [*_grad_rooms(op.attention, v), *panels])
    return True


def attention_scores_grad(op: AttentionScoresGrad, site: Site) -> bool:
    if not _suits(site):
        return False
    dy, _, _, v = site.operands[:4]
    _bind(site, _attend_scores_grad(), op.attention, [dy], _grad_rooms(op.attention, v))
    return True


def _grad_rooms(op: Attention, v: Array) -> list[tuple[int, ...]]:
    """For a head's values, and for dropout's factors."""
    return [v.shape[2:], (v.shape[2] if op.dropout else 0, BAND)]


def _suits(site: Site) -> bool:
    return suits_loops(site) and all(array.size for array in site.operands)


def _panels(depth: int, width: int) -> tuple[int, ...]:
    return -(-width // WIDTH), depth, WIDTH


def _bind(
    site: Site,
    run: Callable[..., Any],
    op: Attention,
    leading: Sequence[Array],
    rooms: Sequence[tuple[int, ...]],
) -> None:
    """Each thread takes some heads. `rooms` are the shapes of the scratch that only `run` needs."""
    q, k, v, *rest = site.operands[len(leading) :]
    mask, context = op.extras(rest)
    heads, keys, depth = q.shape[0] * q.shape[1], k.shape[2], max(k.shape[3], v.shape[3])
    added = expanded(mask[0], (*q.shape[:3], keys)) if mask else _NO_MASK
    dropout = _NO_DROPOUT
    if op.dropout:
        dropout = site.dense(context[0], INT64), dropout_numbers(op.dropout), op.dropout.gain
    arguments = *leading, q, k, v, added, float(op.scale), op.causal, *dropout, *site.results
    shapes = (keys, BAND), (keys, BAND), k.shape[2:], _panels(depth, BAND), *rooms
    calls = []
    for part in shares(heads, 4 * q.size * keys // PRODUCTS_PER_ELEMENT):
        scratch = site.scratch((BAND,), INT64), *(site.scratch(shape, FLOAT32) for shape in shapes)
        calls.append(partial(run, *arguments, *scratch, part.start, part.stop))
    call_together(site, calls)
