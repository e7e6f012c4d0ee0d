"""Normalisation, embeddings, dropout, attention and recurrence."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from distrt.errors import UnsupportedOpError
from distrt.importers.constants import Static, ints, is_known, number, positions
from distrt.importers.decompositions.lookups import searchsorted
from distrt.importers.decompositions.sequences import recurrent_layers
from distrt.importers.source import Row
from distrt.ir.types import BOOL, broadcast_shapes
from distrt.ops import layers, shapes, special
from distrt.ops.arithmetic import maximum, sqrt, stop_gradient, where
from distrt.ops.scatter import put_along_axis
from distrt.opset.recurrent import Kind
from distrt.tracing.expr import Expr
from distrt.tracing.operands import as_expr
from distrt.tracing.tensor import evaluator


def _batch_norm(
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    momentum: Static,
    eps: float,
    running_mean: Expr | None = None,
    running_var: Expr | None = None,
    training: bool = False,
) -> Expr:
    if running_mean is None or running_var is None:
        one_row = x.swapaxes(0, 1).reshape(1, x.shape[1], -1)
        y = layers.instance_norm(one_row, weight, bias, eps)
        return y.reshape(x.shape[1], len(x), *x.shape[2:]).swapaxes(0, 1)
    return layers.batch_norm(
        *(x, running_mean, running_var, weight, bias),
        training=training,
        momentum=1 - number(momentum) if training else 1,
        eps=eps,
        unbiased=True,
    )


@functools.wraps(_batch_norm)
def _native_batch_norm(x: Expr, **settings: Static) -> list[Expr | None]:
    """The statistics have been assigned already, so the two last results change nothing."""
    state = [settings.get(name) for name in ("running_mean", "running_var")]
    return [_batch_norm(x, **settings), None, None, *state]


def _instance_norm(
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    running_mean: Expr | None,
    running_var: Expr | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Expr:
    if not use_input_stats:
        return _batch_norm(x, weight, bias, momentum, eps, running_mean, running_var)
    lines = stop_gradient(x).reshape(*x.shape[:2], -1)
    for state, new in ((running_mean, lines.mean(2)), (running_var, special.var(lines, 2, ddof=1))):
        if state is not None:
            evaluator().assign(state, state + momentum * (new.mean(0) - state))
    return layers.instance_norm(x, weight, bias, eps)


def _scale_of(x: Expr, weight: Expr | None, normalized_shape: Static) -> Expr:
    return x.scalar(1).broadcast_to(ints(normalized_shape)) if weight is None else weight


def _layer_norm(
    x: Expr, normalized_shape: Static, weight: Expr | None, bias: Expr | None, eps: float
) -> Expr:
    return layers.layer_norm(x, _scale_of(x, weight, normalized_shape), bias, eps)


def _statistics(x: Expr, shape: Sequence[int], eps: float) -> list[Expr]:
    """The mean and the inverse deviation of as many equal pieces as `shape` has elements."""
    pieces = x.reshape(*shape, x.size // max(math.prod(shape), 1))
    return [pieces.mean(-1), 1 / sqrt(special.var(pieces, -1) + eps)]


def _native_layer_norm(
    x: Expr, normalized_shape: Static, weight: Expr | None, bias: Expr | None, eps: float
) -> list[Expr]:
    axes = len(ints(normalized_shape))
    statistics = _statistics(stop_gradient(x), (*x.shape[:-axes], *[1] * axes), eps)
    return [_layer_norm(x, normalized_shape, weight, bias, eps), *statistics]


def _rms_norm(x: Expr, normalized_shape: Static, weight: Expr | None, eps: float | None) -> Expr:
    smallest = float(np.finfo(x.dtype if x.dtype.itemsize > 2 else np.float32).eps)
    scale = _scale_of(x, weight, normalized_shape)
    return layers.rms_norm(x, scale, smallest if eps is None else eps)


def _embedding(table: Expr, indices: Expr, padding_idx: int, sparse: bool) -> Expr:
    """The padding row is read like any other, but never trained."""
    rows = layers.embedding(indices, table)
    if padding_idx < 0:
        return rows
    return where((indices == padding_idx)[..., None], stop_gradient(rows), rows)


def _embedding_bag(
    table: Expr,
    indices: Expr,
    offsets: Expr,
    mode: int,
    sparse: bool,
    per_sample_weights: Expr | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Expr]:
    """An empty bag gives zeros."""
    how, bags = ("sum", "mean", "max")[mode], offsets.size - include_last_offset
    rows = layers.embedding(indices, table)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    counted = (indices != (-1 if padding_idx is None else padding_idx))[:, None]
    rows = where(counted, rows, -math.inf if how == "max" else 0)
    width = indices.size // max(bags, 1)
    even = [width * bag for bag in range(bags + 1)]
    if is_known(offsets) and [*ints(offsets[:bags]), indices.size] == even:
        # Bags of one size are rows of the batch, which a scatter would hide.
        rows, counts = rows.reshape(bags, width, -1), counted.reshape(bags, width, 1).sum(1)
        pooled = rows.max(1) if how == "max" else rows.sum(1)
    else:
        bag = (
            searchsorted(offsets[:bags], as_expr(positions(indices.size)), right=True)[:, None] - 1
        )
        counts = put_along_axis(np.zeros((bags, 1), np.int64), bag, counted, 0, "add")
        blank = rows.scalar(-math.inf if how == "max" else 0).broadcast_to((bags, table.shape[1]))
        pooled = put_along_axis(blank, bag, rows, 0, "max" if how == "max" else "add")
    return [where(counts > 0, pooled / maximum(counts, 1) if how == "mean" else pooled, 0)]


def _dropout(x: Expr, p: Static, train: bool | None) -> Expr:
    return layers.dropout(x, number(p), train is not False)


def _feature_dropout(x: Expr, p: Static, train: bool) -> Expr:
    ones = x.scalar(1).broadcast_to((*x.shape[:2], *[1] * (x.ndim - 2)))
    return x * _dropout(ones, p, train) if train else x


def _attention(
    query: Expr,
    key: Expr,
    value: Expr,
    attn_mask: Expr | None,
    dropout_p: float,
    is_causal: bool,
    scale: Static,
    enable_gqa: bool,
) -> Expr:
    if enable_gqa:
        key, value = (shapes.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else number(scale)
    lead = broadcast_shapes(query.shape[:-2], key.shape[:-2])
    if not lead or any(
        broadcast_shapes(lead, x.shape[:-2]) != lead for x in (value, attn_mask) if x is not None
    ):
        return _attention_in_steps(query * factor, key, value, attn_mask, dropout_p, is_causal)
    q, k, v = (_with_heads(x, lead) for x in (query, key, value))
    mask = attn_mask
    if mask is not None and len(lead) != 2:
        first, *heads = (*[1] * (len(lead) + 2), *mask.shape)[-len(lead) - 2 : -2]
        mask = _with_heads(mask, (first, *(heads if math.prod(heads) == 1 else lead[1:])))
    y = layers.attention(q, k, v, mask, is_causal, scale=factor, dropout=dropout_p, training=True)
    return y if len(lead) == 2 else y.reshape(*lead, *y.shape[2:])


def _with_heads(x: Expr, lead: Sequence[int]) -> Expr:
    """The matrices of `x`, broadcast to `lead`, as `[batch, heads, rows, columns]`."""
    matrix = (1, 1, *x.shape)[-2:]
    if x.shape != (*lead, *matrix):
        x = x.broadcast_to((*lead, *matrix))
    return x if len(lead) == 2 else x.reshape(lead[0], math.prod(lead[1:]), *matrix)


def _attention_in_steps(
    q: Expr, k: Expr, v: Expr, mask: Expr | None, dropout: float, causal: bool
) -> Expr:
    """For what the fused op lacks: no batch axis, or values or masks that share their scores."""
    scores, zero = q @ k.swapaxes(-1, -2), q.scalar(0)
    if mask is not None and mask.dtype == BOOL:
        mask = where(mask, zero, -math.inf)
    if causal:
        future = shapes.triu(q.scalar(-math.inf).broadcast_to(scores.shape[-2:]), 1)
        mask = future if mask is None else mask + future
    if mask is None:
        return layers.dropout(layers.softmax(scores), dropout, True) @ v
    blind = (mask == -math.inf).all(-1, keepdims=True)  # such a query gives zeros
    weights = layers.softmax(scores + where(blind, zero, mask))
    return where(blind, zero, layers.dropout(weights, dropout, True) @ v)


def _recurrent(
    kind: Kind,
    x: Expr,
    hx: Expr | Sequence[Expr],
    params: Sequence[Expr],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Expr]:
    each = 4 if has_biases else 2
    cells = [params[first : first + each] for first in range(0, len(params), each)]
    if len(cells) != num_layers * (1 + bidirectional):
        raise UnsupportedOpError("expected an LSTM without proj_size")
    first_states = [hx] if isinstance(hx, Expr) else hx
    x = x.swapaxes(0, 1) if batch_first else x
    y, states = recurrent_layers(
        kind, x, first_states, cells, bidirectional, dropout, training=train
    )
    return [y.swapaxes(0, 1) if batch_first else y, *states]


_CELLS: Mapping[str, Kind] = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
_NATIVE_BATCH_NORMS = [
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
]

ROWS: Mapping[str, Row] = {
    "batch_norm": _batch_norm,
    **dict.fromkeys(_NATIVE_BATCH_NORMS, _native_batch_norm),
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "native_layer_norm": _native_layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": lambda x, num_groups, weight, bias, eps: layers.group_norm(
        x, num_groups, weight, bias, eps
    ),
    "native_group_norm": lambda x, weight, bias, N, C, HxW, group, eps: [
        layers.group_norm(x, group, weight, bias, eps),
        *_statistics(x, (len(x), group), eps),
    ],
    "embedding": _embedding,
    **dict.fromkeys(
        ["embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"], _embedding_bag
    ),
    "dropout": _dropout,
    "native_dropout": lambda x, p, train: [_dropout(x, p, train)],
    "feature_dropout": _feature_dropout,
    "scaled_dot_product_attention": _attention,
    **{f"{name}.input": functools.partial(_recurrent, kind) for name, kind in _CELLS.items()},
}
