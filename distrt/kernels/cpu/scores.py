"""The softmax of a band of attention scores, and its gradient.

The scores have a row for each key and a lane for each of `count` queries, so that no sum crosses
the lanes of a vector.
"""

import math

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.cpu.gemm.panels import copy_across
from distrt.kernels.cpu.jit.compiler import f32, inline
from distrt.kernels.cpu.jit.scalars import RUN, choose, exp_negative, interleaved
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import larger, load, splat, store

BAND = 32  # queries; wider bands skip fewer masked scores, and narrower ones make short products
_NEGLIGIBLE = 1e-24  # smaller weights would breed denormals in the products that follow
_LOWEST = float(np.finfo(np.float32).min)


@inline
def add_mask(scores: Array, count: int, scale: float, mask: Array, spare: Array) -> None:
    """Scale the scores, and add the `mask`, which is empty or has a row for each query."""
    is_whole = mask.size and mask.strides[0]
    if is_whole:
        copy_across(mask.T, spare)
    for key in range(len(scores)):
        shared = splat(mask[0, key] if mask.size else f32(0))
        for at in range(key * BAND, key * BAND + count, LANES):
            added = load(spare, at) if is_whole else shared
            store(scores, at, load(scores, at) * splat(scale) + added)


@inline
def hide_later_keys(scores: Array) -> None:
    """The first row is the key of the first query."""
    for key in range(len(scores)):
        for query in range(BAND):
            scores[key, query] = choose(query < key, f32(-math.inf), scores[key, query])


@inline
def _exponentiate(at: int, flat: Array) -> None:
    term = exp_negative(flat[at])
    flat[at] = choose(term < f32(_NEGLIGIBLE), f32(0), term)


@inline
def to_weights(scores: Array, count: int) -> None:
    """Replace the scores by their softmax, or by zeros if all of a query's are masked."""
    for lane in range(0, count, LANES):
        column = range(lane, scores.size, BAND)
        top = splat(f32(_LOWEST))  # finite, so that masked scores stay infinite below
        for at in column:
            top = larger(top, load(scores, at))
        for at in column:
            store(scores, at, load(scores, at) - top)
    interleaved(_exponentiate, scores.size, (scores.reshape(-1),))
    for lane in range(0, count, LANES):
        column = range(lane, scores.size, BAND)
        total = splat(f32(0))
        for start in range(lane, scores.size, RUN * BAND):
            part = splat(f32(0))
            for at in range(start, min(start + RUN * BAND, scores.size), BAND):
                part = part + load(scores, at)
            total = total + part
        factor = splat(f32(1)) / larger(total, splat(f32(1)))  # the top score alone gives one
        for at in column:
            store(scores, at, load(scores, at) * factor)


@inline
def to_slopes(weights: Array, count: int, scale: float, slopes: Array) -> None:
    """Turn the gradient of the weights into that of the unscaled scores."""
    for lane in range(0, count, LANES):
        column = range(lane, weights.size, BAND)
        shared = splat(f32(0))
        for start in range(lane, weights.size, RUN * BAND):
            part = splat(f32(0))
            for at in range(start, min(start + RUN * BAND, weights.size), BAND):
                part = part + load(weights, at) * load(slopes, at)
            shared = shared + part
        for at in column:
            store(slopes, at, load(weights, at) * (load(slopes, at) - shared) * splat(scale))
