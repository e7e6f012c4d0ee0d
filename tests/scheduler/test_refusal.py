"""A model that does not fit is refused before any weight moves, with remedies that work."""

import re
from dataclasses import replace

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.driver.cluster import resources
from distrt.errors import DoesNotFitError
from distrt.host import usable_memory
from distrt.importers.trace import traced_model
from distrt.scheduler.choice import CallSpec, Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Costs, Device
from support.models import mlp

KIB, GIB = 2**10, 2**30


def plan(case, frozen=(), **settings):
    layer = case.layer()
    for name in frozen:
        layer.parameters()[name].stop_gradient = True
    optimizer = distrt.optim.AdamW(layer.parameters())
    with case.pipeline(layer, optimizer=optimizer, **settings) as pipeline:
        return pipeline.plan(case.inputs, case.targets)


def refusal(case, **settings):
    with pytest.raises(DoesNotFitError) as caught:
        plan(case, **settings)
    return str(caught.value)


def deep(layers, width):
    """Its weights are views of one number."""

    def model(p, x):
        for weight in p.values():
            x = ops.tanh(x @ weight)
        return x

    zeros = np.broadcast_to(np.float32(0), (width, width))
    traced = traced_model(model, {f"w{i}": zeros for i in range(layers)})
    return distrt.Layer(replace(traced, is_borrowed=False))  # or it would copy them


def test_the_advised_stages_and_memory_are_enough_and_little_less_is():
    case, limit = mlp(depth=12, width=64), 450 * KIB
    message = refusal(case, stages=2, memory_limit=limit)
    stages = int(re.search(r"stages=(\d+), if each worker has 450.0 KiB", message)[1])
    size = float(re.search(r"memory_limit='([\d.]+)KiB'", message)[1])
    assert max(plan(case, stages=stages, memory_limit=limit).peak_bytes) <= limit
    assert max(plan(case, stages=2, memory_limit=f"{size}KiB").peak_bytes) <= size * KIB
    refusal(case, stages=stages - 1, memory_limit=limit)
    refusal(case, stages=2, memory_limit=f"{size * 0.9}KiB")
    assert "smaller batch" not in message


def test_frozen_weights_need_no_gradients_or_moments():
    case, settings = mlp(depth=12, width=64), {"microbatches": 8, "memory_limit": "400KiB"}
    message = refusal(case, stages=2, **settings)
    left = float(re.search(r"Freezing them, as LoRA does, would leave ([\d.]+) KiB", message)[1])
    frozen = [name for name in case.weights if name != "fc0.b"]
    assert sum(plan(case, frozen, stages=2, **settings).peak_bytes) <= 1.1 * left * KIB


def test_activations_are_named_as_the_cause_and_so_is_the_setting_that_keeps_them_large():
    case, settings = mlp(rows=2048, depth=4, width=16), {"stages": 2, "memory_limit": "200KiB"}
    message = refusal(case, microbatches=1, **settings)
    assert "with no setting for microbatches" in message
    assert "smaller batch" in message
    assert "Freezing" not in message
    assert plan(case, **settings).microbatches > 1
    plan(mlp(rows=64, depth=4, width=16), microbatches=1, **settings)


def test_no_number_of_stages_is_advised_for_a_weight_that_no_worker_holds():
    assert "stages=" not in refusal(mlp(depth=4, width=64), stages=2, memory_limit="20KiB")


def test_a_large_model_is_refused_before_anything_is_measured():
    class Unwanted(Costs):
        def __init__(self):
            self.is_measured = True

        def of(self, device, probes):
            raise AssertionError("measured")

    layer = deep(8, 2**14)
    spec = CallSpec(layer.program(np.zeros((4, 2**14), np.float32)))
    with pytest.raises(DoesNotFitError, match=r"needs 8.0 GiB in all, and has 6.0 GiB"):
        compile_call(spec, distrt.Config(), Target([Device(memory=3 * GIB)] * 2, Unwanted()))


@pytest.mark.parametrize("stages", [None, 1, 4])
def test_workers_share_this_machine_whatever_their_number(stages):
    width = 2**14  # which makes a weight of 1 GiB
    layer, x = deep(usable_memory() // GIB + 4, width), np.zeros((4, width), np.float32)
    pipeline = stages and distrt.Pipeline(layer, stages=stages, cluster="inprocess")
    with pytest.raises(DoesNotFitError, match=r"(?s)short.*stages=\d+.*share its memory"):
        layer(x)
    if pipeline:
        assert [worker.peak_bytes for worker in pipeline.workers] == [0] * stages
        pipeline.close()


def test_a_layer_with_no_pipeline_runs_forward_where_only_its_gradients_do_not_fit(monkeypatch):
    monkeypatch.setattr("distrt.driver.cluster.inprocess.cpu_share", lambda *_, **__: 100 * KIB)
    layer, x = deep(4, 64), np.ones((2, 64), np.float32)
    y = layer(x)
    assert not y.numpy().any()
    with pytest.raises(DoesNotFitError, match="Freezing"):
        y.sum().backward()


def test_a_layer_with_no_pipeline_counts_its_optimizer(monkeypatch):
    monkeypatch.setattr("distrt.driver.cluster.inprocess.cpu_share", lambda *_, **__: 200 * KIB)
    layer, x = deep(4, 64), np.ones((2, 64), np.float32)
    layer(x).sum().backward()
    optimizer = distrt.optim.AdamW(layer.parameters())
    with pytest.raises(DoesNotFitError, match=r"optimizer state take 192.0 KiB"):
        layer(x)
    del optimizer


def test_the_driver_and_the_interpreters_come_out_of_the_machine(monkeypatch):
    monkeypatch.setattr(resources, "own_memory", lambda: 4 * GIB)
    assert resources.cpu_share(24 * GIB, 4, 4, has_driver=True) == (24 - 4 - 1.25) / 4 * GIB
    assert resources.cpu_share(24 * GIB, 4, 4, has_driver=False) == (24 - 1.25) / 4 * GIB
