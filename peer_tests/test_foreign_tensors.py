"""Tensors of torch and Paddle are data or values. A gradient that they await is never dropped."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import distrt
from distrt import errors, ops

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def doubling():
    return distrt.trace(lambda p, x: x * p["w"], {"w": np.full_like(X, 2)})


def as_target(x):
    with distrt.Pipeline(doubling(), loss=ops.mse_loss, cluster="inprocess", stages=1) as run:
        run.forward_backward(X, x)


USES = {
    "input": lambda x: doubling()(x),
    "rows in a list": lambda x: doubling()([x[0], x[1]]),
    "imported module": lambda x: distrt.from_torch(torch.nn.Linear(4, 4), torch.zeros(2, 4))(x),
    "operand": lambda x: ops.tanh(x),
    "target": as_target,
}


def check_refusal(x, no_grad, use):
    with pytest.raises(errors.GradientError, match="detach"):
        use(x)
    use(x.detach())
    for context in (no_grad, distrt.no_grad):
        with context():
            use(x)


def check_value(x, dtype):
    layer = doubling()
    assert_array_equal(distrt.Tensor(x).numpy(), X.astype(dtype), strict=True)
    assert_array_equal(distrt.trace(lambda p: p["w"], {"w": x}).state_dict()["w"], X)
    layer.set_state_dict({"w": x})
    assert_array_equal(layer.state_dict()["w"], X)
    layer.parameters()["w"].set_value(x[[1, 0]])
    assert_array_equal(layer.state_dict()["w"], X[::-1])


@pytest.mark.parametrize("use", USES)
def test_data_that_awaits_a_gradient_is_refused_unless_none_could_flow(use):
    check_refusal(torch.tensor(X, requires_grad=True), torch.no_grad, USES[use])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_value_may_come_from_a_tensor_that_awaits_a_gradient(dtype):
    check_value(torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True), dtype)


def test_the_same_holds_for_paddle():
    """Paddle runs in a process of its own, as in the other tests."""
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    import paddle

    awaiting = paddle.to_tensor(X, stop_gradient=False)
    for name in USES.keys() - {"imported module"}:
        check_refusal(awaiting, paddle.no_grad, USES[name])
    for kind in ("float32", "bfloat16"):
        check_value(awaiting.astype(kind), kind)
