"""A prepared Paddle layer's pipeline: what it sends and keeps, its random masks, and its end."""

import functools
import gc
import multiprocessing
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core

import distrt
from distrt import errors
from distrt.driver.execution import Pause
from distrt.importers.paddle.live.converter import Converter
from peer_tests.scripts.paddle_recipes import (
    SPEC,
    Applying,
    Heads,
    Net,
    X,
    Z,
    assert_runs_unchanged,
    assert_same,
    gradients,
    prepared,
    state_of,
    stepper,
)


def test_the_pipelines_own_methods_use_the_layers_weights(tmp_path):
    layer = Net().eval()
    with prepared(layer) as model:
        layer.head.bias.set_value(paddle.ones([3]))
        model.pipeline.save(tmp_path / "saved")
        saved = state_of(layer)
        layer.head.bias.set_value(paddle.zeros([3]))
        assert_same(list(model.pipeline.map([X, Z])), [layer(X), layer(Z)])
        assert model.pipeline.plan(X).stages == 2
        model.pipeline.restore(tmp_path / "saved")
        assert_same(state_of(layer), saved, 0)
        with pytest.raises(errors.ArgumentError, match="your own loop"):
            model.pipeline.forward_backward(X)


def test_paddles_seed_chooses_the_masks():
    def masks(seed):
        paddle.seed(seed)
        with prepared(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Dropout())) as model:
            return (model(X) == 0).tolist()

    assert masks(1) == masks(1) != masks(2)


def test_nothing_is_converted_or_sent_again_without_a_reason(monkeypatch):
    converted, convert = [], Converter.convert
    monkeypatch.setattr(Converter, "convert", lambda *args: converted.append(1) or convert(*args))
    layer = Net()
    layer(X)  # whose batch norm rewrites one of its settings
    layer.body[0].weight.stop_gradient = True
    with prepared(layer) as model:
        step = stepper(model)
        for _ in range(3):
            model.train(), step(), model.eval(), model(Z)
        store = model.pipeline._session.store
        assert (store["body.0.weight"].version, store["head.weight"].version) == (0, 3)
    assert len(converted) == 3  # the spec, and one call in each mode


def test_activations_go_with_outputs_that_are_dropped():
    def pauses():
        gc.collect()
        return sum(type(one) is Pause for one in gc.get_objects())

    with prepared(Heads()) as model:
        before, out = pauses(), model(X)
        assert pauses() == before + 1
        paddle.grad(model(X).scores.sum(), model.main.weight)
        del out
        assert pauses() == before


@pytest.mark.parametrize("size", [1e-8, 1.0])
def test_float16_gradients_neither_overflow_nor_vanish(size):
    def script(layer, line):
        (line(layer)(X).square().sum() * size).backward()
        return {name: one / np.abs(one).max() + 2 for name, one in gradients(layer).items()}

    build = functools.partial(Applying, lambda _, hidden: hidden.tanh())
    assert_runs_unchanged(script, build, tolerance=1e-2, precision="float16")


def test_dropout_follows_the_mode():
    layer = nn.Sequential(nn.Linear(6, 200), nn.Dropout(0.25), nn.Identity())
    with distrt.paddle.prepare(layer, SPEC, stages=1, cluster="inprocess") as model:
        first, second = model(X), model(X)
        whole = model.eval()(X)
    assert float((first == 0).astype("float32").mean()) == pytest.approx(0.25, abs=0.05)
    assert not paddle.equal_all(first, second)
    assert_same(first, paddle.where(first == 0, first, whole / 0.75))
    assert_same(whole, layer(X))


def test_a_closed_model_and_a_fork_run_in_paddle():
    layer = Net().eval()
    with prepared(layer) as model:
        assert isinstance(model, Net)
        expected = model(X)
        context = multiprocessing.get_context("fork")
        results = context.SimpleQueue()
        child = context.Process(target=lambda: results.put(model(X).numpy()))
        child.start()
        assert_same(results.get(), expected)
        child.join()
        assert_same(model(X), expected)
    assert "closed" in repr(model.pipeline)
    assert_same(model(X), expected)


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    x = X.clone().detach()
    x.stop_gradient = False
    with prepared(Net()) as model:
        with pytest.raises(OSError, match="gradients of gradients"):
            paddle.grad(model(x).square().sum(), x, create_graph=True)
        with monkeypatch.context() as patch:  # as auto_cast does, but only on an accelerator
            patch.setattr(core._get_amp_attrs(), "_amp_level", core.AmpLevel.O1)
            with pytest.raises(errors.ConfigError, match="auto_cast"):
                model(X)
        loss = model(X).sum()
        loss.backward(retain_graph=True)
        with pytest.raises(OSError, match="second time"):
            loss.backward()
        loss = model(X).sum()
        model.head.weight.set_value(model.head.weight * 2)
        with pytest.raises(OSError, match=r"head\.weight.* has changed since the forward pass"):
            loss.backward()
        with pytest.raises(errors.ArgumentError, match="prepared already"):
            prepared(model)
        model.head = nn.Linear(8, 4)
        with pytest.raises(errors.ProgramError, match=r"head\.\w+ has changed"):
            model(X)
    with pytest.raises(errors.ConfigError, match="grad_clip"):
        prepared(Net(), clip_norm=1.0)


def test_the_bridge_loads_when_it_is_first_used():
    code = "import sys, distrt; assert 'paddle' not in sys.modules; distrt.paddle.prepare"
    subprocess.run([sys.executable, "-c", code], check=True)
