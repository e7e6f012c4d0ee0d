"""Products of few rows, read straight from the weight.

BLAS first copies its operands into a packed form. With few rows to share that copy, as in a
thin micro-batch, it costs about as much as the arithmetic.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeAlias

from numba import types

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.cpu.jit.blas import is_single_threaded
from distrt.kernels.cpu.jit.compiler import loop
from distrt.kernels.cpu.jit.tiles import INNER_WIDTH, LANES, OUTER_WIDTH, inner_tile, outer_tile

_FEW_ROWS, _MOST_ROWS = 8, 64
_CACHED = 2**16  # elements that stay in a core's own cache
_TOO_SMALL_FOR_THREADS = 2**18  # multiplications
_BAND = 128  # rows of the weight in one sweep

_Matrix: TypeAlias = Annotated[Array, types.float32[:, :]]
_tiled_loop = partial(loop, variant=str(LANES))  # machines of both widths may share a cache
_outer_6, _outer_4, _outer_1 = map(outer_tile, (6, 4, 1))
_inner_3, _inner_2, _inner_1 = map(inner_tile, (3, 2, 1))


@_tiled_loop
def _outer_product(a: _Matrix, b: _Matrix, accumulate: bool, c: _Matrix) -> None:
    height, depth = a.shape
    for first in range(0, depth, _BAND):
        last, add = min(first + _BAND, depth), accumulate or first > 0
        for j in range(0, c.shape[1], OUTER_WIDTH):
            i = 0
            while height - i >= 6 and height - i != 8:  # two fours beat a six and two ones
                _outer_6(a, b, c, i, j, first, last, add)
                i += 6
            while height - i >= 4:
                _outer_4(a, b, c, i, j, first, last, add)
                i += 4
            while i < height:
                _outer_1(a, b, c, i, j, first, last, add)
                i += 1


@_tiled_loop
def _inner_product(a: _Matrix, b: _Matrix, accumulate: bool, c: _Matrix) -> None:
    height, depth = a.shape
    for j in range(0, c.shape[1], INNER_WIDTH):
        for i in range(0, height - 2, 3):
            _inner_3(a, b, c, i, j, 0, depth, accumulate)
        if height % 3 == 2:
            _inner_2(a, b, c, height - 2, j, 0, depth, accumulate)
        elif height % 3 == 1:
            _inner_1(a, b, c, height - 1, j, 0, depth, accumulate)


def thin_product(a: Array, b: Array) -> Callable[..., Any] | None:
    """The loop `(a, b, accumulate, c)` for these matrices, if there is one that beats BLAS."""
    (height, depth), width = a.shape, b.shape[1]
    if a.dtype != FLOAT32 or height > _MOST_ROWS:
        return None
    if height * b.size > _TOO_SMALL_FOR_THREADS and not is_single_threaded():
        return None
    if b.strides[1] == b.itemsize and width % OUTER_WIDTH == 0:
        # It walks down the columns of `b`, which is slow once they have left the cache.
        return _outer_product() if b.size <= _CACHED or 1 < height <= _FEW_ROWS else None
    if a.strides[1] == b.strides[0] == b.itemsize and depth % LANES == width % INNER_WIDTH == 0:
        # Summing the lanes costs as much as several steps of a dot product.
        return _inner_product() if depth >= 4 * LANES else None
    return None
