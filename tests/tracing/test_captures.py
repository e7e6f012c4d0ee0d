"""A traced function sees the present value of each tensor that it reads from around it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import errors, ops

X = np.linspace(-1, 1, 16).reshape(4, 4)
USES = {
    "operand": lambda x, t: x * t,
    "python number": lambda x, t: x * float(t),
    "detached": lambda x, t: x * t.detach(),
    "python branch": lambda x, t: x * t if t > 2 else x - t,
    "cond": lambda x, t: ops.cond(t > 2, lambda: x * t, lambda: x - t),
    "in a branch": lambda x, t: ops.cond(x[0, 0], lambda: x * t + float(t), lambda: x),
}


def pipeline(layer, **settings):
    return distrt.Pipeline(layer, cluster="inprocess", stages=1, **settings)


@pytest.mark.parametrize("use", USES)
def test_a_function_follows_a_tensor_however_it_reads_it(use):
    tensor = distrt.Tensor(1.0)
    layer = distrt.trace(lambda p, x: USES[use](x * p["w"], tensor), {"w": np.ones(4)})
    with pipeline(layer, microbatches=1 if use == "in a branch" else 2):
        for value in (1.0, 3.0, 1.5, 4.0):
            tensor.set_value(value)
            assert_allclose(layer(X), USES[use](distrt.Tensor(X), distrt.Tensor(value)))


def test_tensors_that_keep_changing_are_traced_twice_and_are_not_taken_for_rows():
    gain, share, traces = distrt.Tensor(np.eye(4)), distrt.Tensor(np.ones(4)), []

    def function(params, x):
        traces.append("function")
        return x @ gain * params["w"]

    def loss(out, y):
        traces.append("loss")
        return (share * (out - y) ** 2).sum()

    layer = distrt.trace(function, {"w": np.ones(4)}).train()
    with pipeline(layer, loss=loss, microbatches=2) as run:
        for step in range(1, 6):
            gain.set_value(step * X.T), share.set_value(X[0] / step)
            expected = (X[0] / step * (step * X @ X.T - X) ** 2).sum()
            assert run.forward_backward(X, X).loss == pytest.approx(expected)
            assert_allclose(next(run.map([X])), step * X @ X.T)
    assert traces.count("function") == 2
    assert traces.count("loss") == 3  # the loss is traced for each program of the function


def test_a_loss_follows_the_weights_of_a_layer_that_is_being_trained():
    teacher, student = (distrt.trace(lambda p, x: x * p["w"], {"w": np.ones(4)}) for _ in "ab")
    weight = teacher.parameters()["w"]
    optimizer = distrt.optim.SGD([weight], lr=0.5)
    with pipeline(student, loss=lambda out: (out * weight.detach()).sum()) as run:
        for step in range(3):
            expected = (X * (1 - 0.5 * step * X.sum(0))).sum()
            assert run.forward_backward(X).loss == pytest.approx(expected)
            teacher(X).backward()
            optimizer.step(), optimizer.zero_grad()


def test_a_tensor_that_comes_to_need_a_gradient_is_refused():
    tensor = distrt.Tensor(1.0)
    layer = distrt.trace(lambda p, x: x * tensor, {})
    layer(X)
    tensor.stop_gradient = False
    with pytest.raises(errors.ProgramError, match="needs a gradient"):
        layer(X)
