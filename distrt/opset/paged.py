"""Attention over keys and values that earlier calls left in pages (Kwon et al. 2023)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from distrt.errors import ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes, Labels
from distrt.ir.op import Op
from distrt.ir.types import FLOAT32, HALVES, Array, TensorType, common_dtype

PAGE = 16  # tokens

_T = TypeVar("_T")


@dataclass(frozen=True)
class PagedAttention(Op):
    """`(q, k, v, positions, firsts, starts, pages[, sinks][, keys, values])`, for a row of tokens.

    `q` is `[tokens, key heads, group, dim]`, and `k` and `v` are `[tokens, key heads, dim]`. Token
    t's sequence keeps position p in page `pages[starts[t] + p // PAGE]`. All tokens' keys and
    values are stored first. Then each sees its sequence from `firsts[t]` to `positions[t]`. A token
    whose position is negative is padding: it stores nothing, and gives zeros.

    A score s becomes `cap * tanh(s / cap)`, and a head's sink is one more score with no value. A
    token's result has the same bits whatever the other tokens are, and whichever pages it has.

    This is the one op that writes to operands: `keys` and `values`, whose other contents may be
    anything. So that no pass can copy them, they are added after the last pass. Without them, the
    op works on a cache of its own.
    """

    scale: float
    cache: str  # names the two arrays
    capacity: int  # in pages
    cap: float | None = None
    has_sinks: bool = False

    def extras(self, rest: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        """The sinks and the cache, either of which may be empty, of the operands after `pages`."""
        return rest[: self.has_sinks], rest[self.has_sinks :]

    def cache_types(self, k: TensorType, v: TensorType) -> tuple[TensorType, TensorType]:
        _, heads, dim = k.shape
        keys = k.with_shape((self.capacity, heads, dim, PAGE))
        return keys, v.with_shape((self.capacity, heads, PAGE, v.shape[2]))

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *others: TensorType) -> TensorType:
        tokens, heads, group, dim = q.require_float().require_rank(4).shape
        k.require_shape((tokens, heads, dim))
        v.require_rank(3).require_shape((tokens, heads, v.shape[2]))
        for one in others[:3]:
            one.require_integer().require_shape((tokens,))
        others[3].require_integer().require_rank(1)
        sinks, cache = self.extras(others[4:])
        common_dtype(q, k, v, *(one.require_shape((heads, group)) for one in sinks))
        if cache and tuple(cache) != self.cache_types(k, v):
            raise ShapeError(f"expected a cache of {self.capacity} pages, got {cache[0]}")
        return q.with_axis(3, v.shape[2])

    def evaluate(self, xp: ArrayModule, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """The cache keeps its type, and so is never a widened copy."""
        xp.activate()
        return (self.compute(xp, *arrays),)

    def compute(self, xp: ArrayModule, q: Array, k: Array, v: Array, *others: Array) -> Array:
        positions, firsts, starts, pages = others[:4]
        sinks, cache = self.extras(others[4:])
        kinds = self.cache_types(TensorType.of(k), TensorType.of(v))
        keys, values = cache or [xp.zeros(kind.shape, kind.dtype) for kind in kinds]
        real = xp.flatnonzero(positions >= 0)
        own, slots = pages[starts[real] + positions[real] // PAGE], positions[real] % PAGE
        keys[own, :, :, slots], values[own, :, slots] = k[real], v[real]

        wide = FLOAT32 if q.dtype in HALVES else q.dtype
        y = xp.zeros((*q.shape[:3], v.shape[2]), q.dtype)
        for token in real.tolist():
            seen = xp.arange(int(firsts[token]), int(positions[token]) + 1)
            own, slots = pages[starts[token] + seen // PAGE], seen % PAGE
            past = keys[own, :, :, slots].transpose(1, 2, 0), values[own, :, slots].swapaxes(0, 1)
            arrays = (xp.ascontiguousarray(one, wide) for one in (q[token], *past, *sinks))
            y[token] = self._attend(xp, *arrays)
        return y

    def _attend(
        self, xp: ArrayModule, q: Array, keys: Array, values: Array, *sinks: Array
    ) -> Array:
        scores = xp.matmul(q, keys) * self.scale
        if self.cap is not None:
            scores = xp.tanh(scores / self.cap) * self.cap
        scores = xp.concatenate([scores, *(one[..., np.newaxis] for one in sinks)], -1)
        weights = xp.exp(scores - scores.max(-1, keepdims=True))
        weights = weights / weights.sum(-1, keepdims=True)
        return xp.matmul(weights[..., : keys.shape[-1]], values)

    def split(self, q: TensorType, k: TensorType, v: TensorType, *others: TensorType) -> Axes:
        sinks, cache = self.extras(others[4:])
        queries, keys = [None, 1, 2, None], [None, 1, None]
        operands: list[Labels] = [queries, keys, keys, *[[None]] * 4]
        operands += [*[[1, 2]] * len(sinks), *[[None, 1, None, None]] * len(cache)]
        return Axes(operands, [queries])

    def flops(self, q: TensorType, k: TensorType, v: TensorType, *others: TensorType) -> int:
        """For sequences of a few pages, since their lengths are data."""
        return 2 * math.prod(q.shape[:3]) * 8 * PAGE * (q.shape[3] + v.shape[2])
