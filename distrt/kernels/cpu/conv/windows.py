"""Reading and writing through a sliding window, one element of the kernel at a time.

A plane is one flattened channel of one image. A tap is one element of the kernel, and a row of
the table that `tap_table` makes. A band holds a value for each place of the output.
"""

from typing import Annotated, TypeAlias

import numpy as np
from numba import types

from distrt.ir.types import INT64, Array, Shape
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import suits_loops
from distrt.kernels.cpu.jit.compiler import Real, f32, inline
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import splat, store_first
from distrt.opset.window import Window

Taps: TypeAlias = Annotated[Array, types.int64[:, ::1]]

# A tap misses the padding from row TOP to BOTTOM and from column LEFT to RIGHT of an output
# that is WIDTH wide. At [row, column] it reads `plane[OFFSET + row * DOWN + column * ACROSS]`.
TOP, BOTTOM, LEFT, RIGHT, OFFSET, DOWN, ACROSS, WIDTH = range(8)


def suits_windows(window: Window, site: Site) -> bool:
    arrays = (*site.operands, *site.results)
    return suits_loops(site) and window.rank in (1, 2) and all(array.size for array in arrays)


def planes(site: Site, array: Array) -> Array:
    """`array` as a dense `[batch, channels, plane]`."""
    return site.dense(array).reshape(*array.shape[:2], -1)


def tap_table(window: Window, sizes: Shape) -> Array:
    """The taps over an input of `sizes`. A single axis counts as an image of one row."""
    down, across = window.stride[0] * sizes[-1], window.stride[-1]
    table = np.zeros((window.volume, WIDTH + 1), INT64)
    table[:, DOWN:] = down, across, window.places(sizes)[-1]
    for number, at, read in window.taps(sizes):
        rows, columns = (slice(0, 1), *at[2:])[-2:]
        first_row, first_column = (0, *(span.start for span in read[2:]))[-2:]
        if rows.stop and columns.stop:
            skipped = rows.start * down + columns.start * across
            offset = first_row * sizes[-1] + first_column - skipped
            table[number, :DOWN] = rows.start, rows.stop, columns.start, columns.stop, offset
    return table


@inline
def fill(array: Array, value: Real) -> None:
    """`array` is dense."""
    for at in range(0, array.size, LANES):
        store_first(array, at, array.size - at, splat(value))


@inline
def _fill_sides(tap: Array, top: int, bottom: int, band: Array, value: Real) -> None:
    width = tap[WIDTH]
    for column in range(tap[LEFT]):
        for row in range(top, bottom):
            band[np.uint64(row * width + column)] = value
    for column in range(tap[RIGHT], width):
        for row in range(top, bottom):
            band[np.uint64(row * width + column)] = value


@inline
def _fill_padding(tap: Array, band: Array, value: Real) -> None:
    """Set the places where the tap lies in the padding."""
    top, bottom = tap[TOP], tap[BOTTOM]
    fill(band[: top * tap[WIDTH]], value)
    fill(band[bottom * tap[WIDTH] :], value)
    _fill_sides(tap, top, bottom, band, value)


@inline
def _stretches(tap: Array, top: int, bottom: int) -> tuple[int, int]:
    """How many stretches cover the rows, and their length.

    Where input and output rows are equally far apart, one stretch runs through them all and
    takes in the sides too. Short rows would not fill a vector.
    """
    count, length = bottom - top, tap[RIGHT] - tap[LEFT]
    if count and tap[ACROSS] == 1 and tap[DOWN] == tap[WIDTH]:
        return 1, (count - 1) * tap[WIDTH] + length
    return count, length


@inline
def read_tap(plane: Array, tap: Array, padding: Real, band: Array) -> None:
    """Fill `band` with what the tap sees."""
    top, bottom, offset = tap[TOP], tap[BOTTOM], tap[OFFSET]
    count, length = _stretches(tap, top, bottom)
    left, down, across, width = tap[LEFT], tap[DOWN], tap[ACROSS], tap[WIDTH]
    for row in range(top, top + count):
        source, target = plane[offset + row * down + left * across :], band[row * width + left :]
        if across == 2:  # a known stride vectorises, and this one is common
            for j in range(length):
                target[j] = source[np.uint64(2 * j)]
        else:
            for j in range(length):
                target[j] = source[np.uint64(across * j)]
    _fill_padding(tap, band, padding)


@inline
def add_tap(plane: Array, tap: Array, band: Array) -> None:
    """Add `band` to where `read_tap` would read it. The band's sides are lost."""
    top, bottom, offset = tap[TOP], tap[BOTTOM], tap[OFFSET]
    count, length = _stretches(tap, top, bottom)
    left, down, across, width = tap[LEFT], tap[DOWN], tap[ACROSS], tap[WIDTH]
    _fill_sides(tap, top, bottom, band, f32(0))
    for row in range(top, top + count):
        target, source = plane[offset + row * down + left * across :], band[row * width + left :]
        for j in range(length):
            target[np.uint64(across * j)] += source[j]
