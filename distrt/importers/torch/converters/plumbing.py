"""Sizes, Python numbers, assertions, and the steps that the reader adds of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrt.errors import ShapeError, UnsupportedOpError
from distrt.importers.constants import is_known, number, positions
from distrt.importers.source import Row
from distrt.ir.types import BOOL, DType
from distrt.ops.arithmetic import stop_gradient, where
from distrt.ops.scatter import set_item
from distrt.ops.special import isfinite
from distrt.tracing.custom_gradient import without_gradients
from distrt.tracing.expr import Expr
from distrt.tracing.operands import as_expr
from distrt.tracing.tensor import evaluator
from distrt.tracing.trace import Trace


def _item(x: Expr) -> Any:
    """A number that depends on data stays a tensor."""
    return number(x) if is_known(x) else stop_gradient(x.reshape(()))


def require(condition: Any, assert_msg: str = "an assertion failed") -> None:
    if isinstance(condition, Expr):
        trace = evaluator()
        assert isinstance(trace, Trace)
        trace.check(condition.astype(BOOL), assert_msg)
    elif not condition:
        raise ShapeError(assert_msg)


def _result(results: Sequence[Expr | None], index: int) -> Expr:
    result = results[index] if index < len(results) else None
    if result is None:
        raise UnsupportedOpError(f"the model reads result {index}, which distrt does not compute")
    return result


def _settle(value: Any, dtype: DType, detached: bool = False) -> Expr:
    tensor = as_expr(value).astype(dtype)
    return stop_gradient(tensor) if detached and tensor.type.is_float else tensor


def _no_gradient(y: Expr, sources: Sequence[Expr], why: str) -> Expr:
    return without_gradients([y], sources, why)[0] if y.type.is_float and sources else y


def _overwrite(old: Expr, new: Expr) -> Expr:
    """A write that autograd does not see leaves the gradient's path as it was."""
    if not old.type.is_float:
        return new
    return stop_gradient(new) + where(isfinite(old), old - stop_gradient(old), 0)


def _put(x: Expr, places: Expr, values: Expr) -> Expr:
    return set_item(x.reshape(x.size), places, values).reshape(x.shape)


ROWS: Mapping[str, Row] = {
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.size,
    **dict.fromkeys(["item", "_local_scalar_dense"], _item),
    **dict.fromkeys(["_assert_scalar", "_assert_async"], require),
    "_is_all_true": lambda x: x.all(),
    "_is_any_true": lambda x: x.any(),
    # These check what tracing has settled already, or what an assertion beside them checks.
    **dict.fromkeys(
        [
            "_assert_tensor_metadata",
            "sym_constrain_range",
            "sym_constrain_range_for_size",
        ],
        lambda x, **conditions: None,
    ),
}

INTERNAL: Mapping[str, Row] = {
    "@literal": lambda value: value,
    "@constant": lambda array: evaluator().constant(array),
    "@call": lambda *values, function: function(*values),
    "@result": _result,
    "@settle": _settle,
    "@no_gradient": _no_gradient,
    "@tensor": as_expr,
    "@places": lambda x: as_expr(positions(x.size).reshape(x.shape)),
    "@put": _put,
    "@overwrite": _overwrite,
    "@unpermute": lambda x, dims: x.transpose(np.argsort(np.mod(dims, x.ndim)).tolist()),
}
