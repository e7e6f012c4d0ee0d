"""Models of transformers on text of changing length give torch's losses and gradients."""

import logging

import pytest
import torch
from numpy.testing import assert_allclose

import distrt
from peer_tests.torch_cases.architectures import build
from peer_tests.torch_cases.compare import any_loss, arrays, assert_close

NAMES = """gpt2 llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 olmo2 opt gpt_neox gptj falcon
    bloom mpt granite starcoder2 deepseek_v3 mixtral qwen3_moe gpt_oss lfm2 bert/MaskedLM
    roberta/MaskedLM distilbert/MaskedLM deberta-v2/MaskedLM modernbert/MaskedLM convbert/MaskedLM
    t5/Seq2SeqLM bart/Seq2SeqLM"""
PADDED = NAMES.split()
UNPADDED = ["mamba", "qwen3_next", "llava/ImageTextToText"]


@pytest.mark.parametrize("name", PADDED + UNPADDED)
def test_an_architecture_trains_on_any_length(name, caplog):
    module, inputs = build(name)
    layer = distrt.from_torch(module.train(), inputs(rows=4, length=41))
    settings = {"stages": 2, "microbatches": 2, "cluster": "inprocess", "loss": any_loss}
    with distrt.Pipeline(layer, **settings) as pipeline, caplog.at_level(logging.INFO, "distrt"):
        for length in (41, 42):
            pipeline.plan(arrays(inputs(rows=4, length=length)))
        for length in (27, 32):
            batch = inputs(rows=4, length=length)
            module.zero_grad()
            (expected := any_loss(module(**batch))).backward()
            loss = pipeline.forward_backward(arrays(batch)).loss
            assert_allclose(loss, expected.item(), rtol=1e-4)
            theirs = {n: p.grad for n, p in module.named_parameters() if p.grad is not None}
            scale = max(one.abs().max().item() for one in theirs.values())
            for key, weight in layer.parameters().items():
                if key in theirs:
                    ours = torch.zeros_like(theirs[key]) if weight.grad is None else weight.grad
                    assert_close(ours, theirs[key], 2e-4, key, scale)
                weight.clear_grad()
        plans = len(pipeline._session.plans._plans)
    reasons = [one.message for one in caplog.records if "plan of its own" in one.message]
    assert (plans, bool(reasons)) == ((3, False) if name in PADDED else (4, True)), reasons
