"""Windows that treat each channel alone: depthwise convolution and pooling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import clear
from distrt.kernels.cpu.compiler import Dense1, Dense2, Dense3, f32, loop
from distrt.kernels.cpu.scalars import choose, dot
from distrt.kernels.cpu.sums import sum_axes
from distrt.kernels.cpu.windows import (
    Taps,
    add_tap,
    fill,
    fill_padding,
    planes,
    read_tap,
    suits_windows,
    tap_table,
)
from distrt.opset.pool import MaxPool, MaxPoolGrad, SumPool, SumPoolGrad
from distrt.opset.reduce import Sum
from distrt.opset.window import Window


@loop
def _filter(x: Dense3, weight: Dense2, y: Dense3, taps: Taps, band: Dense1) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            target = y[n, c]
            fill(target, f32(0))
            for t in range(taps.shape[0]):
                read_tap(x[n, c], taps[t], 0, f32(0), band)
                factor = weight[c, t]
                for j in range(band.size):
                    target[j] += factor * band[j]


@loop
def _filter_back(dx: Dense3, weight: Dense2, dy: Dense3, taps: Taps, band: Dense1) -> None:
    for n in range(dx.shape[0]):
        for c in range(dx.shape[1]):
            fill(dx[n, c], f32(0))
            for t in range(taps.shape[0]):
                factor = weight[c, t]
                for j in range(band.size):
                    band[j] = factor * dy[n, c, j]
                add_tap(dx[n, c], taps[t], 0, band)


@loop
def _add_weight_grad(x: Dense3, total: Dense2, dy: Dense3, taps: Taps, band: Dense1) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            for t in range(taps.shape[0]):
                read_tap(x[n, c], taps[t], 0, f32(0), band)
                total[c, t] += dot(band, dy[n, c])


@loop
def _maxima(x: Dense3, y: Dense3, taps: Taps, band: Dense1) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            best = y[n, c]
            fill(best, f32(-math.inf))
            for t in range(taps.shape[0]):
                read_tap(x[n, c], taps[t], 0, f32(-math.inf), band)
                for j in range(band.size):
                    seen, held = band[j], best[j]
                    best[j] = choose((seen > held) | (seen != seen), seen, held)


@loop
def _route(
    dy: Dense3, y: Dense3, x: Dense3, dx: Dense3, taps: Taps, band: Dense1, unspent: Dense1
) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            fill(dx[n, c], f32(0))
            for j in range(band.size):
                unspent[j] = dy[n, c, j]
            for t in range(taps.shape[0]):
                read_tap(x[n, c], taps[t], 0, f32(0), band)
                for j in range(band.size):
                    band[j] = f32((band[j] == y[n, c, j]) | (band[j] != band[j]))
                fill_padding(taps[t], 0, band, f32(0))
                for j in range(band.size):
                    wins, share = band[j] != 0, unspent[j]
                    band[j], unspent[j] = choose(wins, share, f32(0)), choose(wins, f32(0), share)
                add_tap(dx[n, c], taps[t], 0, band)


def convolve(site: Site, window: Window, x: Array, weight: Array, y: Array) -> None:
    _bind(site, _filter(), window, x, weight, y)


def convolve_back(site: Site, window: Window, dx: Array, weight: Array, dy: Array) -> None:
    _bind(site, _filter_back(), window, dx, weight, dy)


def weight_grad(site: Site, window: Window, x: Array, total: Array, dy: Array) -> None:
    clear(site, total)
    _bind(site, _add_weight_grad(), window, x, total, dy)


def _bind(
    site: Site, run: Callable[..., Any], window: Window, x: Array, weight: Array, y: Array
) -> None:
    weight = site.dense(weight).reshape(-1, window.volume)
    site.call(run, planes(site, x), weight, planes(site, y), *_geometry(site, window, x, y))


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
    site.call(_maxima(), planes(site, x), planes(site, y), *_geometry(site, op.window, x, y))
    return True


def max_pool_grad(op: MaxPoolGrad, site: Site) -> bool:
    if not suits_windows(op.window, site):
        return False
    (dy, y, x), (dx,) = site.operands, site.results
    arrays = [planes(site, array) for array in (dy, y, x, dx)]
    taps, band = _geometry(site, op.window, x, y)
    site.call(_route(), *arrays, taps, band, site.scratch(band.shape, FLOAT32))
    return True
