"""Images copied into their padding, so that no loop over a window has to look for an edge.

A frame is `[rows, phases, columns]`. Its phases deal out the columns of the padded image by the
window's stride, so that neighbouring places of the window read neighbouring elements.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from distrt.ir.types import FLOAT32, Array, Shape
from distrt.kernels.backend import Site
from distrt.kernels.cpu.compiler import Dense2, Dense3, Dense4, f32, inline, loop
from distrt.kernels.cpu.threads import call_shared
from distrt.kernels.cpu.tiles import LANES
from distrt.kernels.cpu.vectors import load_first, store_first
from distrt.kernels.cpu.windows import fill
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
def copy_inside(image: Array, top: int, left: int, frame: Array) -> None:
    """Copy what the frame holds of `image`, and leave its padding alone."""
    height, phases, columns = frame.shape
    width = image.shape[1]
    for phase in range(phases):
        first = max(-((phase - left) // phases), 0)
        count = min((width - 1 + left - phase) // phases + 1, columns) - first
        for row in range(max(top, 0), min(image.shape[0] + top, height)):
            source = image[row - top, first * phases + phase - left :]
            target = frame[row, phase, first:]
            if phases == 1:
                for j in range(0, count, LANES):
                    lanes = min(count - j, LANES)
                    store_first(target, j, lanes, load_first(source, j, lanes))
            elif phases == 2:  # a known stride vectorises, and this one is common
                for j in range(count):
                    target[j] = source[np.uint64(2 * j)]
            else:
                for j in range(count):
                    target[j] = source[np.uint64(phases * j)]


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
