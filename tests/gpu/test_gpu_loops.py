"""Loops on a device, against the same loops in eager Python."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import errors, ops

SETTINGS = {"cluster": "inprocess", "device": "gpu", "stages": 1, "microbatches": 1}


def recurrence(params, x, turns):
    rows = x * params["a"]

    def body(i, h):
        row = ops.cond(i % 2, lambda: rows[:, i % 5], lambda: rows.swapaxes(0, 1)[i % 3])
        return i + 1, ops.tanh(h @ params["b"] + row)

    return ops.while_loop(lambda i, h: i != turns, body, [np.int64(0), rows[:, 0]])[1]


def test_a_loop_trains_and_can_be_stopped(cuda):
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape) / 2 for name, shape in [("a", 3), ("b", (3, 3))]}
    x, layer = random.normal(size=(2, 5, 3)), distrt.trace(recurrence, weights)
    eager = {name: distrt.Tensor(w, stop_gradient=False) for name, w in weights.items()}
    recurrence(eager, distrt.Tensor(x), 7).backward()

    with distrt.Pipeline(layer, **SETTINGS):
        layer(x, 7).backward()
    with distrt.Pipeline(layer, timeout=1, **SETTINGS), pytest.raises(errors.StalledError):
        layer(x, -1)
    for name, weight in layer.parameters().items():
        assert_allclose(weight.grad, eager[name].grad, atol=1e-10)
