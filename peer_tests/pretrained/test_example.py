"""examples/finetune_hf.py writes what transformers or peft loads."""

import json
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import distrt

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_hf.py"
WORDS = " ".join(f"w{number}" for number in range(10, 30))


@pytest.fixture
def finetune(llama, tmp_path, monkeypatch):
    def run(name, data, *flags):
        (tmp_path / name).write_bytes(data.encode())
        small = ["--steps=6", "--length=12", "--batch=4", "--lr=1e-2", "--cluster=inprocess"]
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["", str(llama), name, *small, *flags])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return tmp_path / "tuned"

    return run


def loss_of(module, folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(WORDS, return_tensors="pt").input_ids
    return module(input_ids=ids, labels=ids).loss.item()


def test_a_model_from_a_text(finetune, module):
    folder = finetune("book.txt", WORDS)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert loss_of(tuned, folder) < loss_of(module, folder) - 1


def test_an_adapter_from_json_lines_as_windows_saves_them(finetune, module):
    records = [{"text": WORDS}, {"prompt": WORDS[:7], "completion": WORDS[7:]}]
    data = "\ufeff" + "".join(json.dumps(record) + "\r\n\r\n" for record in records)
    folder = finetune("DATA.JSONL", data, "--lora-rank=4", "--quantize=int8")
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert loss_of(tuned, folder) < loss_of(module, folder) - 1


@pytest.mark.parametrize("line", ["{'text': 1}", '{"text": null}', '{"words": "w1"}', "[1]"])
def test_a_bad_line_is_named(finetune, line):
    with pytest.raises(SystemExit, match=r"data\.jsonl, line 2: expected"):
        finetune("data.jsonl", f'{{"text": "w1"}}\n{line}\n')


def test_a_job_is_refused_its_relative_output_before_it_trains(llama, tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0a").mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setattr(sys, "argv", ["", str(llama), "unread.txt"])
    with pytest.raises(SystemExit, match="tuned lies in Ray's scratch copy"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    with pytest.raises(distrt.errors.ConfigError, match="scratch copy"):
        distrt.from_pretrained(llama).save_pretrained("tuned")
