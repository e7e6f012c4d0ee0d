"""Transformers in train mode reach the GPU's fused attention, on the stand-in for CuPy."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import distrt
from distrt.kernels.cuda import flash, products
from support import stand_in

SMALL = {"vocab_size": 67, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 128}
GEMMA = {"head_dim": 256, "num_key_value_heads": 1, "intermediate_size": 32, "use_cache": False}
# A class, its settings, and the head size and the dropout that the kernels must be given.
MODELS = {
    "gpt2": (transformers.GPT2LMHeadModel, {"use_cache": False}, 64, True),
    "bert": (transformers.BertForMaskedLM, {"intermediate_size": 32}, 64, True),
    "gemma": (transformers.GemmaForCausalLM, GEMMA, 256, False),
}


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_the_scores_stay_out_of_memory(monkeypatch, name, implementation):
    for module_name, module in stand_in.modules().items():
        monkeypatch.setitem(sys.modules, module_name, module)
    monkeypatch.setattr(products, "_weights", mock.Mock(side_effect=AssertionError("not fused")))
    monkeypatch.setattr(flash, "launch", launch := mock.Mock(wraps=flash.launch))
    kind, settings, dim, drops = MODELS[name]
    model = kind(kind.config_class(attn_implementation=implementation, **SMALL, **settings)).train()
    ids = torch.randint(SMALL["vocab_size"], (2, 12))
    lengths = torch.tensor([[12], [9]])
    batch = {"input_ids": ids, "attention_mask": (torch.arange(12) < lengths).long(), "labels": ids}

    def loss_and_norm(device, microbatches):
        how = {"cluster": "inprocess", "stages": 1, "precision": "bfloat16", "seed": 1}
        layer = distrt.from_torch(model, batch)
        with distrt.Pipeline(layer, device=device, microbatches=microbatches, **how) as pipeline:
            result = pipeline.forward_backward(batch)
        return result.loss, result.grad_norm

    np.testing.assert_allclose(loss_and_norm("gpu", 2), loss_and_norm("cpu", 1), rtol=5e-3)
    launched = {(call.args[2], call.args[1].dim, call.args[1].option) for call in launch.mock_calls}
    assert launched == {(f"flash_{one}", dim, drops) for one in ("forward", "queries", "keys")}
