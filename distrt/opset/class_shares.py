"""The steps of a softmax that a shard takes alone, on its share of each row's classes.

Between them the members exchange three totals for each row: the share's largest logit, its
softmax's denominator less one, and the label's logit. Keeping the largest term, which is 1, out of
the sum keeps a confident row's small loss.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from distrt.ir.arrays import ArrayModule
from distrt.ir.op import Op
from distrt.ir.types import FLOAT32, HALVES, INT64, Array, TensorType
from distrt.opset.shape import Spread
from distrt.opset.softmax import CrossEntropy, bad_label
from distrt.opset.summing import summed

ELSEWHERE, IGNORED = -1, -2  # the place of a label that another member has, and that none has


@dataclass(frozen=True)
class PlacesInShare(Op):
    """`(labels, member)` gives each label's place among that member's classes."""

    ignore_index: int
    classes: int
    units: int
    shards: int

    def infer(self, labels: TensorType, member: TensorType) -> TensorType:
        return labels.require_integer().with_dtype(INT64)

    def compute(self, xp: ArrayModule, labels: Array, member: Array) -> Array:
        labels, (each, longer) = labels.astype(INT64), divmod(self.units, self.shards)
        counted = labels != self.ignore_index
        in_range = (labels >= 0) & (labels < self.classes)
        xp.require(in_range | ~counted, bad_label(self.classes, self.ignore_index))
        width = self.classes // self.units
        start, stop = ((n * each + xp.minimum(n, longer)) * width for n in (member, member + 1))
        places = xp.where((labels >= start) & (labels < stop), labels - start, ELSEWHERE)
        return xp.where(counted, places, IGNORED)


def _shifts(xp: ArrayModule, tops: Array) -> Array:
    """A share may be all minus infinity, and must then weigh nothing instead of giving NaN."""
    return xp.where(tops == -math.inf, 0, tops)


@dataclass(frozen=True)
class ShareTotals(Op):
    """`(logits, places)` gives each row's totals. Those of an ignored row are zeros."""

    def infer(self, logits: TensorType, places: TensorType) -> TensorType:
        dtype = FLOAT32 if logits.dtype in HALVES else logits.dtype
        return TensorType((*places.shape, 3), dtype)

    def compute(self, xp: ArrayModule, logits: Array, places: Array) -> Array:
        return ShareExponentials().compute(xp, logits, places)[1]

    def flops(self, logits: TensorType, places: TensorType) -> int:
        return CrossEntropy(IGNORED).flops(logits, places)


@dataclass(frozen=True)
class ShareExponentials(Op):
    """`(logits, places)` gives the numerators of the share's own softmax, and `ShareTotals`."""

    overwrites = True

    def infer(self, logits: TensorType, places: TensorType) -> tuple[TensorType, TensorType]:
        return logits, ShareTotals().infer(logits, places)

    def compute(self, xp: ArrayModule, logits: Array, places: Array) -> tuple[Array, Array]:
        places, tops = places[..., None], logits.max(-1, keepdims=True)
        gaps = logits - _shifts(xp, tops)
        numerators = xp.exp(gaps)
        rest = summed(xp.where(gaps == 0, 0, numerators), [logits.ndim - 1], keepdims=True)
        ties = (gaps == 0).sum(-1, keepdims=True).astype(logits.dtype)
        chosen = xp.take_along_axis(logits, xp.maximum(places, 0), -1)
        totals = xp.concatenate([tops, rest + (ties - 1), xp.where(places >= 0, chosen, 0)], -1)
        counted = places != IGNORED
        return xp.where(counted, numerators, 0), xp.where(counted, totals, 0)

    def flops(self, logits: TensorType, places: TensorType) -> int:
        return ShareTotals().flops(logits, places)


@dataclass(frozen=True)
class JoinTotals(Op):
    """`(own, everyone's, places)` gives the terms of the losses, the shifts and the offsets.

    The member that has a row's label has its whole loss. The logarithm of the probability of one
    of this member's logits is `logit - shift - offset`.
    """

    def infer(self, own: TensorType, *_: TensorType) -> tuple[TensorType, ...]:
        return (own.with_axis(own.ndim - 1),) * 3

    def compute(
        self, xp: ArrayModule, own: Array, everyones: Array, places: Array
    ) -> tuple[Array, Array, Array]:
        tops, excesses = everyones[..., 0], everyones[..., 1]
        top = tops.max(0)
        terms = xp.where(tops == top, excesses, xp.exp(tops - top) * (1 + excesses))
        ties = (tops == top).sum(0).astype(own.dtype)
        offsets = xp.log1p(terms.sum(0) + (ties - 1)) + (top - own[..., 0])
        shifts = _shifts(xp, own[..., 0])
        return xp.where(places >= 0, offsets + (shifts - own[..., 2]), 0), shifts, offsets


@dataclass(frozen=True)
class ShareGrad(Op):
    """`(logits, dy, places, shifts, offsets)` gives the gradient of the share's logits."""

    padding: int = 0  # zeros after each row

    def infer(self, logits: TensorType, *_: TensorType) -> TensorType:
        return logits.with_axis(logits.ndim - 1, logits.shape[-1] + self.padding)

    def compute(
        self,
        xp: ArrayModule,
        logits: Array,
        dy: Array,
        places: Array,
        shifts: Array,
        offsets: Array,
    ) -> Array:
        numerators = xp.exp(logits - shifts[..., None])
        gradient = ShareGradOfExponentials().compute(xp, numerators, dy, places, offsets)
        width = logits.shape[-1]
        return Spread(logits.ndim - 1, range(width), width + self.padding).compute(xp, gradient)


@dataclass(frozen=True)
class ShareGradOfExponentials(Op):
    """`(numerators, dy, places, offsets)` gives the same, with no further exponential for each."""

    overwrites = True

    def infer(self, numerators: TensorType, *_: TensorType) -> TensorType:
        return numerators

    def compute(
        self, xp: ArrayModule, numerators: Array, dy: Array, places: Array, offsets: Array
    ) -> Array:
        places = places[..., None]
        target = (xp.arange(numerators.shape[-1]) == places).astype(numerators.dtype)
        gradient = (numerators * xp.exp(-offsets)[..., None] - target) * dy[..., None]
        return xp.where(places != IGNORED, gradient, 0)
