"""Spread the fetching of a matrix evenly over the tiles of a product that run before its use.

Asking for it all at once would stall the core just as reading it does.
"""

from typing import NamedTuple

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.cpu.jit.compiler import f32, inline
from distrt.kernels.cpu.jit.tiles import LANES

TURN = 1 if LANES == 16 else 4  # units of a tile's depth from one prefetch to the next
_LINE = 64  # bytes


class Stream(NamedTuple):
    """A way through runs of memory."""

    at: int  # the address at which the next tile begins
    step: int  # bytes from one prefetch to the next
    runs: int  # that are left
    tiles: int  # for each run
    left: int  # tiles, in this run
    gap: int  # bytes from where a run's last tile ends to the next run


@inline
def address(array: Array) -> int:
    return int(np.int64(array.ctypes.data))


@inline
def fetch(matrix: Array, sink: Array) -> None:
    """Read a matrix along its rows, which beats missing it a column at a time.

    A core drops prefetches that come this fast, so these are loads. Their sum goes to `sink[0]`.
    """
    total = f32(0)
    for i in range(matrix.shape[0]):
        for j in range(0, matrix.shape[1], _LINE // matrix.itemsize):
            total += matrix[i, j]
    sink[0] = total


@inline
def idle(cached: Array) -> Stream:
    """A stream that stays at an array which is in the cache anyway."""
    return Stream(address(cached), 0, 0, 0, 0, 0)


@inline
def through(matrix: Array, tiles: int, depth: int, cached: Array) -> Stream:
    """A stream for as much of `matrix` as so many `tiles` of that `depth` can fetch."""
    if not matrix.size:
        return Stream(address(cached), 0, 0, 0, 0, 0)
    turns = max(1, depth // TURN)
    at, along = address(matrix), int(matrix.strides[1] == matrix.itemsize)
    runs, stride = matrix.shape[1 - along], matrix.strides[1 - along]
    length = matrix.shape[along] * matrix.itemsize
    if stride == length:
        runs, length = 1, runs * length
    elif length <= _LINE:  # walk down them all
        return Stream(at + length - 1, stride, 1, TURN, TURN, 0)
    each = max(1, min(tiles // runs, length // turns))
    step = min(_LINE, -(-length // (each * turns)))
    return Stream(at, step, runs, each, each, stride - each * turns * step)


@inline
def moved(stream: Stream, distance: int) -> Stream:
    at, step, runs, tiles, left, gap = stream
    return Stream(at + distance, step, runs, tiles, left, gap)


@inline
def advanced(stream: Stream, depth: int) -> Stream:
    """`stream` after a tile of that `depth`."""
    at, step, runs, tiles, left, gap = stream
    if left != 1:
        return Stream(at + depth // TURN * step, step, runs, tiles, left - 1, gap)
    if runs == 1:
        return Stream(at, 0, 0, 0, 0, 0)
    return Stream(at + depth // TURN * step + gap, step, runs - 1, tiles, tiles, gap)
