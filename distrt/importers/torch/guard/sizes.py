"""Smaller inputs than the user's, for a probe."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from distrt.ir.types import Shape, TensorType

Types: TypeAlias = Mapping[str, TensorType]

_CROP = 64


def smaller_sizes(
    types: Types,
    accepts: Callable[[Mapping[str, Shape]], bool],
    rows: int,
    length: int,
) -> list[Types]:
    """Types that one export holds for, from the smallest to `types`. Equal sizes stay equal."""
    shapes = {name: kind.shape for name, kind in types.items()}
    found = [shapes]
    for least, axes in ((rows, slice(1)), (length, slice(1, None))):
        for size in sorted({size for shape in shapes.values() for size in shape[axes]}):
            attempts = (
                _resized(shapes, size, new, where)
                for new in (least, 16, 64, 256)
                if new < size
                for where in (slice(None), axes)
            )
            shapes = next(filter(accepts, attempts), shapes)
        if shapes not in found:
            found.insert(0, shapes)
    return [{name: types[name].with_shape(one[name]) for name in types} for one in found]


def _resized(shapes: Mapping[str, Shape], old: int, new: int, axes: slice) -> dict[str, Shape]:
    return {
        name: tuple(
            new if size == old and axis in range(len(shape))[axes] else size
            for axis, size in enumerate(shape)
        )
        for name, shape in shapes.items()
    }


def cropped_sizes(types: Types) -> list[Types]:
    """Types that the module may take though its export does not, such as smaller images."""

    def cropped(kind: TensorType, rows: int, axes: slice) -> TensorType:
        limits = dict.fromkeys(range(kind.ndim)[axes], _CROP) | {0: rows}
        return kind.with_shape(tuple(min(n, limits.get(a, n)) for a, n in enumerate(kind.shape)))

    found: list[Types] = [types]
    for rows, axes in ((2, slice(2, None)), (2, slice(1, 2)), (2, slice(0))):
        smaller = {name: cropped(kind, rows, axes) for name, kind in types.items()}
        if smaller not in found:
            found.append(smaller)
    return found[1:]
