"""New tensors: constants, ranges, shapes and random numbers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distrt.importers.constants import Static, integer, ints, is_known, number, positions, scalar
from distrt.importers.decompositions import noise
from distrt.importers.limits import MAX_TABLE_ELEMENTS, check_shape
from distrt.importers.paddle.schema import dtype_or, to_dtype
from distrt.importers.source import Row
from distrt.ir.types import FLOAT32, FLOAT64, INT64, Array, DType
from distrt.ops.arithmetic import floor, log
from distrt.ops.shapes import one_hot
from distrt.ops.sorting import argsort, topk
from distrt.tracing.expr import Expr
from distrt.tracing.operands import as_expr

Code = str | int  # of a dtype


def _converted(values: Any, dtype: DType) -> Array:
    """Files hold integers as doubles, in which the largest int64 is one too large."""
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [max(info.min, min(info.max, int(value))) for value in values]
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def _filled(shape: Static, value: Static, dtype: DType) -> Expr:
    check_shape(sizes := ints(shape))
    fill = scalar(value)
    one = fill if isinstance(fill, Expr) else as_expr(_converted([fill], dtype).reshape(()))
    return one.astype(dtype).broadcast_to(sizes)


def _full(shape: Static, value: Static, dtype: Code) -> Expr:
    return _filled(shape, value, to_dtype(dtype))


def _full_like(x: Expr, value: Static, dtype: Code | None = None) -> Expr:
    return _filled(x.shape, value, dtype_or(dtype, x.dtype))


def _fill_constant(
    tensor: Expr | None, dtype: Code, shape: Static = (), value: float = 0.0, str_value: str = ""
) -> Expr:
    if str_value:  # exact, where `value` is only a float32
        value = int(str_value) if str_value.lstrip("-").isdigit() else float(str_value)
    return _full(shape, value if tensor is None else tensor, dtype)


def _full_batch_size_like(
    x: Expr,
    shape: Sequence[int],
    dtype: Code,
    value: float = 0.0,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    str_value: str = "",
) -> Expr:
    sizes = list(shape)
    sizes[output_dim_idx] = x.shape[input_dim_idx]
    return _fill_constant(None, dtype, sizes, value, str_value)


def _assign_value(
    old: Expr | None = None, *, shape: Sequence[int], dtype: Code, values: Sequence[float]
) -> Expr:
    return as_expr(_converted(values, to_dtype(dtype)).reshape(shape))


def _legacy_assign_value(
    shape: Sequence[int],
    dtype: Code,
    values: Sequence[float] = (),
    bool_values: Sequence[int] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
    fp32_values: Sequence[float] = (),
    fp64_values: Sequence[float] = (),
) -> Expr:
    given = values or bool_values or int32_values or int64_values or fp32_values or fp64_values
    return _assign_value(shape=shape, dtype=dtype, values=given)


def _arange(start: Expr, end: Static, step: Static, dtype: Code | None = None) -> Expr:
    first, stride = number(start), number(step)
    count = max(math.ceil((number(end) - first) / stride), 0)
    return as_expr((first + positions(count) * stride).astype(dtype_or(dtype, start.dtype)))


def _linspace(start: Static, stop: Static, count: Static, dtype: Code) -> Expr:
    shares = as_expr(positions(integer(count)) / max(integer(count) - 1, 1))
    first, last = (as_expr(scalar(end)).astype(FLOAT64) for end in (start, stop))
    return (first + shares * (last - first)).astype(to_dtype(dtype))


def _eye(num_rows: Static, num_columns: Static = -1, dtype: Code = "float32") -> Expr:
    rows, columns = integer(num_rows), integer(num_columns)
    check_shape(shape := [rows, rows if columns == -1 else columns], MAX_TABLE_ELEMENTS)
    return as_expr(np.eye(shape[0], shape[1], dtype=to_dtype(dtype)))


def _one_hot(x: Expr, num_classes: Static, dtype: Code = "float32") -> Expr:
    return one_hot(x, positions(integer(num_classes)).size, to_dtype(dtype))


def _sequence_mask(x: Expr, max_len: Static = -1, out_dtype: Code = "int64") -> Expr:
    from_data = is_known(max_len) and integer(max_len) < 0
    size = integer(x.max() if from_data else max_len)
    return (x[..., None] > as_expr(positions(size))).astype(to_dtype(out_dtype))


def _uniform(shape: Static, min: Static = -1.0, max: Static = 1.0, dtype: Code = 5) -> Expr:
    check_shape(sizes := ints(shape))
    low, high = float(number(min)), float(number(max))
    return noise.uniform(sizes, to_dtype(dtype)) * (high - low) + low


def _gaussian(shape: Static, mean: float = 0.0, std: float = 1.0, dtype: Code = 5) -> Expr:
    check_shape(sizes := ints(shape))
    return noise.normal(sizes, to_dtype(dtype)) * std + mean


def _randint(shape: Static, low: int, high: int, dtype: Code = "int64") -> Expr:
    return floor(_uniform(shape, low, high, "float64")).astype(to_dtype(dtype))


def _multinomial(weights: Expr, num_samples: Static = 1, replacement: bool = False) -> Expr:
    """The weights that win a race of exponential clocks (Efraimidis and Spirakis 2006)."""
    count = integer(num_samples)
    if not replacement:
        return topk(weights / -log(noise.uniform(weights.shape, weights.dtype)), count)[1]
    check_shape(shape := [*weights.shape[:-1], count, weights.shape[-1]])
    return (weights[..., None, :] / -log(noise.uniform(shape, weights.dtype))).argmax(-1)


def _triangle_indices(function: Callable[[int, int, int], Any]) -> Row:
    def row(
        rows: int = 0, cols: int = 0, offset: int = 0, dtype: Code = 3, row: int = 0, col: int = 0
    ) -> Expr:
        check_shape(shape := [rows or row, cols or col], MAX_TABLE_ELEMENTS)
        return as_expr(np.array(function(shape[0], offset, shape[1]), to_dtype(dtype)))

    return row


ROWS: Mapping[str, Row] = {
    "full": _full,
    "full_with_tensor": lambda value, shape, dtype: _full(shape, value, dtype),
    "full_int_array": lambda value, dtype: as_expr(_converted(value, to_dtype(dtype))),
    "full_like": _full_like,
    "full_batch_size_like": _full_batch_size_like,
    "fill": lambda x, value: _full_like(x, value),
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "empty": lambda shape, dtype: _full(shape, 0, dtype),
    "empty_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "assign_value": _assign_value,
    "arange": _arange,
    "linspace": _linspace,
    "logspace": lambda start, stop, count, base, dtype: (
        scalar(base) ** _linspace(start, stop, count, "float64")
    ).astype(to_dtype(dtype)),
    "eye": _eye,
    "tril_indices": _triangle_indices(np.tril_indices),
    "triu_indices": _triangle_indices(np.triu_indices),
    "one_hot": _one_hot,
    "sequence_mask": _sequence_mask,
    "shape": lambda x: as_expr(np.array(x.shape, np.int32)),
    "shape64": lambda x: as_expr(np.array(x.shape, INT64)),
    "shape_broadcast": lambda a, b: as_expr(
        np.array(np.broadcast_shapes(tuple(ints(a)), tuple(ints(b))), a.dtype)
    ),
    "numel": lambda x: as_expr(np.array(x.size, INT64)),
    "is_empty": lambda x: as_expr(x.size == 0),
    "uniform": _uniform,
    "gaussian": _gaussian,
    "randint": _randint,
    "randperm": lambda n, dtype: argsort(_uniform([n])).astype(to_dtype(dtype)),
    "multinomial": _multinomial,
    "bernoulli": lambda x: (noise.uniform(x.shape, FLOAT32) < x).astype(x.dtype),
    "legacy.fill_constant": _fill_constant,
    "legacy.assign_value": _legacy_assign_value,
}
