"""Products, reductions and running totals."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from distrt.importers.constants import Static, integer, ints
from distrt.importers.decompositions.ranks import vector_norm
from distrt.importers.onnx.dtypes import widened
from distrt.importers.source import Row
from distrt.ir.types import BOOL, Shape, normalize_axis
from distrt.ops import special
from distrt.ops.arithmetic import cumsum, log
from distrt.ops.einsum import einsum
from distrt.ops.padding import pad
from distrt.ops.shapes import flip
from distrt.tracing.expr import Expr, normalize_axes
from distrt.tracing.indexing import slice_axis

Reducer = Callable[[Expr, Shape, bool], Expr]


def _gemm(
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Expr:
    y = (a.swapaxes(-1, -2) if transA else a) @ (b.swapaxes(-1, -2) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype)


def _reduction(reducer: Reducer) -> Row:
    def row(
        x: Expr, axes: Static = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Expr:
        chosen = ints(axes) or (() if noop_with_empty_axes else None)
        return reducer(x, normalize_axes(chosen, x.ndim), bool(keepdims)).astype(x.dtype)

    return row


def _composite(reducer: Reducer) -> Row:
    return _reduction(lambda x, axes, keepdims: reducer(widened(x), axes, keepdims))


def _extreme(largest: bool) -> Reducer:
    def reducer(x: Expr, axes: Shape, keepdims: bool) -> Expr:
        if x.dtype == BOOL:
            return x.any(axes, keepdims) if largest else x.all(axes, keepdims)
        if x.size:
            return x.max(axes, keepdims) if largest else x.min(axes, keepdims)
        if x.type.is_float:
            bound = -math.inf if largest else math.inf
        else:
            bound = np.iinfo(x.dtype).min if largest else np.iinfo(x.dtype).max
        return x.scalar(bound).broadcast_to(x.sum(axes, keepdims).shape)

    return reducer


def _position(find: Callable[[Expr, int, bool], Expr]) -> Row:
    def row(x: Expr, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Expr:
        if select_last_index:
            return x.shape[axis] - 1 - find(flip(x, axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return row


def _running(total: Callable[[Expr, int], Expr], neutral: int) -> Row:
    def row(x: Expr, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Expr:
        along = normalize_axis(integer(axis), x.ndim)
        y = flip(x, along) if reverse else x
        if exclusive:
            widths = [(int(one == along), 0) for one in range(x.ndim)]
            y = slice_axis(pad(y, widths, value=neutral), along, slice(-1))
        y = total(y, along).astype(x.dtype)
        return flip(y, along) if reverse else y

    return row


ROWS: Mapping[str, Row] = {
    "MatMul": lambda a, b: a @ b,
    "Gemm": _gemm,
    "Einsum": lambda *xs, equation: einsum(equation, *xs).astype(xs[0].dtype),
    "ReduceSum": _reduction(Expr.sum),
    "ReduceMean": _reduction(Expr.mean),
    "ReduceProd": _composite(special.prod),
    "ReduceMax": _reduction(_extreme(largest=True)),
    "ReduceMin": _reduction(_extreme(largest=False)),
    "ReduceL1": _composite(lambda x, *how: vector_norm(x, 1, *how)),
    "ReduceL2": _composite(lambda x, *how: vector_norm(x, 2, *how)),
    "ReduceSumSquare": _composite(lambda x, *how: (x * x).sum(*how)),
    "ReduceLogSum": _composite(lambda x, *how: log(x.sum(*how))),
    "ReduceLogSumExp": _composite(special.logsumexp),
    "ArgMax": _position(Expr.argmax),
    "ArgMin": _position(Expr.argmin),
    "CumSum": _running(cumsum, 0),
    "CumProd": _running(special.cumprod, 1),
}
