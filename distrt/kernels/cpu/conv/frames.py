"""Images copied into their padding, so that no loop over a window has to look for an edge.

A frame is `[rows, phases, columns]`. Its phases deal out the columns of the padded image by the
window's stride, so that neighbouring places of the window read neighbouring elements.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distrt.ir.types import FLOAT32, Array, Shape
from distrt.kernels.backend import Site
from distrt.kernels.cpu.conv.windows import fill
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, Dense4, f32, inline, loop
from distrt.kernels.cpu.jit.threads import call_shared
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import evens, load_first, splat, store_first, zip_high, zip_low
from distrt.opset.window import Window


def offsets(*axes: tuple[int, int] | Array) -> Array:
    """Every sum of one offset from each axis, which is a table or a (count, step) pair."""
    table = np.zeros(1, np.int64)
    for axis in axes:
        terms = np.arange(axis[0]) * axis[1] if isinstance(axis, tuple) else axis
        table = np.add.outer(table, terms).reshape(-1)
    return table


def planar(window: Window) -> Window:
    """A window over a single axis counts as one over an image of one row."""
    if window.rank == 2:
        return window
    kernel, stride, dilation = ((1, *x) for x in (window.kernel, window.stride, window.dilation))
    return Window(kernel, stride, ((0, 0), *window.padding), dilation)


def images(site: Site, array: Array) -> Array:
    """`array` as a dense `[batch, channels, height, width]`."""
    return site.dense(array).reshape(*array.shape[:2], -1, array.shape[-1])


class Frame(NamedTuple):
    shape: Shape
    top: int
    left: int
    taps: Array  # the offset of each element of the kernel
    down: int  # the step between rows of places

    @staticmethod
    def of(window: Window, sizes: Shape) -> "Frame":
        (height, width), (down, phases) = window.places(sizes), window.stride
        columns = width + (window.extent[1] - 1) // phases
        across = np.arange(window.kernel[1]) * window.dilation[1]
        taps = offsets(
            (window.kernel[0], window.dilation[0] * phases * columns),
            across % phases * columns + across // phases,
        )
        shape = (height - 1) * down + window.extent[0], phases, columns
        (top, _), (left, _) = window.padding
        return Frame(shape, top, left, taps, down * phases * columns)


@inline
def _inside(image: Array, left: int, frame: Array, phase: int) -> tuple[int, int]:
    """The first column of a phase that is not padding, and how many such there are."""
    _, phases, columns = frame.shape
    first = max(-((phase - left) // phases), 0)
    return first, min((image.shape[1] - 1 + left - phase) // phases + 1, columns) - first


@inline
def _pair(row: Array, j: int, count: int) -> tuple[Any, Any]:
    """Two vectors from `row[2 * j]`, which stop after the last of its `count` even elements."""
    rest = 2 * (count - j) - 1
    return load_first(row, 2 * j, rest), load_first(row, 2 * j + LANES, rest - LANES)


@inline
def copy_inside(image: Array, top: int, left: int, frame: Array) -> None:
    """Copy what the frame holds of `image`, and leave its padding alone."""
    height, phases, _ = frame.shape
    for phase in range(phases):
        first, count = _inside(image, left, frame, phase)
        for row in range(max(top, 0), min(image.shape[0] + top, height)):
            source = image[row - top, first * phases + phase - left :]
            target = frame[row, phase, first:]
            if phases == 1:
                for j in range(0, count, LANES):
                    lanes = min(count - j, LANES)
                    store_first(target, j, lanes, load_first(source, j, lanes))
            elif phases == 2:
                for j in range(0, count, LANES):
                    store_first(target, j, count - j, evens(*_pair(source, j, count)))
            else:
                for j in range(count):
                    target[j] = source[np.uint64(phases * j)]


@inline
def add_back(image: Array, top: int, left: int, frame: Array) -> None:
    """Add the frame to where `copy_inside` would read it."""
    (height, phases, _), zero = frame.shape, splat(f32(0))
    for phase in range(phases):
        first, count = _inside(image, left, frame, phase)
        for row in range(max(top, 0), min(image.shape[0] + top, height)):
            target = image[row - top, first * phases + phase - left :]
            source = frame[row, phase, first:]
            if phases == 2:
                for j in range(0, count, LANES):
                    terms, rest = load_first(source, j, count - j), 2 * (count - j) - 1
                    low, high = _pair(target, j, count)
                    store_first(target, 2 * j, rest, low + zip_low(terms, zero))
                    store_first(target, 2 * j + LANES, rest - LANES, high + zip_high(terms, zero))
            else:
                for j in range(count):
                    target[np.uint64(phases * j)] += source[j]


@partial(loop, variant=str(LANES))
def _frame_all(x: Dense3, frames: Dense4, flat: Dense2, top: int, left: int) -> None:
    for plane in range(x.shape[0]):
        fill(flat[plane], f32(0))
        copy_inside(x[plane], top, left, frames[plane])


def framed(site: Site, x: Array, frame: Frame) -> Array:
    """All the `images` in frames of zeros, as `[batch, channels, frame]`."""
    (batch, channels), x = x.shape[:2], x.reshape(-1, *x.shape[2:])
    if frame.top or frame.left or frame.shape != (x.shape[1], 1, x.shape[2]):
        frames = site.scratch((len(x), *frame.shape), FLOAT32)
        arrays = x, frames, frames.reshape(len(x), -1)
        call_shared(site, _frame_all(), arrays, frame.top, frame.left)
        x = frames
    return x.reshape(batch, channels, -1)
