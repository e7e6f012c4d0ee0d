"""What one call gave, and by how much two calls differ."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from distrt.importers.torch.guard.samples import SMALL, noise
from distrt.ir.types import FLOAT32, HALVES, Array, Shape

_MASKED = 1e8  # a value past this stands for infinity, and says nothing of the scale of the rest

OUTPUT, GRADIENT, CHANGE = "the output", "the gradient of", "the change to"
UNTRACKED = "with autograd off, "  # before one of those
Differences: TypeAlias = dict[tuple[str, str], float]  # by one of those kinds, and a name


@dataclass
class Results:
    """By name. A missing gradient or change is zero; `gradients` is None if none were taken."""

    outputs: dict[str, Array]
    state: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # before and after
    gradients: dict[str, Array] | None = None


def seed_for(name: str, shape: Shape) -> Array:
    """The gradient that an output is given. Each output counts alike, however large it is."""
    return np.asarray(noise(shape, "seed", name) / math.sqrt(max(math.prod(shape), 1)))


def projected(gradient: Array) -> Array:
    """A gradient that has its parameter's shape, or a random mix of its rows if it is large."""
    gradient = gradient.astype(FLOAT32) if gradient.dtype in HALVES else gradient
    if gradient.size <= SMALL or gradient.ndim < 2:
        return gradient.copy()
    return seed_for("rows", gradient.shape[:1]) @ gradient.reshape(len(gradient), -1)


def head(array: Array) -> Array:
    """Enough of a tensor's elements to tell how it changed."""
    return array.reshape(-1)[:SMALL].copy()


def differences(actual: Results, expected: Results, tolerance: float) -> Differences:
    """How far off each result is, as a share of its size. Those within `tolerance` are left out."""
    with np.errstate(all="ignore"):
        found = {
            (OUTPUT, name): error(actual.outputs.get(name), expected.outputs.get(name))
            for name in expected.outputs | actual.outputs
        }
        for name, (before, after) in (actual.state | expected.state).items():
            ends = [one.state.get(name, (before, before))[1] for one in (actual, expected)]
            if after.shape == before.shape == ends[0].shape:
                ends = [end.astype(float) - before.astype(float) for end in ends]
            # A change that is small beside the value is mostly rounding.
            floor = 8 * tolerance * _typical(before) if before.dtype.kind not in "biu" else 0.0
            found[CHANGE, name] = error(ends[0], ends[1], floor)
        if actual.gradients is not None and expected.gradients is not None:
            found |= _of_gradients(actual.gradients, expected.gradients)
    return {key: share for key, share in found.items() if share > tolerance}


def _of_gradients(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> Differences:
    # One that is zero but for rounding, such as a key's bias has, needs the scale of the others.
    sizes = [size for gradient in expected.values() if (size := _typical(gradient))]
    floor = 0.01 * float(np.median(sizes)) if sizes else 1e-3
    found = {}
    for name, either in {**expected, **actual}.items():
        zeros = np.zeros_like(either)
        found[GRADIENT, name] = error(actual.get(name, zeros), expected.get(name, zeros), floor)
    return found


def error(actual: Array | None, expected: Array | None, floor: float = 0.0) -> float:
    """The root mean square of the relative errors. Where torch has NaN, any value will do."""
    if actual is None or expected is None or actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.astype(float), expected.astype(float)
    differs = (actual != expected) & ~np.isnan(expected)
    if not differs.any():
        return 0.0
    scale = max(_typical(expected), floor)
    shares = np.abs(actual - expected) / (np.abs(expected) + scale)
    # Capped, so that one stray element does not outweigh all the others.
    return math.sqrt(np.square(np.fmin(shares[differs], 1)).sum() / expected.size)


def _typical(array: Array) -> float:
    sizes = np.abs(array.astype(float, copy=False))
    sizes = sizes[sizes < _MASKED]
    return math.sqrt(sizes @ sizes / max(sizes.size, 1))
