"""The static type of an array."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from distrt.errors import DTypeError, ShapeError

Array: TypeAlias = Any  # a NumPy or a CuPy array
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
HALVES = frozenset({FLOAT16, BFLOAT16})


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


@dataclass(frozen=True, slots=True)
class TensorType:
    """A shape and an element type."""

    shape: Shape
    dtype: DType

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(tuple(array.shape), array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(tuple(shape), self.dtype)

    def with_dtype(self, dtype: DType) -> TensorType:
        return TensorType(self.shape, dtype)

    def with_axis(self, axis: int, *sizes: int) -> TensorType:
        """Put `sizes`, which may be none or several, in the place of `axis`."""
        return self.with_shape((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def require_float(self) -> TensorType:
        if not self.is_float:
            raise DTypeError(f"expected floating-point values, got {self}")
        return self

    def require_integer(self) -> TensorType:
        if self.dtype.kind not in "iu":
            raise DTypeError(f"expected integers, got {self}")
        return self

    def require_rank(self, rank: int) -> TensorType:
        if self.ndim != rank:
            raise ShapeError(f"expected {rank} axes, got {self}")
        return self

    def require_shape(self, shape: Shape) -> TensorType:
        if self.shape != shape:
            raise ShapeError(f"expected shape {list(shape)}, got {self}")
        return self

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


def common_dtype(*types: TensorType) -> DType:
    """The one element type of `types`. Ops never promote; the functions that call them do."""
    if any(other.dtype != types[0].dtype for other in types):
        raise DTypeError(f"expected one element type, got {', '.join(map(str, types))}")
    return types[0].dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len)
    if all(shape == longest[len(longest) - len(shape) :] for shape in shapes):
        return longest
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"expected shapes that broadcast together, got {listed}") from None


def normalize_axis(axis: int, ndim: int) -> int:
    if not hasattr(axis, "__index__"):
        raise ShapeError(f"expected one integer as the axis, got {axis!r}")
    if ndim == 0:
        raise ShapeError(f"expected an array that has an axis {axis}, got a scalar")
    if not -ndim <= axis < ndim:
        raise ShapeError(f"expected an axis from {-ndim} to {ndim - 1}, got {axis}")
    return int(axis) % ndim
