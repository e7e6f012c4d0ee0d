"""Functions that join, part and rearrange arrays, under NumPy's names."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from distrt.errors import ShapeError
from distrt.ir.types import normalize_axis
from distrt.ops.expr import AxisLike, Expr, Operand, as_expr, integers, normalize_axes, promote
from distrt.ops.indexing import slice_axis
from distrt.opset.shape import Concat


def reshape(x: Operand, shape: int | Sequence[int]) -> Expr:
    return as_expr(x).reshape(shape)


def transpose(x: Operand, axes: Sequence[int] = ()) -> Expr:
    return as_expr(x).transpose(axes)


def broadcast_to(x: Operand, shape: Sequence[int]) -> Expr:
    return as_expr(x).broadcast_to(shape)


def expand_dims(x: Operand, axis: int | Sequence[int]) -> Expr:
    x = as_expr(x)
    ndim = x.ndim + len(integers([axis]))
    added, sizes = normalize_axes(axis, ndim), iter(x.shape)
    if len(added) != ndim - x.ndim:
        raise ShapeError(f"expected distinct axes, got {axis}")
    return x.reshape([1 if one in added else next(sizes) for one in range(ndim)])


def squeeze(x: Operand, axis: AxisLike = None) -> Expr:
    x = as_expr(x)
    axes = normalize_axes(axis, x.ndim)
    if axis is not None and any(x.shape[one] != 1 for one in axes):
        raise ShapeError(f"expected size 1 on axes {list(axes)}, got {x.type}")
    return x.reshape([size for one, size in enumerate(x.shape) if size != 1 or one not in axes])


def concat(values: Iterable[Operand], axis: int = 0) -> Expr:
    given = list(values)
    if not given:
        raise ShapeError("concat: expected at least one array")
    parts = promote(*given)
    axis = normalize_axis(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else Concat(axis, len(parts))(*parts)


def stack(values: Iterable[Operand], axis: int = 0) -> Expr:
    return concat([expand_dims(value, axis) for value in values], axis)


def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> list[Expr]:
    """As in NumPy: a number of equal parts, or the positions at which to cut."""
    x = as_expr(x)
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(sections, int):
        if sections < 1 or size % sections:
            raise ShapeError(
                f"split: expected a number of parts that divides {size}, got {sections}"
            )
        sections = [size // sections * part for part in range(1, sections)]
    return [slice_axis(x, axis, slice(*span)) for span in itertools.pairwise([0, *sections, size])]
