"""NumPy's indexing, in terms of slices and takes."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from distrt.errors import DTypeError, IndexRangeError, VaryingShapeError
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import BOOL, INT64, Shape, broadcast_shapes
from distrt.opset.index import Take, TakeAlong
from distrt.opset.shape import Slice

T = TypeVar("T", bound=TensorLike)


@dataclass(frozen=True)
class Selection(Generic[T]):
    """A NumPy key, as slices and then index arrays."""

    spans: Sequence[slice]  # one for each axis of the indexed array
    shape: Shape  # after slicing, without the integers' axes and with the new ones
    arrays: Mapping[int, T]  # by axis of `shape`
    adjacent: bool  # else NumPy puts the index arrays' axes first

    @staticmethod
    def parse(x: T, key: Any) -> Selection[T]:
        items = _expanded(key, x)
        # An ellipsis parts the indices on its two sides even where it stands for no axis.
        picks = [
            place for place, item in enumerate(items) if _is_tensor(item) or isinstance(item, int)
        ]
        spans: list[slice] = []
        shape: list[int] = []
        arrays: dict[int, T] = {}
        for item in (item for item in items if item is not Ellipsis):
            if item is None:
                shape.append(1)
                continue
            size = x.shape[len(spans)]
            if isinstance(item, int):
                if not -size <= item < size:
                    raise IndexRangeError(
                        f"expected an index from {-size} to {size - 1}, got {item}"
                    )
                spans.append(slice(item % size, item % size + 1))
                continue
            if _is_tensor(item):
                arrays[len(shape)] = item
            spans.append(item if isinstance(item, slice) else slice(None))
            shape.append(len(range(size)[spans[-1]]))
        adjacent = not picks or picks[-1] - picks[0] == len(picks) - 1
        return Selection(spans, tuple(shape), arrays, adjacent)

    def sliced(self, x: T) -> T:
        kept = [range(size)[span] for size, span in zip(x.shape, self.spans, strict=True)]
        # The narrowest slice comes first, so that only its gradient is large.
        for axis in sorted(range(x.ndim), key=lambda a: len(kept[a]) / max(1, x.shape[a])):
            if kept[axis] != range(x.shape[axis]):
                (x,) = x.apply(Slice(axis, kept[axis]), x)
        return x.reshape(self.shape)

    @property
    def index_shape(self) -> Shape:
        return broadcast_shapes(*(index.shape for index in self.arrays.values()))

    @property
    def gathered(self) -> list[int]:
        """The axes of `shape`, with all that have index arrays moved up behind the first."""
        first = min(self.arrays)
        later = [axis for axis in range(first, len(self.shape)) if axis not in self.arrays]
        return [*range(first), *self.arrays, *later]

    @property
    def picked_shape(self) -> Shape:
        """`shape` with the index arrays' own axes in the place of the first that they index."""
        first, sizes = min(self.arrays), [self.shape[axis] for axis in self.gathered]
        return (*sizes[:first], *self.index_shape, *sizes[first + len(self.arrays) :])

    @property
    def result_order(self) -> list[int]:
        """The axes of `picked_shape` in NumPy's order."""
        axes, first = list(range(len(self.picked_shape))), min(self.arrays)
        end = first + len(self.index_shape)
        return axes if self.adjacent else [*axes[first:end], *axes[:first], *axes[end:]]

    def merged(self, sliced: T) -> tuple[T, T, int]:
        """`sliced` with the indexed axes merged, the positions along that axis, and the axis."""
        x, first, shape = sliced.transpose(self.gathered), min(self.arrays), self.index_shape
        indices = list(self.arrays.values())
        # `x[arange(rows), columns]` leaves rows independent, which a flat index would hide.
        by_row = first == 0 and len(indices) > 1 and _counts_rows(indices[0], shape, x.shape[0])
        start, end = first + by_row, first + len(indices)
        flat = x.constant(0)
        for size, index in zip(x.shape[start:end], indices[by_row:], strict=True):
            # Taking wraps a negative index, and checks the range.
            flat = flat * size + Take(0)(x.constant(np.arange(size)), index)
        rest = x.shape[end:]
        lines = (x.shape[0],) if by_row else (1,) * first
        flat = flat.broadcast_to(shape).reshape(*lines, math.prod(shape[by_row:]), *[1] * len(rest))
        return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *rest), flat, start


def get_item(x: T, key: Any) -> T:
    selection = Selection.parse(x, key)
    x = selection.sliced(x)
    if not selection.arrays:
        return x
    if len(selection.arrays) == 1:
        ((axis, indices),) = selection.arrays.items()
        (picked,) = x.apply(Take(axis), x, indices)
    else:
        x, flat, axis = selection.merged(x)
        if axis == min(selection.arrays):
            (picked,) = x.apply(Take(axis), x, flat.reshape(flat.size))
        else:  # row by row
            lines = x.type.with_axis(axis, flat.shape[axis]).shape
            (picked,) = x.apply(TakeAlong(axis), x, flat.broadcast_to(lines))
    return picked.reshape(selection.picked_shape).transpose(selection.result_order)


def key_items(x: TensorLike, key: Any) -> list[Any]:
    """Each item of a key as None, an ellipsis, a slice, an integer, an index array or a mask."""
    return [_item(x, item) for item in (key if isinstance(key, tuple) else (key,))]


def is_mask(item: Any) -> bool:
    return _is_tensor(item) and item.dtype == BOOL


def _is_tensor(item: Any) -> bool:
    return hasattr(type(item), "known")


def _item(x: TensorLike, item: Any) -> Any:
    if item is None or item is Ellipsis:
        return item
    if isinstance(item, slice):
        start, stop, step = (_bound(bound) for bound in (item.start, item.stop, item.step))
        if step == 0:
            raise IndexRangeError("expected a slice whose step is not zero")
        return slice(start, stop, step)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    index = x.constant(np.zeros(0, INT64) if isinstance(item, list) and not item else item)
    if index.dtype.kind not in "iu" and not (index.dtype == BOOL and index.ndim):
        raise DTypeError(f"expected integers, slices or a mask as an index, got {index.type}")
    return index


def _bound(bound: Any) -> int | None:
    if _is_tensor(bound):
        if bound.known is None:
            raise VaryingShapeError("a traced slice bound would give a shape that depends on data")
        bound = bound.known
    try:
        return None if bound is None else operator.index(bound)
    except TypeError:
        raise DTypeError(f"expected integers or None in a slice, got {bound!r}") from None


def _expanded(key: Any, x: TensorLike) -> list[Any]:
    """The items of a key, with one for each axis of `x`: masks become index arrays."""
    items = key_items(x, key)
    widths = [i.ndim if is_mask(i) else int(i is not None and i is not Ellipsis) for i in items]
    dots = sum(item is Ellipsis for item in items)
    spare = [slice(None)] * (x.ndim - sum(widths))
    if sum(widths) > x.ndim or dots > 1:
        raise IndexRangeError(f"expected at most {x.ndim} indices and one ellipsis for {x.type}")
    expanded: list[Any] = []
    axis = 0
    for item, width in zip(items, widths, strict=True):
        if is_mask(item):
            expanded += _positions(item, x.shape[axis : axis + width])
        else:
            expanded += [item, *spare] if item is Ellipsis else [item]
        axis += len(spare) if item is Ellipsis else width
    return expanded if dots else expanded + spare


def _positions(mask: T, shape: Shape) -> list[T]:
    if mask.shape != shape:
        raise IndexRangeError(f"expected a mask of shape {list(shape)}, got {mask.type}")
    if mask.known is None:
        raise VaryingShapeError(
            "indexing by a traced mask would give a shape that depends on data. "
            "Use ops.where, or multiply by the mask."
        )
    return [mask.constant(positions) for positions in np.nonzero(mask.known)]


def _counts_rows(index: TensorLike, shape: tuple[int, ...], rows: int) -> bool:
    if index.known is None or not shape or shape[0] != rows:
        return False
    return index.shape == (rows, *[1] * (len(shape) - 1)) and np.array_equal(
        index.known.ravel(), np.arange(rows)
    )
