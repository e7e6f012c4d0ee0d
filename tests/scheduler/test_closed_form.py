"""A sharded plan's memory and traffic are the textbook's, and planning grows with the job."""

import cProfile
import pstats
import runpy
from dataclasses import replace

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.importers.trace import traced_model
from distrt.scheduler.choice import CallSpec, Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Device
from support.processes import ROOT

closed_form = runpy.run_path(str(ROOT / "benchmarks" / "closed_form.py"))
ROWS, LENGTH = 16, 64


def training_spec(model):
    """Its weights are views of one number."""
    width, inner, size = model.width, model.inner, model.width // model.heads

    def attend(p, x):
        def heads(name, count):
            return (x @ p(name)).reshape(ROWS, LENGTH, count, size).transpose(0, 2, 1, 3)

        mixed = ops.attention(*(heads(name, model.heads) for name in "qkv"), causal=True)
        return mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ p("o")

    def llama(weights, ids):
        x = ops.embedding(ids, weights["table"])
        for index in range(model.layers):

            def p(name, index=index):
                return weights[f"layers.{index}.{name}"]

            x = x + attend(p, ops.rms_norm(x, p("first")))
            h = ops.rms_norm(x, p("second"))
            x = x + (ops.silu(h @ p("gate")) * (h @ p("up"))) @ p("down")
        return ops.cross_entropy(ops.rms_norm(x, weights["norm"]) @ weights["head"], ids)

    layer = {"first": (width,), "second": (width,), "down": (inner, width)}
    layer |= dict.fromkeys("qkvo", (width, width)) | dict.fromkeys(("gate", "up"), (width, inner))
    shapes = {f"layers.{i}.{name}": one for i in range(model.layers) for name, one in layer.items()}
    shapes |= {"table": (model.vocabulary, width), "head": (width, model.vocabulary)}
    shapes["norm"] = (width,)
    traced = traced_model(llama, {n: np.broadcast_to(np.float32(0), s) for n, s in shapes.items()})
    program = distrt.Layer(replace(traced, is_borrowed=False)).program(np.ones((ROWS, LENGTH), int))
    return CallSpec(program, frozenset(shapes), frozenset([program.outputs[0].name]), moments=2)


def plan_of(spec, shards, **settings):
    mesh = {"replicas": 2, "tensor_parallel": shards, "shard_optimizer": True}
    config = distrt.Config(microbatches=4, schedule="1f1b", **mesh, **settings)
    return compile_call(spec, config, Target([Device("gpu")] * 4 * shards)).summary


def test_memory_and_traffic_agree_with_the_closed_form():
    model = closed_form["Llama"](4, width=256, inner=512, heads=8, key_heads=8, vocabulary=1024)
    plan = plan_of(training_spec(model), 4, cuts=["layers.2"])
    for name, (planned, expected) in closed_form["compare"](model, plan, LENGTH).items():
        assert planned == pytest.approx(expected, rel=0.01), name


def test_planning_grows_no_faster_than_the_shards_or_the_layers():
    def calls(layers, shards):
        spec = training_spec(closed_form["Llama"](layers, 32, 32, 16, 16, 32))
        with cProfile.Profile() as profile:
            plan_of(spec, shards, stages=2)
        return pstats.Stats(profile).total_calls

    least = calls(2, 2)
    assert calls(2, 16) < 4 * least  # since shards with equal shares have one program
    assert calls(6, 2) < 3 * 1.1 * least
