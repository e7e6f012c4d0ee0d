"""`distrt plan` of a transformers model gives what a pipeline plans for the real one."""

import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import distrt
from distrt.cli import main
from distrt.pretrained.planning import is_pretrained

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 96}


def plan(*arguments):
    return CliRunner().invoke(main, ["plan", *map(str, arguments)])


def stages_in(text):
    """The lines of a plan's table."""
    return [line for line in text.splitlines() if line[:1].isdigit() and "%" in line][1:]


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_config_alone_gives_the_plan_of_a_training_step(is_adapted, tmp_path):
    config = transformers.LlamaConfig(num_hidden_layers=2, **SIZES)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(tmp_path / "whole")
    (tmp_path / "config.json").write_bytes((tmp_path / "whole/config.json").read_bytes())
    flags = ["--lora-rank", 4, "--quantize", "int4"] * is_adapted
    result = plan(tmp_path, "--input", "input_ids=4x16", "--stages", 2, "--threads", 1, *flags)

    adapted = {"lora": peft.LoraConfig(r=4, target_modules="all-linear"), "quantize": "int4"}
    layer = distrt.from_pretrained(tmp_path / "whole", **adapted if is_adapted else {}).train()
    optimizer, ids = distrt.optim.AdamW(layer.parameters()), np.ones((4, 16), np.int64)
    with distrt.Pipeline(layer, optimizer=optimizer, stages=2, threads=1, cluster="inprocess") as p:
        expected = p.plan({"input_ids": ids, "labels": ids})
    assert len(stages_in(result.stdout)) == 2, result.output
    assert stages_in(result.stdout) == stages_in(str(expected))
    assert max(sizes["outputs"] for sizes in expected.buffers) == 4  # the loss, and no logits


def test_a_model_that_is_too_large_for_this_machine_is_refused(tmp_path):
    sizes = SIZES | {"hidden_size": 2**17, "intermediate_size": 2**17, "head_dim": 32}
    transformers.LlamaConfig(num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    result = plan(tmp_path, "--input", "input_ids=2x8")
    assert result.exit_code == 1
    assert "does not fit in memory" in result.output
    assert "give --memory-limit" in result.output


def test_files_of_other_formats_are_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "export").mkdir()
    for name in ("config.json", "model.json", "model.pdiparams"):
        (tmp_path / "export" / name).touch()
    others = ["export", "export/model", "missing.onnx", "./missing", "a/b/c"]
    assert list(filter(is_pretrained, [*others, "org/Model-3.1", "gpt2"])) == [
        "org/Model-3.1",
        "gpt2",
    ]
