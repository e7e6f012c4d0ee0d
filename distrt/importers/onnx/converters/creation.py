"""Tensors that are made from sizes and settings."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from distrt.errors import UnsupportedOpError
from distrt.importers.constants import Static, elements, integer, ints, number, positions
from distrt.importers.decompositions import noise
from distrt.importers.limits import MAX_TABLE_ELEMENTS, check_shape
from distrt.importers.onnx.dtypes import to_code, to_dtype
from distrt.importers.source import Row
from distrt.ir.types import FLOAT32, HALVES, INT64, Array
from distrt.ops.arithmetic import where
from distrt.ops.shapes import expand_dims
from distrt.tracing.expr import Expr
from distrt.tracing.operands import as_expr
from distrt.tracing.tensor import evaluator


def _constant_of_shape(shape: Static, *, value: Array = None) -> Expr:
    if not isinstance(value, np.ndarray | None):
        raise UnsupportedOpError("the element type of its value is not supported")
    check_shape(ints(shape))
    fill = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return as_expr(fill).broadcast_to(ints(shape))


def _range(start: Expr, limit: Expr, delta: Expr, *, stash_type: int = 1) -> Expr:
    first, last, step = map(number, (start, limit, delta))
    count = math.ceil((last - first) / step) if start.type.is_float else -((first - last) // step)
    working = to_dtype(stash_type) if start.dtype in HALVES else start.dtype
    return as_expr((first + positions(max(count, 0)).astype(working) * step).astype(start.dtype))


def _eye_like(x: Expr, *, dtype: int | None = None, k: int = 0) -> Expr:
    check_shape(x.shape, MAX_TABLE_ELEMENTS)
    rows, columns = x.shape
    return as_expr(np.eye(rows, columns, k, x.dtype if dtype is None else to_dtype(dtype)))


def _one_hot(indices: Expr, depth: Static, values: Expr, *, axis: int = -1) -> Expr:
    indices = expand_dims(indices.astype(INT64), axis)
    classes = positions(integer(depth)).reshape(-1, *[1] * (~axis % indices.ndim))
    return where((indices == classes) | (indices == classes - len(classes)), values[1], values[0])


def _normal(*, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0) -> Expr:
    check_shape(shape)
    return (noise.normal(shape, FLOAT32) * scale + mean).astype(to_dtype(dtype))


def _normal_like(x: Expr, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0) -> Expr:
    return _normal(shape=x.shape, dtype=dtype or to_code(x.dtype), mean=mean, scale=scale)


def _nonzero(x: Expr) -> Expr:
    return as_expr(np.argwhere(elements(x)).T.astype(INT64))


ROWS: Mapping[str, Row] = {
    "Constant": lambda value: evaluator().constant(value),
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
    "NonZero": _nonzero,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal_like,
}
