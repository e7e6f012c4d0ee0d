"""A statistic takes its new value even where no op computes that."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distrt
from distrt import ops
from distrt.tracing.tensor import evaluator

X = np.arange(8.0).reshape(4, 2)
START = {"w": np.eye(2), "flag": 0.0, "old": 1.0, "new": 2.0, "given": 3.0, "copy": np.ones((2, 2))}


def model(params, x, number):
    y = ops.tanh(x @ params["w"]) @ params["w"] * params["old"] + params["flag"]
    values = {"flag": distrt.Tensor(np.float64(5)), "given": number, "copy": params["w"]}
    for name, value in (values | {"old": params["new"], "new": params["new"] * 2}).items():
        evaluator().assign(params[name], value)
    return y


@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 1},
        {"stages": 3, "microbatches": 2},
        {"stages": 2, "replicas": 2},
        {"stages": 2, "tensor_parallel": 2},
    ],
)
def test_constants_inputs_and_other_tensors_are_assigned(settings):
    layer = distrt.trace(model, {name: np.array(value) for name, value in START.items()})
    with distrt.Pipeline(layer, cluster="inprocess", **settings), distrt.no_grad():
        assert_allclose(layer(X, np.float64(6)).numpy(), np.tanh(X))
        assert_allclose(layer(X, np.float64(7)).numpy(), 2 * np.tanh(X) + 5)
    expected = {"w": np.eye(2), "flag": 5, "old": 4, "new": 8, "given": 7, "copy": np.eye(2)}
    for name, value in layer.state_dict().items():
        assert_array_equal(value, expected[name], name)
