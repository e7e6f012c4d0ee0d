"""An eager loop goes on through lost workers as if nothing had happened."""

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.driver.state.journal import Journal
from distrt.errors import GradientError
from support.models import assert_same, gradients, normal
from support.runs import batch, open_run


def loss_of(layer, number):
    ids, labels = batch(number)
    return ops.cross_entropy(layer(ids), labels)


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_death_anywhere_in_a_step_changes_nothing(reaper, monkeypatch, snapshots):
    """With two calls alive at once, accumulation, dropout and running statistics."""
    monkeypatch.setattr(Journal, "is_full", property(lambda one: snapshots and bool(one.changes)))

    def run(*ticks):
        layer, pipeline = open_run(stages=2)
        with pipeline:
            for step in range(3):
                if step == 1:
                    reaper.kill_in(*ticks)
                first, second = loss_of(layer, step), loss_of(layer, 10 + step)
                second.backward()
                first.backward()
                pipeline._optimizer.step()
                pipeline._optimizer.zero_grad()
            assert (pipeline.step, pipeline._session.recovery.failures) == (3, len(ticks))
        return layer.state_dict()

    expected = run()
    for tick in range(1, 100, 7):
        assert_same(run(tick), expected, 0)


def reading_its_statistics(p, x):
    hidden = ops.tanh((x @ p["a"]) * p["variance"]) @ p["b"]
    return hidden, ops.batch_norm(hidden @ p["c"], p["mean"], p["variance"], momentum=0.5)


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("output", [0, 1])
def test_a_repeated_forward_pass_sees_the_statistics_of_the_first(reaper, is_lost, output):
    weights = normal(0, a=(4, 4), b=(4, 4), c=(4, 4)) | {"mean": np.zeros(4)}
    weights["variance"], x = np.ones(4), normal(1, x=(2, 6, 4))["x"]

    def run(call, tensors):
        outputs = [call(one)[output] for one in x]
        reaper.kill_in(*[1] * is_lost)
        for one in outputs:
            ops.tanh(one)[0].sum().backward()
        return gradients(tensors), {name: tensor.numpy() for name, tensor in tensors.items()}

    layer = distrt.trace(reading_its_statistics, weights)
    with distrt.Pipeline(layer, cuts=["b"], microbatches=1, cluster="inprocess"):
        actual = run(layer, layer.parameters())
    tensors = {name: distrt.Tensor(one, stop_gradient=False) for name, one in weights.items()}
    assert_same(actual, run(lambda x: reading_its_statistics(tensors, distrt.Tensor(x)), tensors))


def test_a_backward_pass_whose_statistics_have_moved_under_it_is_refused():
    layer = distrt.trace(
        lambda p, x: ops.batch_norm(x * p["w"], p["mean"], p["variance"]),
        {"w": np.ones(2), "mean": np.zeros(2), "variance": np.ones(2)},
    )
    x = np.arange(6.0).reshape(3, 2)
    output = layer.eval()(x)
    layer.train()(x)
    with pytest.raises(GradientError, match="has changed"):
        output.sum().backward()


def test_an_idle_worker_is_sent_nothing_to_release():
    layer, pipeline = open_run(stages=1, replicas=2)
    with pipeline:
        for _ in range(20):
            layer(batch(0)[0][:1])
        assert max(map(len, pipeline._session.rpc._queues)) < 3
