"""Imported models whose rows mix train on replicas as they do in their own frameworks."""

import copy

import numpy as np
import paddle
import pytest
import torch
import transformers
from paddle.static import InputSpec

import distrt
from peer_tests.scripts.paddle_recipes import Points, assert_runs_unchanged, classify
from peer_tests.torch_cases.compare import arrays, assert_close

MESHES = [{"replicas": 2}, {"replicas": 3, "stages": 2}, {"replicas": 2, "tensor_parallel": 2}]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_trains_as_in_torch(module, inputs, tolerance, **settings):
    """Two steps give the same losses, weights and statistics, and every input is divided."""
    peer = copy.deepcopy(module)
    peer_optimizer = torch.optim.SGD(peer.parameters(), 0.05)
    layer = distrt.from_torch(module, inputs).train()
    optimizer = distrt.optim.SGD(layer.parameters(), 0.05)
    settings = {"stages": 1, "cluster": "inprocess", "optimizer": optimizer, **settings}
    with distrt.Pipeline(layer, **settings) as pipeline:
        for _ in range(2):
            peer_optimizer.zero_grad()
            (expected := peer(**inputs).loss).backward()
            peer_optimizer.step()
            loss = pipeline.train_step(arrays(inputs)).loss
            assert loss == pytest.approx(expected.item(), tolerance)
        plan = pipeline.plan(arrays(inputs))
    assert plan.replicas == settings["replicas"]
    assert set(plan.batch_axes.values()) == {0}
    state = layer.state_dict()
    for name, tensor in peer.state_dict().items():
        assert_close(torch.tensor(np.array(state[name])), tensor, tolerance, name, scale=1)


@pytest.mark.parametrize("settings", MESHES, ids=str)
def test_a_torch_resnet(settings):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type="basic", num_labels=3
    )
    module = transformers.ResNetForImageClassification(config).double().train()
    inputs = {"pixel_values": torch.randn(7, 3, 20, 20).double(), "labels": torch.arange(7) % 3}
    assert_trains_as_in_torch(module, inputs, 1e-9, **settings)


@pytest.mark.parametrize("settings", MESHES, ids=str)
@pytest.mark.parametrize("rows", [5, 8])  # the second is also the text's length
def test_clip(rows, settings):
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
        projection_dim=12,
    )
    inputs = {
        "input_ids": torch.randint(30, (rows, 8)),
        "attention_mask": torch.ones(rows, 8, dtype=torch.int64),
        "pixel_values": torch.randn(rows, 3, 8, 8).double(),
        "return_loss": True,
    }
    module = transformers.CLIPModel(config).double().train()
    assert_trains_as_in_torch(module, inputs, 1e-9, **settings)


def test_a_paddle_resnet():
    images = Points(14, (3, 32, 32), "float64")
    assert_runs_unchanged(
        lambda layer, line: classify(layer, line, images, rate=0.01),
        lambda: paddle.vision.models.resnet18(num_classes=3).to(dtype="float64"),
        [InputSpec([None, 3, 32, 32], "float64")],
        tolerance=1e-6,
        stages=1,
        replicas=2,
    )
