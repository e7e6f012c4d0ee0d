"""Models of transformers need no wrapper: losses and gradients are torch's, on two stages."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

import distrt
from distrt.errors import (
    BatchCoupledError,
    GradientError,
    ProgramError,
    UnsupportedOpError,
    VaryingShapeError,
)
from distrt.pretrained import from_config
from peer_tests.torch_cases.architectures import CAUSAL, OTHERS, build
from peer_tests.torch_cases.compare import assert_same_gradients, assert_same_outputs
from peer_tests.torch_cases.plain import assert_same_as_plain


def listed(file):
    lines = Path(__file__).with_name(file).read_text().splitlines()
    return {name for line in lines for name in line.partition("#")[0].split()}


REFUSED, UNSPLIT = listed("architecture_refusals.txt"), listed("architectures_unsplit.txt")


def assert_trains(module, inputs, splits=True):
    """At other sizes than the example's."""
    layer = distrt.from_torch(module.train(), inputs(rows=2, length=8))
    batch = inputs(rows=4, length=9)
    if not splits:
        with pytest.raises(BatchCoupledError):
            assert_same_gradients(layer, module, batch, stages=2, microbatches=3)
    assert_same_gradients(layer, module, batch, stages=2, microbatches=3 if splits else 1)


@pytest.mark.parametrize("name", [*CAUSAL, *OTHERS])
def test_an_architecture_trains_or_is_listed_as_refused(name, caplog):
    module, inputs = build(name)
    if name in REFUSED:
        with pytest.raises((GradientError, UnsupportedOpError, VaryingShapeError)):
            assert_trains(module, inputs)
    else:
        assert_trains(module, inputs, splits=name not in UNSPLIT)
        assert "was not compared" not in caplog.text


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("mixtral", "eager"),
        ("qwen3_moe", "batched_mm"),
        ("gpt_oss", "eager"),  # with biases, and transposed
        ("gpt_oss", "batched_mm"),
    ],
)
def test_experts_train_whichever_way_transformers_runs_them(name, way):
    module, inputs = build(name)
    module.set_experts_implementation(way)
    assert_trains(module, inputs)
    assert module.config._experts_implementation == way


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "gemma3_text", "deepseek_v3", "qwen3_next", "t5/Seq2SeqLM"]
)
def test_a_deep_model_has_the_program_of_a_plain_export(name):
    module, inputs = build(name, repeats=3)
    assert_same_as_plain(module.train(), inputs(rows=2, length=8), inputs(rows=3, length=9))


def test_a_deep_model_with_adapters_has_the_program_of_a_plain_export():
    module, inputs = build("llama", repeats=3)
    chosen = {"layers_to_transform": [1, 2, 5], "rank_pattern": {"layers.5.self_attn.q_proj": 2}}
    module = peft.get_peft_model(module, peft.LoraConfig(lora_dropout=0.1, **chosen))
    assert_same_as_plain(module.train(), inputs(rows=2, length=8))


def test_experts_of_more_than_100_gib_are_imported_and_checked(tmp_path, caplog):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 256, "vocab_size": 1000}
    transformers.MixtralConfig(**sizes, dtype="float32").save_pretrained(tmp_path)
    layer = from_config(tmp_path, auto_class="AutoModelForCausalLM")
    program = layer.program(input_ids=torch.arange(32).view(4, 8))
    assert max(value.type.nbytes for value in program.parameters) > 100 << 30
    assert "was not compared" not in caplog.text


def test_longrope_takes_its_table_by_the_length():
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0]}
    limit = {"original_max_position_embeddings": 8}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors, **limit}
    module, inputs = build("phi3", rope_parameters=rope, **limit)
    layer = distrt.from_torch(module, inputs(rows=2, length=6))
    for length in (6, 20, 8, 9):
        assert_same_outputs(layer, module, inputs(rows=2, length=length))
    assert_trains(module, inputs)


def test_dynamic_rotary_scaling_is_refused_only_where_it_depends_on_earlier_calls():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    module, inputs = build("llama", rope_parameters=rope, max_position_embeddings=12)
    assert_trains(module, inputs)
    with pytest.raises(ProgramError, match="max_seq_len_cached"):
        distrt.from_torch(module, inputs(rows=2, length=20))
