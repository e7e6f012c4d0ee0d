"""Imported models, with the features of a pipeline all at once."""

import copy
from pathlib import Path

import numpy as np
import pytest

import distrt
from support import onnx_models
from support.models import assert_same, gradients

MULTI = Path(__file__).parents[1] / "fixtures" / "paddle" / "multi.json"
SETTINGS = [
    {"stages": 2, "replicas": 2, "schedule": "zero_bubble", "recompute": True, "microbatches": 2},
    {"workers": 1, "replicas": 3, "schedule": "zero_bubble_v"},
    {"stages": 2, "tensor_parallel": 2, "microbatches": 2},
    {"stages": 1, "tensor_parallel": 3, "replicas": 2, "shard_optimizer": True},
]


def loss(output):
    return (output * output * output).mean()


@pytest.mark.parametrize("settings", SETTINGS)
def test_an_onnx_encoder_trains_resumes_and_serves_as_in_one_process(tmp_path, settings):
    layer = onnx_models.load(onnx_models.encoder(dtype=np.float64), tmp_path)
    batch, alone = onnx_models.padded_tokens([3, 1, 5, 2, 4]), copy.deepcopy(layer)
    optimizer, its_own = (distrt.optim.SGD(one.parameters(), 0.1, 0.9) for one in (layer, alone))
    for _ in range(3):
        loss(alone(**batch)).backward()
        its_own.step()
        its_own.zero_grad()
    saving = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 2}
    with distrt.Pipeline(
        layer, loss=loss, optimizer=optimizer, cluster="inprocess", **saving, **settings
    ) as pipeline:
        for _ in range(3):
            pipeline.train_step(batch)
        pipeline.restore(tmp_path / "run")
        loss(layer(**batch)).backward()
        optimizer.step()
        batches = [batch, onnx_models.padded_tokens([2]), batch]
        for inputs, output in zip(batches, pipeline.map(batches), strict=True):
            assert_same(output.numpy(), alone(**inputs).numpy())
    assert_same(layer.state_dict(), alone.state_dict())


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_functions_of_a_layer_add_to_the_same_gradients(settings):
    def backward_through_all(layer):
        for name in layer.function_names():
            function, random = layer.function(name), np.random.default_rng(0)
            shapes = [spec.shape for spec in function._programs.source.inputs]
            outputs = function(*(random.random((5, *one[1:]), np.float32) for one in shapes))
            sum(map(loss, outputs if isinstance(outputs, tuple) else [outputs])).backward()
        return gradients(layer.parameters())

    layer = distrt.load(MULTI)
    with distrt.Pipeline(layer, cluster="inprocess", **settings):
        assert_same(backward_through_all(layer), backward_through_all(distrt.load(MULTI)), 1e-5)
