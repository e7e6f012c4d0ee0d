"""Windows that treat each channel alone: depthwise convolution and pooling."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import carried, clear
from distrt.kernels.cpu.conv.frames import Frame, copy_inside, images, planar
from distrt.kernels.cpu.conv.windows import (
    Taps,
    add_tap,
    fill,
    planes,
    read_tap,
    suits_windows,
    tap_table,
)
from distrt.kernels.cpu.jit.compiler import (
    Dense1,
    Dense2,
    Dense3,
    Integers,
    Wide1,
    f32,
    inline,
    loop,
)
from distrt.kernels.cpu.jit.scalars import carry, dot
from distrt.kernels.cpu.jit.threads import call_together, shares
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import larger, load, multiply_add, splat, store_first
from distrt.kernels.cpu.parts import add_parts
from distrt.kernels.cpu.sums import sum_axes
from distrt.opset.pool import MaxPool, SumPool, SumPoolGrad
from distrt.opset.reduce import Sum
from distrt.opset.summing import SHORT_SUM, parts_of
from distrt.opset.window import Window


@inline
def _combine(pools: bool, factor: Any, seen: Any, held: Any) -> Any:
    return larger(seen, held) if pools else multiply_add(factor, seen, held)


@cache
def _slide(pools: bool) -> Callable[..., Any]:
    """The loop that takes maxima, or else weighted sums."""
    padding = -math.inf if pools else 0.0

    def slide(
        x: Dense3,
        y: Dense3,
        first: int,
        weight: Dense2,
        taps: Integers,
        down: int,
        top: int,
        left: int,
        frame: Dense3,
        flat: Dense1,
    ) -> None:
        fill(flat, f32(padding))
        height, width = y.shape[1:]
        for plane in range(x.shape[0]):
            copy_inside(x[plane], top, left, frame)
            factors, target = weight[(first + plane) % weight.shape[0]], y[plane]
            # Four rows at a time hide the latency of their sums. The last row may be repeated.
            for i in range(0, height, 4):
                i1, i2, i3 = min(i + 1, height - 1), min(i + 2, height - 1), min(i + 3, height - 1)
                for j in range(0, width, LANES):
                    y0 = y1 = y2 = y3 = splat(f32(padding))
                    for t in range(taps.size):
                        factor, at = splat(factors[t]), taps[t] + j
                        y0 = _combine(pools, factor, load(flat, at + i * down), y0)
                        y1 = _combine(pools, factor, load(flat, at + i1 * down), y1)
                        y2 = _combine(pools, factor, load(flat, at + i2 * down), y2)
                        y3 = _combine(pools, factor, load(flat, at + i3 * down), y3)
                    store_first(target, i * width + j, width - j, y0)
                    store_first(target, i1 * width + j, width - j, y1)
                    store_first(target, i2 * width + j, width - j, y2)
                    store_first(target, i3 * width + j, width - j, y3)

    return loop(slide, f"{pools}_{LANES}")()


@loop
def _filter_back(dx: Dense3, weight: Dense2, dy: Dense3, taps: Taps, band: Dense1) -> None:
    for n in range(dx.shape[0]):
        for c in range(dx.shape[1]):
            fill(dx[n, c], f32(0))
            for t in range(taps.shape[0]):
                factor = weight[c, t]
                for j in range(band.size):
                    band[j] = factor * dy[n, c, j]
                add_tap(dx[n, c], taps[t], band)


@loop
def _add_weight_grad(
    x: Dense3, sums: Dense2, dy: Dense3, taps: Taps, band: Dense1, totals: Wide1
) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            for t in range(taps.shape[0]):
                read_tap(x[n, c], taps[t], f32(0), band)
                sums[c, t] += dot(band, dy[n, c])
        carry(n + 1, x.shape[0], sums.reshape(-1), totals)


def convolve(site: Site, window: Window, x: Array, weight: Array, y: Array) -> None:
    x, weight = site.dense(x), _by_tap(site, window, weight)

    def bind_part(taps: slice, add: bool) -> None:
        _bind_slide(site, _slide(False), window, x, site.dense(weight[:, taps]), y, taps)

    add_parts(site, y, False, parts_of(window.volume, SHORT_SUM, FLOAT32), bind_part)


def _by_tap(site: Site, window: Window, weight: Array) -> Array:
    return site.dense(weight).reshape(-1, window.volume)


def _bind_slide(
    site: Site,
    run: Callable[..., Any],
    window: Window,
    x: Array,
    weight: Array,
    y: Array,
    taps: slice,
) -> None:
    """`weight` is dense, with a column for each of the `taps`."""
    x, y = (array.reshape(-1, *array.shape[2:]) for array in (images(site, x), images(site, y)))
    frame, calls = Frame.of(planar(window), x.shape[1:]), []
    geometry, size = (frame.taps[taps], frame.down, frame.top, frame.left), math.prod(frame.shape)
    for part in shares(len(x), x.size + y.size * weight.shape[1] // 8):
        flat = site.scratch((size + LANES,), FLOAT32)  # the last vector of a row reads past it
        room = flat[:size].reshape(frame.shape), flat
        calls.append(partial(run, x[part], y[part], part.start, weight, *geometry, *room))
    call_together(site, calls)


def convolve_back(site: Site, window: Window, dx: Array, weight: Array, dy: Array) -> None:
    table, band = _geometry(site, window, dx, dy)
    dx, weight, dy = planes(site, dx), _by_tap(site, window, weight), planes(site, dy)

    def bind_part(taps: slice, add: bool) -> None:
        site.call(_filter_back(), dx, site.dense(weight[:, taps]), dy, table[taps], band)

    add_parts(site, dx, False, parts_of(window.volume, SHORT_SUM, FLOAT32), bind_part)


def weight_grad(site: Site, window: Window, x: Array, total: Array, dy: Array) -> None:
    clear(site, total)
    arrays = planes(site, x), _by_tap(site, window, total), planes(site, dy)
    totals = carried(site, len(x), total.size)
    site.call(_add_weight_grad(), *arrays, *_geometry(site, window, x, dy), totals)


def _geometry(site: Site, window: Window, x: Array, y: Array) -> tuple[Array, Array]:
    return tap_table(window, x.shape[2:]), site.scratch((math.prod(y.shape[2:]),), FLOAT32)


def sum_pool(op: SumPool, site: Site) -> bool:
    if not suits_windows(op.window, site):
        return False
    (x,), (y,) = site.operands, site.results
    if _covers(op.window, x):
        return sum_axes(Sum(tuple(range(2, x.ndim))), site)
    convolve(site, op.window, x, _ones(op.window, x), y)
    return True


def sum_pool_grad(op: SumPoolGrad, site: Site) -> bool:
    if not suits_windows(op.window, site):
        return False
    (dy,), (dx,) = site.operands, site.results
    if _covers(op.window, dx):
        site.call(np.copyto, dx, dy)
    else:
        convolve_back(site, op.window, dx, _ones(op.window, dx), dy)
    return True


def _covers(window: Window, x: Array) -> bool:
    """Whether the window's only place is the whole of `x`."""
    return window.kernel == x.shape[2:] and set(window.padding) == {(0, 0)}


def _ones(window: Window, x: Array) -> Array:
    return np.ones((x.shape[1], window.volume), FLOAT32)


def max_pool(op: MaxPool, site: Site) -> bool:
    if not suits_windows(op.window, site):
        return False
    (x,), (y,) = site.operands, site.results
    _bind_slide(site, _slide(True), op.window, x, _ones(op.window, x), y, slice(None))
    return True
