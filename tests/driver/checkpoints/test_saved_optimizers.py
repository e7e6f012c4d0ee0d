"""A run that is broken off and resumed ends where an unbroken one does, whatever trains in it."""

import contextlib
import itertools

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import CheckpointError
from support.models import assert_same, normal

X, Y = normal(1, x=(8, 4), y=(8, 4)).values()


class KilledError(Exception):
    pass


def new_layer():
    def fn(p, x):
        return ops.dropout(ops.tanh(x @ p["a"]), 0.2) @ p["b"]

    return distrt.trace(fn, normal(0, a=(4, 4), b=(4, 4)))


def open_on(layer, folder, **settings):
    settings = {"loss": ops.mse_loss, "cluster": "inprocess", "cuts": ["b"]} | settings
    return distrt.Pipeline(layer, checkpoint_dir=folder, **settings)


def adam(tensors):
    return distrt.optim.Adam(tensors, lr=0.05)


def step(loss, *optimizers):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def made_before(folder, steps):
    layer = new_layer()
    optimizer = distrt.optim.Adam(layer.parameters(), lr=lambda step: 0.1 * 0.8**step)
    with open_on(layer, folder) as pipeline:
        while pipeline.step < steps:
            step(ops.mse_loss(layer(X), Y), optimizer)
    return layer.state_dict()


def made_within_and_dropped_before_the_end(folder, steps):
    def train():
        optimizer = adam(layer.parameters())
        while pipeline.step < steps:
            step(ops.mse_loss(layer(X), Y), optimizer)

    layer = new_layer()
    with open_on(layer, folder) as pipeline:
        train()
    return layer.state_dict()


def one_for_each_phase(folder, steps):
    layer = new_layer()
    with open_on(layer, folder) as pipeline:
        for end in (2, 5, 99):
            optimizer = adam(layer.parameters())
            while pipeline.step < min(end, steps):
                step(ops.mse_loss(layer(X), Y), optimizer)
    return layer.state_dict()


def with_a_lowered_rate(folder, steps):
    layer = new_layer()
    optimizer = adam(layer.parameters())
    with open_on(layer, folder, optimizer=optimizer) as pipeline:
        while pipeline.step < steps:
            if pipeline.train_step(X, Y).step == 2:
                optimizer.lr /= 10
    return layer.state_dict()


def with_a_tensor_outside(folder, steps):
    layer, gain = new_layer(), distrt.Tensor(np.ones(4), stop_gradient=False)
    optimizer = adam([*layer.parameters().values(), gain])
    with open_on(layer, folder, optimizer=optimizer) as pipeline:
        while pipeline.step < steps:
            step(ops.mse_loss(layer(X) * gain, Y), optimizer)
    return layer.state_dict() | {"gain": gain.numpy()}


def with_a_tensor_that_has_its_own_optimizer(folder, steps):
    layer, gain = new_layer(), distrt.Tensor(np.ones(4), stop_gradient=False)
    optimizers = adam(layer.parameters()), adam([gain])
    with open_on(layer, folder) as pipeline:
        while pipeline.step < steps:
            step(ops.mse_loss(layer(X) * gain, Y), *optimizers)
    return layer.state_dict() | {"gain": gain.numpy()}


def with_a_second_layer(folder, steps):
    layer, head = new_layer(), distrt.trace(lambda p, x: x @ p["w"], {"w": np.eye(4)})
    optimizers = adam(head.parameters()), adam(layer.parameters())
    with open_on(layer, folder) as pipeline:
        while pipeline.step < steps:
            step(ops.mse_loss(head(layer(X)), Y), *optimizers)
    return layer.state_dict() | head.state_dict()


@pytest.mark.parametrize(
    "script",
    [
        made_before,
        made_within_and_dropped_before_the_end,
        one_for_each_phase,
        with_a_lowered_rate,
        with_a_tensor_outside,
        with_a_tensor_that_has_its_own_optimizer,
        with_a_second_layer,
    ],
)
def test_resuming_goes_on_as_the_unbroken_run(tmp_path, script):
    for steps in (1, 4):
        script(tmp_path, steps)
    assert_same(script(tmp_path, 7), script(None, 7), 0)


def two_optimizers(folder, is_alternating, killed_at=None, saves_at_close=True):
    """As a GAN alternates, or on one backward pass. It may be killed at any of its pauses."""
    layer, pauses = new_layer(), itertools.count()
    first, second = (adam([layer.parameters()[name]]) for name in "ab")

    def pause():
        if next(pauses) == killed_at:
            if not saves_at_close:
                pipeline._checkpointer._run = None
            raise KilledError

    every = 100 if saves_at_close else 1
    with open_on(layer, folder, optimizer=first, checkpoint_every=every) as pipeline:
        while pipeline.step < 4:
            for optimizer in (first, second):
                if is_alternating or optimizer is first:
                    first.zero_grad(), second.zero_grad()
                    loss = ops.mse_loss(layer(X), Y)
                    pause()
                    loss.backward()
                pause()
                optimizer.step()
                pause()
    return layer.state_dict()


@pytest.mark.parametrize("saves_at_close", [True, False])
@pytest.mark.parametrize("is_alternating", [False, True])
def test_no_checkpoint_is_half_a_step(tmp_path, is_alternating, saves_at_close):
    expected = two_optimizers(tmp_path / "whole", is_alternating)
    for pause in range(2, 13):
        with pytest.raises(KilledError):
            two_optimizers(folder := tmp_path / str(pause), is_alternating, pause, saves_at_close)
        assert pause < 6 or list(folder.glob("step-*"))
        assert_same(two_optimizers(folder, is_alternating), expected, 0)


def test_saving_between_two_optimizers_is_refused(tmp_path):
    layer = new_layer()
    first, second = (adam([layer.parameters()[name]]) for name in "ab")
    with open_on(layer, None) as pipeline:
        step(ops.mse_loss(layer(X), Y), first, second)
        step(ops.mse_loss(layer(X), Y), first)
        with pytest.raises(CheckpointError, match="half a step"):
            pipeline.save(tmp_path)
        second.step()
        pipeline.save(tmp_path)


def test_an_optimizer_that_never_steps_holds_no_checkpoint_up(tmp_path):
    layer = new_layer()
    optimizer, _idle = adam(layer.parameters()), adam(layer.parameters())
    with open_on(layer, tmp_path, optimizer=optimizer, checkpoint_every=2) as pipeline:
        for _ in range(4):
            pipeline.train_step(X, Y)
        assert len(list(tmp_path.glob("step-*"))) == 2


def test_a_script_that_now_begins_with_another_rate_keeps_it(tmp_path):
    with_a_lowered_rate(tmp_path, 3)
    layer = new_layer()
    optimizer = distrt.optim.Adam(layer.parameters(), lr=0.3)
    with open_on(layer, tmp_path, optimizer=optimizer):
        assert (optimizer.lr, optimizer.steps) == (0.3, 3)


def test_an_optimizer_of_something_else_is_left_alone(tmp_path):
    other = distrt.Tensor(np.ones(4), stop_gradient=False)
    optimizer = adam([other])
    for steps in (2, 4):
        step(other.sum(), optimizer)
        before = other.numpy()
        with_a_tensor_that_has_its_own_optimizer(tmp_path, steps)
        assert_same(other.numpy(), before, 0)
    assert optimizer.steps == 2


def test_other_tensors_than_were_saved_are_refused_and_missing_state_is_named(tmp_path, caplog):
    with_a_tensor_outside(tmp_path / "gain", 1)
    layer = new_layer()
    with pytest.raises(CheckpointError, match=r"outside the layer are \[': float64\[4\]'\]"):
        open_on(layer, tmp_path / "gain", optimizer=adam(layer.parameters()))
    with contextlib.closing(open_on(new_layer(), None)) as pipeline:
        pipeline.save(tmp_path / "bare")
    open_on(layer, tmp_path / "bare", optimizer=adam(layer.parameters())).close()
    assert "starts afresh" in caplog.text
