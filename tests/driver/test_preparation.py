"""What depends on weights alone runs once for each call, and changes no bit of any result."""

from collections import Counter

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.ir.types import BFLOAT16
from distrt.opset.elementwise import Cast
from distrt.scheduler import passes
from distrt.transforms.heads import chunks, find
from distrt.workers.binding import BoundStage
from support.gpu_models import history, language_model, text, training
from support.models import assert_same, gradients

MIXED = {"precision": "bfloat16", "device": "cpu"}
WIDTH, DEPTH = 256, 4


@pytest.fixture
def casts(monkeypatch):
    """How often a cast of each value has run."""
    counts, bind = Counter(), BoundStage._bind

    def counting(stage, operation):
        names = [value.name for value in operation.operands if isinstance(operation.op, Cast)]
        return [*bind(stage, operation), lambda: counts.update(names)]

    monkeypatch.setattr(BoundStage, "_bind", counting)
    return counts


def stop_preparing(monkeypatch):
    monkeypatch.setattr(passes, "prepare", lambda stage, wanted, statistics: stage)


def chain(dtype=np.float32):
    def forward(weights, x):
        for weight in weights.values():
            x = ops.tanh(x @ weight.astype(np.float32))
        return x

    weights = {f"w{n}": np.eye(WIDTH, dtype=dtype) for n in range(DEPTH)}
    return distrt.trace(forward, weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 1, "microbatches": 7},
        {"stages": 2, "microbatches": 3, "recompute": True},  # of two sizes
        {"workers": 2, "microbatches": 4, "schedule": "zero_bubble_v"},
    ],
    ids=str,
)
def test_each_weight_is_cast_once_a_step(casts, monkeypatch, settings):
    monkeypatch.setattr(find, "LEAST_CLASSES", 2)  # the output layer runs in chunks
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 2)
    layer = language_model(np.float32)
    with training(layer, **MIXED, **settings) as pipeline:
        for seed in range(2):
            pipeline.train_step(*text(seed))
    counts = {name: casts[name] for name in layer.parameters() if casts[name]}
    assert counts == dict.fromkeys(counts, 2)
    assert len(counts) > 12


@pytest.mark.parametrize("recompute", [False, True])
def test_every_kind_of_call_gives_the_same_bits(reaper, monkeypatch, recompute):
    def everything(death=()):
        layer = language_model(np.float32)
        start, settings = layer.state_dict(), {"cuts": ["2.scale"], "microbatches": 3}
        with training(layer, recompute=recompute, schedule="1f1b", **MIXED, **settings) as pipeline:
            trained = history(layer, pipeline)
            layer.set_state_dict({name: 2 * array for name, array in start.items()})
            paused = [layer(text(seed)[0]) for seed in range(2)]
            pipeline.forward_backward(*text(3))
            for logits in paused:
                ops.cross_entropy(logits, text()[1]).backward()
            summed = gradients(layer.parameters())
            reaper.kill_in(*death)
            losses = [pipeline.train_step(*text(seed)).loss for seed in range(2)]
            assert pipeline._session.recovery.failures == len(death)
        return trained, summed, losses, layer.state_dict()

    actual = everything(death=[30])
    stop_preparing(monkeypatch)
    assert_same(actual, everything(), 0)


def test_the_plan_holds_one_copy_for_all_micro_batches(monkeypatch):
    def kept(microbatches):
        settings = {"stages": 1, "microbatches": microbatches, "schedule": "gpipe"}
        with training(chain(), **MIXED, **settings) as pipeline:
            plan = pipeline.plan(np.ones((4, WIDTH), np.float32), np.arange(4))
        return plan.buffers[0]["activations"] // (2 * WIDTH * WIDTH)

    # With one, nothing keeps the first weight, since the input needs no gradient.
    assert (kept(1), kept(3), kept(4)) == (DEPTH - 1, DEPTH, DEPTH)
    stop_preparing(monkeypatch)
    assert kept(4) == 4 * (DEPTH - 1)


@pytest.mark.parametrize(("dtype", "copies"), [(np.float32, DEPTH), (BFLOAT16, 0), (np.float16, 0)])
def test_only_wide_frozen_weights_are_kept_in_a_second_form(dtype, copies):
    layer, x = chain(dtype), np.ones((4, WIDTH), np.float32)
    with distrt.Pipeline(layer, cluster="inprocess", stages=1, microbatches=4, **MIXED) as pipeline:
        assert pipeline.plan(x).buffers[0]["activations"] // (2 * WIDTH * WIDTH) == copies


def test_a_call_that_has_no_room_for_the_copies_casts_each_time(casts):
    layer, x = chain(), np.ones((4, WIDTH), np.float32)
    settings = {"cluster": "inprocess", "stages": 1, "microbatches": 4, **MIXED}
    with distrt.Pipeline(layer, **settings) as pipeline:
        (need,) = pipeline.plan(x).peak_bytes
        (expected,) = pipeline.map([x])
    assert casts.pop("w0") == 1
    with distrt.Pipeline(layer, memory_limit=need - WIDTH * WIDTH, **settings) as pipeline:
        assert_same(list(pipeline.map([x])), [expected], 0)
    assert casts["w0"] == 4
