"""The rarer elementwise functions and reductions, under NumPy's names."""

from __future__ import annotations

import math

from distrt.ir.types import INT64, normalize_axis
from distrt.ops.arithmetic import exp, log, sqrt, stop_gradient, where
from distrt.opset import special
from distrt.opset.elementwise import Stepwise
from distrt.opset.reduce import kept_as_ones, reduced
from distrt.tracing.expr import AxisLike, Expr, Operand, normalize_axes
from distrt.tracing.indexing import slice_axis
from distrt.tracing.operands import as_expr, elementwise, promote


def tan(x: Operand) -> Expr:
    return elementwise(special.Tan(), x)


def arcsin(x: Operand) -> Expr:
    return elementwise(special.Arcsin(), x)


def arccos(x: Operand) -> Expr:
    return elementwise(special.Arccos(), x)


def sinh(x: Operand) -> Expr:
    return elementwise(special.Sinh(), x)


def cosh(x: Operand) -> Expr:
    return elementwise(special.Cosh(), x)


def arcsinh(x: Operand) -> Expr:
    return elementwise(special.Arcsinh(), x)


def arccosh(x: Operand) -> Expr:
    return elementwise(special.Arccosh(), x)


def arctanh(x: Operand) -> Expr:
    return elementwise(special.Arctanh(), x)


def expm1(x: Operand) -> Expr:
    return elementwise(special.Expm1(), x)


def log1p(x: Operand) -> Expr:
    return elementwise(special.Log1p(), x)


def arctan(x: Operand) -> Expr:
    return arctan2(x, 1)


def arctan2(y: Operand, x: Operand) -> Expr:
    return elementwise(special.Arctan2(), y, x)


def logaddexp(a: Operand, b: Operand) -> Expr:
    return elementwise(special.Logaddexp(), a, b)


def softplus(x: Operand) -> Expr:
    """`log(1 + exp(x))`, which neither overflows nor loses small values."""
    return logaddexp(x, 0)


def ceil(x: Operand) -> Expr:
    return _to_whole(special.Ceil(), as_expr(x))


def round(x: Operand) -> Expr:
    """The nearest whole number. Halves go to the even one."""
    return _to_whole(special.Round(), as_expr(x))


def trunc(x: Operand) -> Expr:
    return _to_whole(special.Trunc(), as_expr(x))


def _to_whole(op: Stepwise, x: Expr) -> Expr:
    return op(x) if x.type.is_float else x


def isnan(x: Operand) -> Expr:
    x = as_expr(x)
    return x != x


def isinf(x: Operand) -> Expr:
    return abs(as_expr(x)) == math.inf


def isfinite(x: Operand) -> Expr:
    return abs(as_expr(x)) < math.inf


def logsumexp(x: Operand, axis: AxisLike = None, keepdims: bool = False) -> Expr:
    (x,) = promote(x, floats=True)
    if x.size == 0:
        return log(x.sum(axis, keepdims))
    peak = stop_gradient(x).max(axis, keepdims=True)
    peak = where(isfinite(peak), peak, 0)
    total = exp(x - peak).sum(axis, keepdims)
    return log(total) + peak.reshape(total.shape)


def cumprod(x: Operand, axis: int) -> Expr:
    x = as_expr(x)
    return special.Cumprod(normalize_axis(axis, x.ndim))(x if x.type.is_float else x.astype(INT64))


def prod(x: Operand, axis: AxisLike = None, keepdims: bool = False) -> Expr:
    x = as_expr(x)
    x, axes = x if x.type.is_float else x.astype(INT64), normalize_axes(axis, x.ndim)
    shape = kept_as_ones(x.shape, axes) if keepdims else reduced(x.type, axes).shape
    if x.size == 0:
        return x.scalar(1).broadcast_to(shape)
    for one in axes:
        x = slice_axis(cumprod(x, one), one, slice(-1, None))
    return x.reshape(shape)


def var(x: Operand, axis: AxisLike = None, keepdims: bool = False, *, ddof: float = 0) -> Expr:
    """The sum of squared deviations, over the count less `ddof`."""
    (x,) = promote(x, floats=True)
    count = math.prod(x.shape[one] for one in normalize_axes(axis, x.ndim))
    return ((x - x.mean(axis, keepdims=True)) ** 2).sum(axis, keepdims) / max(count - ddof, 0)


def std(x: Operand, axis: AxisLike = None, keepdims: bool = False, *, ddof: float = 0) -> Expr:
    """The root of `var`. Where all elements are equal its gradient is zero."""
    variance = var(x, axis, keepdims, ddof=ddof)
    return sqrt(where(variance == 0, 0, variance))  # which stops the root's infinite slope
