"""Normalisations. The variance takes a pass of its own, so a large mean costs no accuracy."""

import math

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import carried, clear, flat, grouped, rows, suits_loops
from distrt.kernels.cpu.jit.compiler import (
    Dense1,
    Dense2,
    Dense3,
    Dense4,
    Real,
    Wide1,
    f32,
    inline,
    loop,
)
from distrt.kernels.cpu.jit.scalars import STRETCH, carry, in_stretches, plus, stretch
from distrt.kernels.cpu.jit.threads import call_in_ranges, call_shared
from distrt.opset.norms import (
    LayerNorm,
    LayerNormGrad,
    LayerNormWeightGrad,
    RunningMoments,
    Standardize,
    StandardizeGrad,
)


@in_stretches
def _total(positions: range, x: Array) -> Real:
    total = f32(0)
    for j in positions:
        total = plus(total, x[j])
    return total


@in_stretches
def _squares(positions: range, x: Array, mean: Real) -> Real:
    total = f32(0)
    for j in positions:
        total = plus(total, (x[j] - mean) * (x[j] - mean))
    return total


@in_stretches
def _along(positions: range, dy: Array, x: Array, mean: Real, factor: Real) -> Real:
    """The dot product of `dy` and the standardised `x`."""
    total = f32(0)
    for j in positions:
        total = plus(total, dy[j] * ((x[j] - mean) * factor))
    return total


@inline
def _row_statistics(x: Array, eps: Real, center: bool) -> tuple[Real, Real]:
    """The mean, and the factor that brings the variance to one."""
    mean = _total(x) / f32(x.size) if center else f32(0)
    return mean, f32(1) / math.sqrt(_squares(x, mean) / f32(x.size) + eps)


@loop
def _layer_norm(
    x: Dense2, y: Dense2, weight: Dense1, bias: Dense1, eps: float, center: bool
) -> None:
    for i in range(x.shape[0]):
        mean, factor = _row_statistics(x[i], eps, center)
        for j in range(x.shape[1]):
            y[i, j] = (x[i, j] - mean) * factor * weight[j] + bias[j]


@loop
def _layer_norm_grad(
    dy: Dense2, x: Dense2, dx: Dense2, weight: Dense1, eps: float, center: bool
) -> None:
    width = x.shape[1]
    for i in range(x.shape[0]):
        mean, factor = _row_statistics(x[i], eps, center)
        shifts, tilts = 0.0, 0.0
        for start in range(0, width, STRETCH):
            shift, tilt = f32(0), f32(0)
            for j in stretch(start, width):
                term = dy[i, j] * weight[j]
                shift, tilt = plus(shift, term), plus(tilt, term * ((x[i, j] - mean) * factor))
            shifts, tilts = shifts + shift, tilts + tilt
        shift, tilt = f32(shifts) / f32(width) if center else f32(0), f32(tilts) / f32(width)
        for j in range(width):
            dx[i, j] = (dy[i, j] * weight[j] - (x[i, j] - mean) * factor * tilt - shift) * factor


@loop
def _add_weight_grad(
    dy: Dense2, x: Dense2, eps: float, center: bool, sums: Dense1, totals: Wide1
) -> None:
    for i in range(x.shape[0]):
        mean, factor = _row_statistics(x[i], eps, center)
        for j in range(x.shape[1]):
            sums[j] += dy[i, j] * ((x[i, j] - mean) * factor)
        carry(i + 1, x.shape[0], sums, totals)


@inline
def _group_moments(x: Array, group: int) -> tuple[Real, float]:
    """The mean and the variance of all the rows `x[:, group]` together."""
    count, total, squares = x.shape[0] * x.shape[2], 0.0, 0.0
    for i in range(x.shape[0]):
        total += _total(x[i, group])
    mean = f32(total / count)
    for i in range(x.shape[0]):
        squares += _squares(x[i, group], mean)
    return mean, squares / count


@inline
def _group_statistics(x: Array, group: int, eps: Real) -> tuple[Real, Real]:
    mean, variance = _group_moments(x, group)
    return mean, f32(1 / math.sqrt(variance + eps))


@loop
def _blend_moments(
    x: Dense3,
    means: Dense1,
    variances: Dense1,
    momentum: float,
    mean_rate: float,
    variance_rate: float,
    new_means: Dense1,
    new_variances: Dense1,
    first: int,
    last: int,
) -> None:
    for group in range(first, last):
        mean, variance = _group_moments(x, group)
        new_means[group] = momentum * means[group] + mean_rate * mean
        new_variances[group] = momentum * variances[group] + variance_rate * variance


@loop
def _standardize(x: Dense4, eps: float, y: Dense4, first: int, last: int) -> None:
    for outer in range(x.shape[0]):
        for group in range(first, last):
            mean, factor = _group_statistics(x[outer], group, eps)
            for i in range(x.shape[1]):
                source, target = x[outer, i, group], y[outer, i, group]
                for j in range(source.size):
                    target[j] = (source[j] - mean) * factor


@loop
def _standardize_grad(dy: Dense4, x: Dense4, eps: float, dx: Dense4, first: int, last: int) -> None:
    count = x.shape[1] * x.shape[3]
    for outer in range(x.shape[0]):
        for group in range(first, last):
            mean, factor = _group_statistics(x[outer], group, eps)
            shifts, tilts = 0.0, 0.0
            for i in range(x.shape[1]):
                shifts += _total(dy[outer, i, group])
                tilts += _along(dy[outer, i, group], x[outer, i, group], mean, factor)
            shift, tilt = f32(shifts / count), f32(tilts / count)
            for i in range(x.shape[1]):
                incoming, source = dy[outer, i, group], x[outer, i, group]
                target = dx[outer, i, group]
                for j in range(source.size):
                    target[j] = (incoming[j] - (source[j] - mean) * factor * tilt - shift) * factor


def layer_norm(op: LayerNorm, site: Site) -> bool:
    if not suits_loops(site):
        return False
    (x, weight, bias), (y,) = site.operands, site.results
    arrays, terms = (rows(site, x), rows(site, y)), (flat(site, weight), flat(site, bias))
    call_shared(site, _layer_norm(), arrays, *terms, op.eps, op.center)
    return True


def layer_norm_grad(op: LayerNormGrad, site: Site) -> bool:
    if not suits_loops(site):
        return False
    (dy, x, weight), (dx,) = site.operands, site.results
    arrays = rows(site, dy), rows(site, x), rows(site, dx)
    call_shared(site, _layer_norm_grad(), arrays, flat(site, weight), op.eps, op.center)
    return True


def layer_norm_weight_grad(op: LayerNormWeightGrad, site: Site) -> bool:
    if not suits_loops(site):
        return False
    (dy, x), (total,) = site.operands, site.results
    clear(site, total)
    dy, x = rows(site, dy), rows(site, x)
    site.call(_add_weight_grad(), dy, x, op.eps, op.center, total, carried(site, *x.shape))
    return True


def standardize(op: Standardize | StandardizeGrad, site: Site) -> bool:
    if not suits_loops(site):
        return False
    run = _standardize_grad() if isinstance(op, StandardizeGrad) else _standardize()
    operands, (result,) = site.operands, site.results
    axes = [axis % result.ndim for axis in op.axes]
    shape, target = grouped(result.shape, axes), result
    if shape is None or shape[3] == 1:
        # The loops need long rows, so the normalised axes are moved to the end.
        last = range(-len(axes), 0)
        operands = [np.moveaxis(array, axes, last) for array in operands]
        count = math.prod(result.shape[axis] for axis in axes)
        shape, result = (1, 1, result.size // count, count), np.moveaxis(result, axes, last)
        target = site.scratch(result.shape, result.dtype)
    arrays = [site.dense(array).reshape(shape) for array in operands]
    call_in_ranges(site, shape[2], result.size, run, *arrays, op.eps, target.reshape(shape))
    if target is not result:
        site.call(np.copyto, result, target)
    return True


def running_moments(op: RunningMoments, site: Site) -> bool:
    x, means, variances = site.operands
    shape = grouped(x.shape, op.axes)
    if not suits_loops(site) or shape is None or shape[0] != 1:
        return False
    count, rate = x.size // means.size, 1 - op.momentum
    rates = op.momentum, rate, rate * (count / max(count - 1, 1) if op.unbiased else 1)
    arrays = site.dense(x).reshape(shape[1:]), flat(site, means), flat(site, variances)
    results = [flat(site, new) for new in site.results]
    call_in_ranges(site, means.size, x.size, _blend_moments(), *arrays, *rates, *results)
    return True
