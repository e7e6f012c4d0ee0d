"""from_pretrained gives transformers' float32 model, or says what is wrong with the files."""

import json
import os
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import distrt
from distrt.errors import ArgumentError, ModelFileError
from peer_tests.torch_cases.pretrained import (
    assert_same_logits,
    assert_same_state,
    our_losses,
    run,
    saved,
    torch_losses,
)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_it_trains_as_in_torch(llama, module, batch):
    layer = distrt.from_pretrained(llama)
    assert not layer.training
    assert {one.dtype for one in layer.parameters().values()} == {np.dtype("float32")}
    np.testing.assert_allclose(our_losses(layer, batch), torch_losses(module, batch), rtol=1e-4)


def test_it_takes_any_inputs_of_forward(llama, module, batch):
    layer, ids = distrt.from_pretrained(llama), batch["input_ids"]
    inputs = {"input_ids": ids, "attention_mask": (ids % 5 > 0) | (np.arange(10) == 0)}
    assert_same_logits(layer, module, inputs)
    logits = layer(torch.from_numpy(ids[:1, :3]), labels=None, use_cache=False).logits
    expected = run(module, {"input_ids": ids[:1, :3]}).logits.detach()
    np.testing.assert_allclose(logits.numpy(), expected, atol=2e-5)
    with pytest.raises(ArgumentError, match=r"atention_mask.*attention_mask"):
        layer(input_ids=ids, atention_mask=ids)
    with pytest.raises(ArgumentError, match="expected a tensor for 'use_cache'"):
        layer(input_ids=ids, use_cache=True)


def test_only_headers_and_samples_are_read(tmp_path, monkeypatch):
    config = transformers.MixtralConfig(
        vocab_size=4096, hidden_size=256, intermediate_size=512, num_hidden_layers=1
    )
    transformers.MixtralForCausalLM(config).half().save_pretrained(tmp_path)
    counts, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: counts.append(call[1]) or pread(*call))
    distrt.from_pretrained(tmp_path, quantize="int4")
    assert 0 < sum(counts) < (tmp_path / "model.safetensors").stat().st_size / 50


@pytest.mark.parametrize("name", ["mixtral", "gpt2", "gpt_neox", "bert/MaskedLM"])
def test_fused_renamed_and_tied_tensors(name, tmp_path):
    module, _ = saved(name, tmp_path)
    assert_same_state(distrt.from_pretrained(tmp_path).state_dict(), module)


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_weight_that_is_stored_twice(llama, module, tmp_path, differs):
    shutil.copy(llama / "config.json", tmp_path)
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    state["lm_head.weight"][-1] += differs
    save_file(state, tmp_path / "model.safetensors")
    layer = distrt.from_pretrained(tmp_path)
    assert ("lm_head.weight" in layer.parameters()) == differs
    layer.save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert torch.equal(again.lm_head.weight, state["lm_head.weight"])


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_pickled_file(llama, module, tmp_path, is_archive):
    shutil.copy(llama / "config.json", tmp_path)
    state = module.state_dict()
    key, other = "model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight"
    state[key] = state[key].T.contiguous().T
    state[other] = state[other].repeat(1, 2)[:, 64:]
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_archive)
    assert_same_state(distrt.from_pretrained(tmp_path).state_dict(), module)


def test_another_head_starts_as_in_transformers(llama):
    arguments = {"num_labels": 3, "pad_token_id": 0}
    torch.manual_seed(1)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        llama, dtype=torch.float32, **arguments
    )
    torch.manual_seed(1)
    layer = distrt.from_pretrained(
        llama, auto_class="AutoModelForSequenceClassification", **arguments
    )
    assert_same_state(layer.state_dict(), module)


def test_a_missing_shard(folder):
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(ModelFileError, match=f"missing: {shard.name}"):
        distrt.from_pretrained(folder)


def test_a_shard_that_is_cut_short(folder):
    shard = sorted(folder.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(ModelFileError, match=shard.name):
        distrt.from_pretrained(folder)


def test_a_missing_tensor(llama, module, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    state = {n: x for shard in llama.glob("model-*") for n, x in load_file(shard).items()}
    del state["model.norm.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ModelFileError, match=r"lacks the weights 'model\.norm\.weight'"):
        distrt.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 10**9}, r"down_proj.weight' has the shape \[64, 80\] in the files"),
        ({"num_hidden_layers": 3}, r"lacks the weights 'model\.layers\.2\."),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "trust_remote_code"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised, by gptq"),
    ],
)
def test_a_config_that_cannot_be_met(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ModelFileError, match=message):
        distrt.from_pretrained(folder)


def test_code_that_the_user_trusts(folder, module, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own_llama'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_config(folder, model_type="own_llama", architectures=["Own"], auto_map=classes)
    layer = distrt.from_pretrained(folder, trust_remote_code=True)
    layer.save_pretrained(tmp_path / "saved")
    again = distrt.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert_same_state(again.state_dict(), module)


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "is neither a folder nor")],
)
def test_a_name_that_the_hub_refuses(monkeypatch, error, message):
    def refuse(*arguments, **options):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(ModelFileError, match=f"some/model {message}"):
        distrt.from_pretrained("some/model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "int3"}, "int3"),
        ({"dtype": torch.bfloat16}, "precision"),
        ({"device_map": "auto"}, "takes no device_map"),
        ({"auto_class": "AutoModelForCausalLm"}, "AutoModelForCausalLM"),
        ({"lora": {"r": 8}}, "LoraConfig"),
        ({"num_lables": 3}, "num_lables"),
    ],
)
def test_bad_arguments(llama, arguments, message):
    with pytest.raises(distrt.DistrtError, match=message):
        distrt.from_pretrained(llama, **arguments)
