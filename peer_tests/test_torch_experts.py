"""Each of transformers' ways to run experts trains as in torch, in micro-batches."""

import pytest
import torch
import transformers

import distrt
from peer_tests.torch_cases.compare import assert_same_gradients

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "num_experts_per_tok": 2,
}
KINDS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},  # with biases, and transposed
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        ("mixtral", "eager"),
        ("qwen3_moe", "batched_mm"),
        ("deepseek_v3", "grouped_mm"),
        *(("gpt_oss", way) for way in ("eager", "batched_mm", "grouped_mm")),
    ],
)
def test_experts_train_in_microbatches(kind, way):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    module = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=way)
    tokens = torch.randint(1, 50, (5, 6))
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    layer = distrt.from_torch(module, inputs)
    assert module.config._experts_implementation == way
    assert_same_gradients(layer, module, inputs, stages=2, microbatches=3)
