"""Attention, one head and one band of queries at a time, so that the scores stay in the cache.

A causal band never reads the keys and values beyond its last query. A NaN or an infinity among
those therefore does not reach it, although the plain form spreads it through a zero weight.
"""

import math

import numpy as np

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import expanded, suits_loops
from distrt.kernels.cpu.blas import INDEX_LIMIT, blas_operand, gemm_address, multiply
from distrt.kernels.cpu.compiler import Dense2, Dense4, Strided4, f32, inline, loop
from distrt.kernels.cpu.scalars import dot, exp_negative, largest, plus
from distrt.opset.softmax import Attention, AttentionGrad

_BAND, _CAUSAL_BAND = 128, 64  # narrow bands skip more masked scores, but repack the keys more
_NEGLIGIBLE = 1e-24  # smaller weights would breed denormals in the products that follow
_NO_MASK = np.empty((0, 0, 0, 0), FLOAT32)


@inline
def _to_weights(row: Array, seen: int) -> None:
    """Replace scores by their softmax over the first `seen`, or by zeros if all are masked."""
    hidden = row[seen:]
    for j in range(hidden.size):
        hidden[j] = -math.inf
    top, total = largest(row), f32(0)
    top = f32(0) if top == -math.inf else top
    for j in range(row.size):
        term = exp_negative(row[j] - top)
        row[j] = f32(0) if term < f32(_NEGLIGIBLE) else term
        total = plus(total, term)
    factor = f32(0) if total == 0 else f32(1) / total
    for j in range(row.size):
        row[j] *= factor


@inline
def _band_weights(
    scores: Array, keys: int, mask: Array, batch: int, head: int, first: int, causal: bool
) -> None:
    for i in range(scores.shape[0]):
        row = scores[i, :keys]
        if mask.size:
            added = mask[batch, head, first + i]
            for j in range(keys):
                row[j] += added[j]
        _to_weights(row, first + i + 1 if causal else keys)


@loop
def _attend(
    gemm: int,
    q: Strided4,
    k: Strided4,
    v: Strided4,
    mask: Strided4,
    scale: float,
    causal: bool,
    scores: Dense2,
    y: Dense4,
) -> None:
    for index in range(q.shape[0] * q.shape[1]):
        b, h = divmod(index, q.shape[1])
        for first in range(0, q.shape[2], scores.shape[0]):
            last = min(first + scores.shape[0], q.shape[2])
            keys = min(last, k.shape[2]) if causal else k.shape[2]
            weights = scores[: last - first, :keys]
            multiply(gemm, scale, q[b, h, first:last], k[b, h, :keys].T, 0, weights)
            _band_weights(scores[: last - first], keys, mask, b, h, first, causal)
            multiply(gemm, 1, weights, v[b, h, :keys], 0, y[b, h, first:last])


@loop
def _attend_grad(
    gemm: int,
    dy: Strided4,
    q: Strided4,
    k: Strided4,
    v: Strided4,
    mask: Strided4,
    scale: float,
    causal: bool,
    scores: Dense2,
    slopes: Dense2,
    dq: Dense4,
    dk: Dense4,
    dv: Dense4,
) -> None:
    band = scores.shape[0]
    for index in range(q.shape[0] * q.shape[1]):
        b, h = divmod(index, q.shape[1])
        beta = 0  # the last band goes first, since it writes every key that any band sees
        for first in range((q.shape[2] - 1) // band * band, -1, -band):
            last = min(first + band, q.shape[2])
            keys = min(last, k.shape[2]) if causal else k.shape[2]
            weights, dscores = scores[: last - first, :keys], slopes[: last - first, :keys]
            queries, incoming, seen = q[b, h, first:last], dy[b, h, first:last], k[b, h, :keys]
            multiply(gemm, scale, queries, seen.T, 0, weights)
            _band_weights(scores[: last - first], keys, mask, b, h, first, causal)
            multiply(gemm, 1, weights.T, incoming, beta, dv[b, h, :keys])
            multiply(gemm, 1, incoming, v[b, h, :keys].T, 0, dscores)
            for i in range(last - first):
                row, slope = scores[i, :keys], slopes[i, :keys]
                shared = dot(row, slope)
                for j in range(keys):
                    slope[j] = row[j] * (slope[j] - shared) * scale
            multiply(gemm, 1, dscores, seen, 0, dq[b, h, first:last])
            multiply(gemm, 1, dscores.T, queries, beta, dk[b, h, :keys])
            beta = 1


def attention(op: Attention, site: Site) -> bool:
    if not _suits(site):
        return False
    arguments = _arguments(op, site, *site.operands)
    site.call(_attend(), gemm_address(FLOAT32), *arguments, *site.results)
    return True


def attention_grad(op: AttentionGrad, site: Site) -> bool:
    if not _suits(site):
        return False
    dy, *operands = site.operands
    arguments = [blas_operand(site, dy), *_arguments(op.attention, site, *operands)]
    slopes = site.scratch(arguments[-1].shape, FLOAT32)
    if op.attention.causal and operands[1].shape[2] > dy.shape[2]:
        for gradient in site.results[1:]:
            site.call(gradient[:, :, dy.shape[2] :].fill, 0)  # keys that no query sees
    site.call(_attend_grad(), gemm_address(FLOAT32), *arguments, slopes, *site.results)
    return True


def _suits(site: Site) -> bool:
    return suits_loops(site) and all(0 < array.size < INDEX_LIMIT for array in site.operands)


def _arguments(
    op: Attention, site: Site, q: Array, k: Array, v: Array, *mask: Array
) -> list[Array]:
    queries, keys = q.shape[2], k.shape[2]
    added = expanded(mask[0], (*q.shape[:3], keys)) if mask else _NO_MASK
    scores = site.scratch((min(queries, _CAUSAL_BAND if op.causal else _BAND), keys), FLOAT32)
    matrices = [blas_operand(site, array) for array in (q, k, v)]
    return [*matrices, added, float(op.scale), op.causal, scores]
