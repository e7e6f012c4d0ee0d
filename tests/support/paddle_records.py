"""Compare a layer with what Paddle recorded for the same model.

A record has `in_<i>` and `out_<i>`, a weight `cot_<i>` for each output in the loss, and the loss's
gradients `gin_<i>` and `grad_<parameter>`.
"""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import distrt

ZOO = Path(__file__).parents[1] / "fixtures" / "paddle"


def prefixed(record, prefix):
    return {key.removeprefix(prefix): record[key] for key in record if key.startswith(prefix)}


def recorded(name, variant=""):
    """The record of a zoo model. "alt_" is a second batch size, and "train_" is training mode."""
    with np.load(ZOO / f"{name}.npz") as file:
        plain = {key: file[key] for key in file if not key.startswith(("alt_", "train_"))}
        return (plain if variant != "alt_" else {}) | (prefixed(file, variant) if variant else {})


def inputs_of(record):
    return tuple(record[f"in_{place}"] for place in range(len(prefixed(record, "in_"))))


def assert_close(actual, expected, tolerance=1e-4, least=0.0, name=""):
    """Within `tolerance` times the largest expected element, or times `least` if that is more."""
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if expected.dtype.kind == "f":
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=least)
        assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, err_msg=name)
    else:
        assert_array_equal(actual, expected, err_msg=name)


def assert_outputs(function, record, inputs=None):
    returned = function(*(inputs or inputs_of(record)))
    outputs = returned if isinstance(returned, tuple) else (returned,)
    assert len(outputs) == len(prefixed(record, "out_"))
    for place, output in enumerate(outputs):
        assert_close(output, record[f"out_{place}"], name=f"output {place}")
    return outputs


def assert_outputs_and_gradients(layer, record, function="forward", tolerance=1e-4):
    inputs = [distrt.Tensor(x, stop_gradient=x.dtype.kind != "f") for x in inputs_of(record)]
    outputs = assert_outputs(layer.function(function), record, inputs)
    weights = prefixed(record, "cot_")
    sum((outputs[int(place)] * weights[place]).sum() for place in weights).backward()
    leaves = {f"gin_{place}": x for place, x in enumerate(inputs)}
    leaves |= {f"grad_{name}": weight for name, weight in layer.parameters().items()}
    assert_gradients(leaves, record, tolerance)


def assert_gradients(leaves, record, tolerance=1e-4):
    """Also clears them. A parameter that Paddle does not train must get none."""
    expected = {key: record[key] for key in record if key.startswith(("gin_", "grad_"))}
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    for key, gradient in expected.items():
        leaf = leaves.get(key)  # an export leaves out the parameters that it does not use
        actual = np.zeros_like(gradient) if leaf is None or leaf.grad is None else leaf.grad
        # Where terms cancel, as before a norm, a gradient is only their rounding error.
        least = largest if gradient.size == 1 else largest / 100
        assert_close(actual, gradient, tolerance, least, key)
    for key, leaf in leaves.items():
        assert key in expected or leaf.grad is None or not leaf.grad.numpy().any(), key
        leaf.clear_grad()
