"""Softmax, and the loss and the attention that are built on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from distrt.errors import IndexRangeError, ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes, Labels, Sharding, broadcast_labels
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import (
    FLOAT32,
    HALVES,
    INT64,
    Array,
    TensorType,
    broadcast_shapes,
    common_dtype,
)
from distrt.opset.dropout import Dropout
from distrt.opset.elementwise import Exp
from distrt.opset.shape import Spread
from distrt.opset.summing import product, summed

_T = TypeVar("_T")


def _shifted(xp: ArrayModule, x: Array, axis: int) -> Array:
    # Shifting by the maximum keeps exp finite and cancels in the ratio.
    return x - x.max(axis, keepdims=True) if x.shape[axis] else x


@dataclass(frozen=True)
class Softmax(Op):
    """Turn scores along `axis` into probabilities."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x.require_float()

    def compute(self, xp: ArrayModule, x: Array) -> Array:
        y = xp.exp(_shifted(xp, x, self.axis))
        return y / summed(y, [self.axis], keepdims=True)

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (SoftmaxGrad(self.axis)(dy, y),)

    def split(self, x: TensorType) -> Axes:
        return Axes.broadcast([x.shape], x.shape, whole=[self.axis])


@dataclass(frozen=True)
class SoftmaxGrad(Op):
    axis: int

    def infer(self, dy: TensorType, y: TensorType) -> TensorType:
        return y

    def compute(self, xp: ArrayModule, dy: Array, y: Array) -> Array:
        return y * (dy - summed(dy * y, [self.axis], keepdims=True))


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    def compute(self, xp: ArrayModule, x: Array) -> Array:
        x = _shifted(xp, x, self.axis)
        # The largest term is 1. Keeping it out of the sum keeps a confident row's small loss.
        rest = summed(xp.where(x == 0, 0, xp.exp(x)), [self.axis], keepdims=True)
        ties = (x == 0).sum(self.axis, keepdims=True).astype(x.dtype)
        return x - xp.log1p(rest + (ties - 1))

    def vjp(self, dy: TensorLike, y: TensorLike, x: TensorLike) -> tuple[TensorLike]:
        return (dy - Exp()(y) * dy.sum(self.axis, keepdims=True),)


def bad_label(classes: int, ignore_index: int) -> IndexRangeError:
    return IndexRangeError(f"expected labels from 0 to {classes - 1}, or {ignore_index} to ignore")


@dataclass(frozen=True)
class CrossEntropy(Op):
    """`(logits, labels)` gives each row's loss, which is zero where the label is ignored.

    With `wide`, the losses are float32 though the logits are of a half type.
    """

    ignore_index: int
    wide: bool = field(default=False, repr=False)

    def infer(self, logits: TensorType, labels: TensorType) -> TensorType:
        if logits.ndim == 0 or logits.shape[-1] == 0 or labels.shape != logits.shape[:-1]:
            raise ShapeError(
                f"expected logits with classes last and a label per row, got {logits} and {labels}"
            )
        dtype = logits.require_float().dtype
        return labels.require_integer().with_dtype(FLOAT32 if self.wide else dtype)

    def compute(self, xp: ArrayModule, logits: Array, labels: Array) -> Array:
        classes, labels = logits.shape[-1], labels.astype(INT64)
        counted = labels != self.ignore_index
        in_range = (labels >= 0) & (labels < classes)
        xp.require(in_range | ~counted, bad_label(classes, self.ignore_index))
        chosen = xp.where(in_range, labels, 0)[..., None]
        losses = -xp.take_along_axis(LogSoftmax(-1).compute(xp, logits), chosen, -1)[..., 0]
        return xp.where(counted, losses, 0)

    def vjp(
        self, dy: TensorLike, y: TensorLike, logits: TensorLike, labels: TensorLike
    ) -> tuple[TensorLike, None]:
        return CrossEntropyGrad(self.ignore_index)(dy, logits, labels), None

    def split(self, logits: TensorType, labels: TensorType) -> Axes:
        rows = range(labels.ndim)
        return Axes([[*rows, None], rows], [rows])

    def flops(self, logits: TensorType, labels: TensorType) -> int:
        return 20 * logits.size


@dataclass(frozen=True)
class CrossEntropyGrad(Op):
    ignore_index: int

    def infer(self, dy: TensorType, logits: TensorType, labels: TensorType) -> TensorType:
        return logits

    def compute(self, xp: ArrayModule, dy: Array, logits: Array, labels: Array) -> Array:
        labels = labels.astype(INT64)[..., None]
        target = (xp.arange(logits.shape[-1]) == labels).astype(logits.dtype)
        gradient = (Softmax(-1).compute(xp, logits) - target) * dy[..., None]
        return xp.where(labels != self.ignore_index, gradient, 0)


@dataclass(frozen=True)
class PaddedCrossEntropyGrad(CrossEntropyGrad):
    """With zeros after each row, up to `size`."""

    size: int

    def infer(self, dy: TensorType, logits: TensorType, labels: TensorType) -> TensorType:
        return logits.with_axis(logits.ndim - 1, self.size)

    def compute(self, xp: ArrayModule, dy: Array, logits: Array, labels: Array) -> Array:
        padding = Spread(logits.ndim - 1, range(logits.shape[-1]), self.size)
        return padding.compute(xp, super().compute(xp, dy, logits, labels))


@dataclass(frozen=True)
class CrossEntropyGradAndLoss(Op):
    """`(logits, dy, labels)` gives the results of `CrossEntropyGrad` and of `CrossEntropy`."""

    overwrites = True

    ignore_index: int

    def infer(
        self, logits: TensorType, dy: TensorType, labels: TensorType
    ) -> tuple[TensorType, TensorType]:
        return logits, CrossEntropy(self.ignore_index).infer(logits, labels)

    def compute(
        self, xp: ArrayModule, logits: Array, dy: Array, labels: Array
    ) -> tuple[Array, Array]:
        losses = CrossEntropy(self.ignore_index).compute(xp, logits, labels)
        return CrossEntropyGrad(self.ignore_index).compute(xp, dy, logits, labels), losses

    def flops(self, logits: TensorType, dy: TensorType, labels: TensorType) -> int:
        return CrossEntropy(self.ignore_index).flops(logits, labels)


@dataclass(frozen=True)
class Attention(Op):
    """`(q, k, v[, mask][, context])` on `[batch, heads, length, dim]`.

    The mask is added to the scores. With `causal`, query i sees keys 0 to i. A query that sees no
    key at all gives zeros. A `dropout` needs the context, and acts on the weights as on any array
    of `[batch, heads, queries, keys]`. Its stretches count rows of weights, not elements.
    """

    scale: float
    causal: bool
    dropout: Dropout | None = None

    def extras(self, rest: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        """The operands after `v`, as the mask and the context. Each is one item or none."""
        return (rest[:-1], rest[-1:]) if self.dropout else (rest, ())

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> TensorType:
        mask, _ = self.extras(rest)
        common_dtype(q.require_float(), k, v, *mask)
        batch, heads, queries, dim = q.require_rank(4).shape
        keys = k.require_rank(4).shape[2]
        k.require_shape((batch, heads, keys, dim))
        v.require_rank(4).require_shape((batch, heads, keys, v.shape[3]))
        scores = (batch, heads, queries, keys)
        if mask and broadcast_shapes(mask[0].shape, scores) != scores:
            raise ShapeError(f"expected a mask that broadcasts to {list(scores)}, got {mask[0]}")
        return q.with_axis(3, v.shape[3])

    def weights(self, xp: ArrayModule, q: Array, k: Array, *rest: Array) -> Array:
        """Before any are dropped."""
        mask, _ = self.extras(rest)
        scores = xp.matmul(q, k.swapaxes(-1, -2)) * self.scale
        if mask:
            scores = scores + mask[0]
        if self.causal:
            seen = xp.arange(k.shape[2]) <= xp.arange(q.shape[2])[:, None]
            scores = xp.where(seen, scores, -math.inf)
        blind = (scores == -math.inf).all(-1, keepdims=True)
        return xp.where(blind, 0, Softmax(-1).compute(xp, scores))

    def dropped(self, xp: ArrayModule, x: Array, *rest: Array) -> Array:
        """The weights, or their gradient, after dropout."""
        if not (rows := self.dropout):
            return x
        keys = x.shape[3]
        elements = replace(
            rows, run=rows.run * keys, stride=rows.stride * keys, row=rows.row * keys
        )
        return elements.compute(xp, x, rest[-1])

    def scores_grad(
        self, xp: ArrayModule, dy: Array, weights: Array, v: Array, *rest: Array
    ) -> Array:
        slopes = self.dropped(xp, xp.matmul(dy, v.swapaxes(-1, -2)), *rest)
        return SoftmaxGrad(-1).compute(xp, slopes, weights)

    def compute(self, xp: ArrayModule, q: Array, k: Array, v: Array, *rest: Array) -> Array:
        return product(xp, self.dropped(xp, self.weights(xp, q, k, *rest), *rest), v)

    def vjp(
        self,
        dy: TensorLike,
        y: TensorLike,
        q: TensorLike,
        k: TensorLike,
        v: TensorLike,
        *rest: TensorLike,
    ) -> list[TensorLike | None]:
        if q.dtype in HALVES:
            gradients = dy.apply(AttentionGradGivenOutput(self), y, dy, q, k, v, *rest)
        else:
            gradients = dy.apply(AttentionGrad(self), dy, q, k, v, *rest)
        mask, context = self.extras(rest)
        of_mask = [AttentionScoresGrad(self)(dy, q, k, v, *rest) for _ in mask]
        return [*gradients, *of_mask, *[None] * len(context)]

    def split(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> Axes:
        mask, context = self.extras(rest)
        queries, keys = [0, 1, None if self.causal else 2, None], [0, 1, None, None]
        scores, whole = (*q.shape[:3], k.shape[2]), [2, 3] if self.causal else [3]
        masks = [broadcast_labels(term.shape, scores, whole) for term in mask]
        operands: list[Labels] = [queries, keys, keys, *masks, *[[None]] * len(context)]
        return Axes(operands, [queries], within_rows=True)

    def for_piece(self, sharding: Sharding, piece: TensorType, whole: TensorType) -> Attention:
        if not self.dropout:
            return self
        rows = piece.with_axis(3), whole.with_axis(3)
        return replace(self, dropout=self.dropout.for_piece(sharding, *rows))

    def flops(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> int:
        steps = q.shape[3] + v.shape[3] + (20 if self.dropout else 10)
        return 2 * math.prod(q.shape[:3]) * k.shape[2] * steps


@dataclass(frozen=True)
class AttentionGrad(Op):
    """`(dy, q, k, v, ...)` gives the gradients of q, k and v, working the weights out again."""

    attention: Attention

    def infer(self, dy: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[:3]

    def compute(
        self, xp: ArrayModule, dy: Array, q: Array, k: Array, v: Array, *rest: Array
    ) -> tuple[Array, Array, Array]:
        op = self.attention
        weights = op.weights(xp, q, k, *rest)
        scores = op.scores_grad(xp, dy, weights, v, *rest) * op.scale
        return (
            product(xp, scores, k),
            product(xp, scores.swapaxes(-1, -2), q),
            product(xp, op.dropped(xp, weights, *rest).swapaxes(-1, -2), dy),
        )

    def flops(self, dy: TensorType, *operands: TensorType) -> int:
        return 5 * self.attention.flops(*operands) // 2


@dataclass(frozen=True)
class AttentionGradGivenOutput(Op):
    """`AttentionGrad` after one more operand, the attention's own output.

    That saves the kernels for half types a pass over the keys.
    """

    attention: Attention

    def infer(self, y: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        return AttentionGrad(self.attention).infer(*operands)

    def compute(self, xp: ArrayModule, y: Array, *operands: Array) -> tuple[Array, Array, Array]:
        return AttentionGrad(self.attention).compute(xp, *operands)

    def flops(self, y: TensorType, *operands: TensorType) -> int:
        return AttentionGrad(self.attention).flops(*operands)


@dataclass(frozen=True)
class AttentionScoresGrad(Op):
    """`(dy, q, k, v, mask, ...)` gives the gradient of the scores, for a mask that is learned."""

    attention: Attention

    def infer(self, dy: TensorType, q: TensorType, k: TensorType, *_: TensorType) -> TensorType:
        return q.with_axis(3, k.shape[2])

    def compute(
        self, xp: ArrayModule, dy: Array, q: Array, k: Array, v: Array, *rest: Array
    ) -> Array:
        weights = self.attention.weights(xp, q, k, *rest)
        return self.attention.scores_grad(xp, dy, weights, v, *rest)

    def flops(self, dy: TensorType, *operands: TensorType) -> int:
        return self.attention.flops(*operands)
