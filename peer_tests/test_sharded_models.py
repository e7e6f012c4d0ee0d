"""Models of transformers on shards, with no annotations: losses and gradients are torch's."""

from collections import Counter

import numpy as np
import peft
import pytest
import torch

import distrt
from distrt.opset.collectives import CollectiveOp
from distrt.schedule import Phase
from peer_tests.torch_cases.architectures import build
from peer_tests.torch_cases.compare import arrays, assert_same_gradients, assert_same_outputs
from peer_tests.torch_cases.pretrained import (
    assert_same_state,
    loaded,
    our_losses,
    saved,
    torch_losses,
)

FAMILIES = """llama phi3 gpt2 t5/Seq2SeqLM vit/ImageClassification mixtral qwen3 gemma2 gpt_neox opt
    bloom falcon qwen3_moe deepseek_v3 gpt_oss mamba bert/MaskedLM bart/Seq2SeqLM
    resnet/ImageClassification swin/ImageClassification whisper/SpeechSeq2Seq
    clip/ZeroShotImageClassification llava/ImageTextToText"""
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 160}  # in whole blocks of 32


@pytest.mark.parametrize("name", FAMILIES.split())
def test_a_family_matches_torch_on_two_and_three_shards(name):
    module, inputs = build(name)
    batch = inputs(rows=4, length=9)
    for settings in ({"tensor_parallel": 2, "stages": 2}, {"tensor_parallel": 3, "stages": 1}):
        layer = distrt.from_torch(module.train(), inputs(rows=2, length=8))
        assert_same_gradients(layer, module, batch, **settings)
    layer = distrt.from_torch(module.eval(), inputs(rows=2, length=8))
    with distrt.Pipeline(layer, cluster="inprocess", tensor_parallel=2):
        assert_same_outputs(layer, module, batch)


def collectives(layer, batch):
    with distrt.Pipeline(layer, cluster="inprocess", tensor_parallel=2, microbatches=1) as pipeline:
        pipeline.forward_backward(batch)
        (prepared,) = pipeline._session.plans._plans.values()
    (code,) = prepared.passes.workers[0].code.values()
    return Counter(
        (phase, one.op.name)
        for phase, operations in code.operations.items()
        for one in operations
        if isinstance(one.op, CollectiveOp)
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("llama", "phi3", "gpt2", "gpt_neox", "mixtral", "bert/MaskedLM")),
        ("vit/ImageClassification", {}),
        ("llama", {"quantize": "int4", "lora": peft.LoraConfig(r=4, target_modules=LINEARS)}),
    ],
)
def test_a_block_takes_at_most_two_all_reduces_in_each_direction(name, options, tmp_path):
    counts, depths = [], []
    for repeats in (2, 3):
        folder = tmp_path / str(repeats)
        module, inputs = saved(name, folder, repeats=repeats, **WIDE if options else {})
        layer = distrt.from_pretrained(folder, **options).train()
        counts.append(collectives(layer, arrays(inputs(4, 9))))
        depths.append(module.config.num_hidden_layers)
    added, most = counts[1] - counts[0], 2 * (depths[1] - depths[0])
    assert added.keys() == {(Phase.FORWARD, "all_reduce"), (Phase.BACKWARD, "all_reduce")}
    assert max(added.values()) <= most


@pytest.mark.parametrize("shards", [2, 3])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize(("name", "sizes"), [("llama", WIDE), ("phi3", {}), ("mixtral", WIDE)])
def test_adapters_on_stored_weights_train_as_on_one_worker(name, sizes, quantize, shards, tmp_path):
    _, inputs = saved(name, tmp_path, **sizes)
    batch, targets = arrays(inputs(4, 9)), ["q_proj", "qkv_proj", "o_proj"]

    def losses(**settings):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.1)
        layer = distrt.from_pretrained(tmp_path, lora=lora, quantize=quantize)
        return our_losses(layer.train(), batch, **settings)

    np.testing.assert_allclose(losses(tensor_parallel=shards), losses(stages=1), rtol=2e-5)


@pytest.mark.parametrize("name", ["phi3", "gpt2", "mixtral"])
def test_what_shards_have_trained_is_saved_as_torch_would_have_it(name, tmp_path):
    module, inputs = saved(name, tmp_path / "base", dtype=torch.float32)
    batch, layer = arrays(inputs(4, 9)), distrt.from_pretrained(tmp_path / "base").train()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=1e-2)
    mesh = {"stages": 1, "replicas": 2, "tensor_parallel": 2, "shard_optimizer": True}
    with distrt.Pipeline(layer, optimizer=optimizer, cluster="inprocess", **mesh) as pipeline:
        losses = [pipeline.train_step(batch).loss for _ in range(3)]
        layer.save_pretrained(tmp_path / "tuned")
    np.testing.assert_allclose(losses, torch_losses(module.train(), batch), rtol=1e-4)
    assert_same_state(layer.state_dict(), loaded(type(module), tmp_path / "tuned"))
