"""The layers that ONNX Runtime's tools fuse an encoder into, in floats and in 8 bits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrt.errors import UnsupportedOpError
from distrt.importers.constants import positions
from distrt.importers.onnx.converters import quantised
from distrt.importers.onnx.dtypes import widened
from distrt.importers.source import Row
from distrt.ir.types import FLOAT32
from distrt.ops import layers, shapes
from distrt.ops.arithmetic import where
from distrt.tracing.expr import Expr
from distrt.tracing.indexing import take
from distrt.tracing.operands import as_expr


def _attend(
    projected: Expr,
    mask: Expr | None,
    heads: int,
    is_causal: int,
    scale: float,
    hidden: float,
) -> Expr:
    """`projected` has queries, keys and values side by side. `hidden` is a masked key's score."""
    rows, length, width = projected.shape
    parts = shapes.split(projected, 3, 2)
    q, k, v = (part.reshape(rows, length, heads, -1).swapaxes(1, 2) for part in parts)
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    if mask is not None:
        if mask.shape == (rows,):  # the lengths
            mask = mask[:, None] > positions(length)
        if mask.ndim not in (2, 3):
            raise UnsupportedOpError(f"expected a mask of lengths or of keys, got {mask.type}")
        seen = mask.reshape(rows, 1, -1, length) > 0
        scores = scores + where(seen, 0, hidden).astype(scores.dtype)
    if is_causal:
        scores = where(np.tri(length, dtype=bool), scores, -np.inf)
    return (layers.softmax(scores, 3) @ v).swapaxes(1, 2).reshape(rows, length, width // 3)


def _require_absent(*operands: Expr | None) -> None:
    if any(one is not None for one in operands):
        raise UnsupportedOpError("a cache of keys and a bias on the scores are not supported")


def _attention(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    *others: Expr | None,
    num_heads: int,
    mask_filter_value: float = -1e4,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Expr:
    _require_absent(*others)
    if len(set(qkv_hidden_sizes)) > 1:
        raise UnsupportedOpError(f"expected equal qkv_hidden_sizes, got {qkv_hidden_sizes}")
    projected = x @ weight if bias is None else x @ weight + bias
    return _attend(projected, mask, num_heads, unidirectional, scale, mask_filter_value)


def _quantised_attention(
    x: Expr,
    weight: Expr,
    bias: Expr,
    x_scale: Expr,
    weight_scale: Expr,
    mask: Expr | None = None,
    x_zero: Expr | None = None,
    weight_zero: Expr | None = None,
    past: Expr | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -1e4,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Expr:
    _require_absent(past)
    sums = quantised.matmul(x, weight, x_zero, weight_zero).astype(FLOAT32)
    projected = (sums * (x_scale * weight_scale) + bias).astype(bias.dtype)
    return _attend(projected, mask, num_heads, unidirectional, scale, mask_filter_value)


def _lengths(ids: Expr, mask: Expr | None) -> Expr:
    counted = as_expr(np.int32(0)).broadcast_to(ids.shape) if mask is None else mask == 1
    return counted.astype(np.int32).sum(1).astype(np.int32)


def _embed(
    ids: Expr,
    segments: Expr | None,
    word_table: Expr,
    position_table: Expr,
    segment_table: Expr | None,
    gain: Expr,
    bias: Expr,
    mask: Expr | None = None,
    places: Expr | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only whether the lengths are wanted
) -> tuple[Expr, ...]:
    places = as_expr(positions(ids.shape[1])) if places is None else places
    total = take(word_table, ids) + take(position_table, places)
    if segments is not None and segment_table is not None:
        total = total + take(segment_table, segments)
    return layers.layer_norm(total, gain, bias, epsilon), _lengths(ids, mask), total


def _quantised_embed(
    ids: Expr, segments: Expr | None, *operands: Any, epsilon: float = 1e-12
) -> tuple[Expr, Expr]:
    tables, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]

    def restored(place: int, rows: Any = None) -> Expr:
        stored = tables[place] if rows is None else take(tables[place], rows)
        return quantised.dequantize(stored, scales[place], zeros[place])

    total = restored(0, ids) + restored(1, positions(ids.shape[1]))
    total = total if segments is None else total + restored(2, segments)
    return layers.layer_norm(total, restored(3), restored(4), epsilon), _lengths(ids, mask)


def _skip_norm(
    x: Expr,
    skipped: Expr,
    gain: Expr,
    shift: Expr | None = None,
    bias: Expr | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Expr, ...]:
    total = x + skipped if bias is None else x + bias + skipped
    mean = widened(total).mean(-1, keepdims=True)
    inverse = (((total - mean) ** 2).mean(-1, keepdims=True) + epsilon) ** -0.5
    return layers.layer_norm(total, gain, shift, epsilon), mean, inverse, total


ROWS: Mapping[str, Row] = {
    "Attention": _attention,
    "QAttention": _quantised_attention,
    "EmbedLayerNormalization": _embed,
    "QEmbedLayerNormalization": _quantised_embed,
    "SkipLayerNormalization": _skip_norm,
    "Gelu": lambda x: layers.gelu(x),
    "BiasGelu": lambda x, bias: layers.gelu(x + bias),
    "FastGelu": lambda x, bias=None: layers.gelu(x if bias is None else x + bias, True),
}
