"""NumPy's indexing, in terms of slices and takes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from distrt.errors import DTypeError, IndexRangeError, ShapeError
from distrt.ir.types import BOOL, INT64, broadcast_shapes, normalize_axis
from distrt.ops.expr import Expr, Operand, as_expr
from distrt.opset.index import Take, TakeAlong
from distrt.opset.shape import Slice


def take(x: Operand, indices: Operand, axis: int = 0) -> Expr:
    """The entries at `indices` of one axis. Negative indices count from the end."""
    x = as_expr(x)
    return Take(normalize_axis(axis, x.ndim))(x, as_expr(indices))


def take_along_axis(x: Operand, indices: Operand, axis: int) -> Expr:
    """As in NumPy: each line along `axis` has its own indices, and the other axes broadcast."""
    x, indices = as_expr(x), as_expr(indices)
    axis = normalize_axis(axis, x.ndim)
    indices.type.require_rank(x.ndim)
    rest = broadcast_shapes(x.type.with_axis(axis).shape, indices.type.with_axis(axis).shape)
    x, indices = (v.broadcast_to((*rest[:axis], v.shape[axis], *rest[axis:])) for v in (x, indices))
    return TakeAlong(axis)(x, indices)


def slice_axis(x: Expr, axis: int, span: slice) -> Expr:
    positions = range(x.shape[axis])[span]
    return x if positions == range(x.shape[axis]) else Slice(axis, positions)(x)


def get_item(x: Expr, key: Any) -> Expr:
    given = [part for item in (key if isinstance(key, tuple) else (key,)) for part in _parts(item)]
    # NumPy puts the index arrays' axes first unless they, and any integers, stand side by side.
    picks = [place for place, item in enumerate(given) if isinstance(item, Expr | int)]
    adjacent = not picks or picks[-1] - picks[0] == len(picks) - 1
    shape: list[int] = []
    arrays: dict[int, Expr] = {}
    axis = 0
    for item in _without_ellipsis(given, x):
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, int):
            size = x.shape[axis]
            if not -size <= item < size:
                raise IndexRangeError(f"expected an index from {-size} to {size - 1}, got {item}")
            x = slice_axis(x, axis, slice(item % size, item % size + 1))
        else:
            if isinstance(item, slice):
                x = slice_axis(x, axis, item)
            else:
                arrays[len(shape)] = item
            shape.append(x.shape[axis])
        axis += 1
    x = x.reshape(shape)
    if not arrays:
        return x
    picked, rank = _pick(x, arrays), max(index.ndim for index in arrays.values())
    before = min(arrays)
    if adjacent:
        return picked
    moved = [*range(before, before + rank), *range(before), *range(before + rank, picked.ndim)]
    return picked.transpose(moved)


def _parts(item: Any) -> list[Any]:
    """One item of an index as None, an ellipsis, a slice, an integer or index arrays."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return [item]
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return [int(item)]
    index = as_expr(np.zeros(0, INT64) if isinstance(item, list) and not item else item)
    if index.dtype == BOOL and index.ndim:
        if index.known is None:
            raise ShapeError(
                "indexing by a traced mask would give a shape that depends on data. "
                "Use ops.where, or multiply by the mask."
            )
        return [as_expr(positions) for positions in np.nonzero(index.known)]
    if index.dtype.kind not in "iu":
        raise DTypeError(f"expected integers, slices or a mask as an index, got {index.type}")
    return [index]


def _without_ellipsis(items: list[Any], x: Expr) -> list[Any]:
    dots = [place for place, item in enumerate(items) if item is Ellipsis] or [len(items)]
    spare = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0 or len(dots) > 1:
        raise IndexRangeError(f"expected at most {x.ndim} indices and one ellipsis for {x.type}")
    return [*items[: dots[0]], *[slice(None)] * spare, *items[dots[0] + 1 :]]


def _pick(x: Expr, arrays: dict[int, Expr]) -> Expr:
    """Index several axes at once. The indices' own axes take the place of the first."""
    first = min(arrays)
    if len(arrays) == 1:
        return Take(first)(x, arrays[first])
    later = [axis for axis in range(first, x.ndim) if axis not in arrays]
    x = x.transpose([*range(first), *arrays, *later])
    indices = list(arrays.values())
    shape = broadcast_shapes(*(index.shape for index in indices))
    # `x[arange(rows), columns]` leaves rows independent, which a flat index would hide.
    by_row = first == 0 and _counts_rows(indices[0], shape, len(x))
    start, end = first + by_row, first + len(indices)
    flat = as_expr(0)
    for size, index in zip(x.shape[start:end], indices[by_row:], strict=True):
        flat = flat * size + take(np.arange(size), index)  # wraps, and checks the range
    rest = x.shape[end:]
    x = x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *rest)
    flat = flat.broadcast_to(shape)
    if not by_row:
        return Take(first)(x, flat)
    columns = flat.reshape(len(x), math.prod(shape[1:]), *[1] * len(rest))
    return take_along_axis(x, columns, 1).reshape(*shape, *rest)


def _counts_rows(index: Expr, shape: tuple[int, ...], rows: int) -> bool:
    if index.known is None or not shape or shape[0] != rows:
        return False
    return index.shape == (rows, *[1] * (len(shape) - 1)) and np.array_equal(
        index.known.ravel(), np.arange(rows)
    )
