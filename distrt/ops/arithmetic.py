"""Elementwise functions and reductions, under NumPy's names."""

from __future__ import annotations

from distrt.ir.types import BOOL, INT64, normalize_axis
from distrt.opset import elementwise as ew
from distrt.opset.reduce import Cumsum
from distrt.tracing.expr import AxisLike, Expr, Operand
from distrt.tracing.operands import as_expr, elementwise, promote


def exp(x: Operand) -> Expr:
    return elementwise(ew.Exp(), x)


def log(x: Operand) -> Expr:
    return elementwise(ew.Log(), x)


def sqrt(x: Operand) -> Expr:
    return elementwise(ew.Sqrt(), x)


def sin(x: Operand) -> Expr:
    return elementwise(ew.Sin(), x)


def cos(x: Operand) -> Expr:
    return elementwise(ew.Cos(), x)


def erf(x: Operand) -> Expr:
    return elementwise(ew.Erf(), x)


def floor(x: Operand) -> Expr:
    x = as_expr(x)
    return ew.Floor()(x) if x.type.is_float else x


def sign(x: Operand) -> Expr:
    return elementwise(ew.Sign(), x)


def abs(x: Operand) -> Expr:
    return elementwise(ew.Abs(), x)


def maximum(a: Operand, b: Operand) -> Expr:
    return elementwise(ew.Maximum(), a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return elementwise(ew.Minimum(), a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    return ew.Where()(as_expr(condition).astype(BOOL), *promote(a, b))


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Expr:
    """Limit `x` to a range. An element that lies on a bound keeps its gradient."""
    x = as_expr(x)
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def stop_gradient(x: Operand) -> Expr:
    return ew.StopGradient()(as_expr(x))


def matmul(a: Operand, b: Operand) -> Expr:
    return as_expr(a) @ b


def sum(x: Operand, axis: AxisLike = None, keepdims: bool = False) -> Expr:
    return as_expr(x).sum(axis, keepdims)


def mean(x: Operand, axis: AxisLike = None, keepdims: bool = False) -> Expr:
    return as_expr(x).mean(axis, keepdims)


def max(x: Operand, axis: AxisLike = None, keepdims: bool = False) -> Expr:
    return as_expr(x).max(axis, keepdims)


def min(x: Operand, axis: AxisLike = None, keepdims: bool = False) -> Expr:
    return as_expr(x).min(axis, keepdims)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Expr:
    return as_expr(x).argmax(axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Expr:
    return as_expr(x).argmin(axis, keepdims)


def cumsum(x: Operand, axis: int) -> Expr:
    x = as_expr(x)
    return Cumsum(normalize_axis(axis, x.ndim))(x if x.type.is_float else x.astype(INT64))
