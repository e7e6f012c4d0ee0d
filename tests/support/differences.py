"""Gradients by finite differences, to check the eager tape's against."""

import numpy as np
from numpy.testing import assert_allclose

from distrt.tracing.tensor import Tensor


def _floats(returned):
    results = returned if isinstance(returned, list | tuple) else [returned]
    return [y for y in results if y is not None and y.dtype.kind == "f"]


def assert_gradients(function, *arrays, skip=(), step=1e-6):
    """Compare the gradients of a random mix of `function`'s float results, at float64 `arrays`."""
    tensors = [Tensor(x, stop_gradient=False) for x in arrays]
    random = np.random.default_rng(1)
    results = _floats(function(*tensors))
    weights = [random.normal(size=y.shape) for y in results]

    def mixed(results):
        return sum((y * weight).sum() for y, weight in zip(results, weights, strict=True))

    def moved(position, shift):
        shifted = [x + shift if n == position else x for n, x in enumerate(arrays)]
        return mixed([y.numpy() for y in _floats(function(*map(Tensor, shifted)))])

    mixed(results).backward()
    for position, tensor in enumerate(tensors):
        if tensor.dtype.kind != "f" or position in skip:
            continue
        gradient = np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()
        assert gradient.shape == tensor.shape
        # Any wrong element shows in the slope along a random direction.
        for direction in random.normal(size=(3, *tensor.shape)):
            rise = moved(position, step * direction) - moved(position, -step * direction)
            slope = rise / (2 * step)
            expected = (gradient * direction).sum()
            assert np.isfinite(slope)
            assert_allclose(expected, slope, rtol=1e-5, atol=1e-6, err_msg=f"operand {position}")
