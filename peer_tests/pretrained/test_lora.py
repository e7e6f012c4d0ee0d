"""Adapters train as in peft, and frozen weights cost only their own bytes."""

import copy
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors import safe_open

import distrt
from distrt.errors import ArgumentError, CheckpointError
from peer_tests.torch_cases.pretrained import (
    assert_same_logits,
    assert_same_state,
    loaded,
    our_losses,
    run,
    saved,
    torch_losses,
    training,
)

CAUSAL = "AutoModelForCausalLM"
ALL_LINEAR = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def with_adapter(module, layer, folder):
    layer.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(module, folder, is_trainable=True)


def shake(layer):
    """In place of training, which takes longer."""
    random = np.random.default_rng(0)
    for one in layer.parameters().values():
        if not one.stop_gradient:
            one.set_value(one.numpy() + 0.05 * random.standard_normal(one.shape, "float32"))


def test_it_trains_as_in_peft(llama, module, batch, tmp_path):
    layer = distrt.from_pretrained(llama, lora=ALL_LINEAR)
    for name, one in layer.parameters().items():
        assert one.stop_gradient == ("lora_" not in name)
        assert one.dtype.name == ("float32" if "lora_" in name or "inv_f" in name else "bfloat16")
    theirs = with_adapter(module, layer, tmp_path / "first")
    np.testing.assert_allclose(our_losses(layer, batch), torch_losses(theirs, batch), rtol=1e-4)
    layer.save_pretrained(tmp_path / "last")
    ours = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "last", dtype=torch.float32)
    assert_same_logits(layer, ours, batch)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"use_dora": True, "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("gpt2", {"bias": "all", "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["wte", "c_fc"]}),  # which is tied to the output layer
        ("gpt2", {"modules_to_save": ["lm_head"]}),
        ("llama", {"trainable_token_indices": [3, 5]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_adapters_and_merged_models_load(name, settings, tmp_path):
    module, inputs = saved(name, tmp_path / "base")
    batch = {key: tensor.numpy() for key, tensor in inputs(2, 7).items()}
    layer = distrt.from_pretrained(tmp_path / "base", lora=peft.LoraConfig(r=4, **settings))
    shake(layer)
    theirs = with_adapter(module, layer, tmp_path / "adapter").eval()
    assert_same_logits(layer, theirs, batch)
    layer.save_pretrained(tmp_path / "merged", merge=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(run(merged, batch).logits, run(theirs, batch).logits)
    again = distrt.from_pretrained(tmp_path / "adapter").state_dict()
    for key, array in layer.state_dict().items():
        np.testing.assert_allclose(
            again[key].astype("f4"), array.astype("f4"), 0, 1e-6, err_msg=key
        )


def test_a_new_head_is_trained_and_saved_with_the_adapter(llama, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    layer = distrt.from_pretrained(llama, auto_class=kind, lora=peft.LoraConfig(), num_labels=3)
    shake(layer)
    theirs = with_adapter(kind.from_pretrained(llama, num_labels=3).float(), layer, tmp_path)
    key = "score.modules_to_save.default.weight"
    assert not layer.parameters()[key].stop_gradient
    np.testing.assert_array_equal(layer.state_dict()[key], theirs.model.state_dict()[key])


def test_an_adapter_of_another_model_is_refused(llama, tmp_path):
    distrt.from_pretrained(llama, lora=ALL_LINEAR).save_pretrained(tmp_path)
    with pytest.raises(ArgumentError, match=r"does not fit.*layers\.1"):
        distrt.from_pretrained(llama, lora=tmp_path, num_hidden_layers=1)


def test_an_adapter_never_drops_a_change_to_a_frozen_weight(llama, tmp_path):
    layer = distrt.from_pretrained(llama, lora=ALL_LINEAR, quantize="int4")
    layer.set_state_dict(layer.state_dict())
    layer.save_pretrained(tmp_path)
    layer.set_state_dict({"model.norm.weight": np.zeros(64)}, strict=False)
    with pytest.raises(ArgumentError, match=r"model\.norm\.weight.*merge=True"):
        layer.save_pretrained(tmp_path)


@pytest.mark.parametrize(("quantize", "bits", "error"), [("int8", 8.5, 0.01), ("int4", 5, 0.12)])
def test_a_quantised_model_is_the_one_with_rounded_weights(
    llama, module, batch, tmp_path, quantize, bits, error
):
    layer, key = (
        distrt.from_pretrained(llama, quantize=quantize),
        "model.layers.0.mlp.up_proj.weight",
    )
    original, rounded = module.state_dict()[key].numpy(), layer.state_dict()[key]
    assert rounded.dtype == "float32"
    assert 0 < np.linalg.norm(rounded - original) < error * np.linalg.norm(original)
    parts = [one for name, one in layer.parameters().items() if name.startswith(key)]
    assert 8 * sum(one.numpy().nbytes for one in parts) == bits * original.size
    layer.save_pretrained(tmp_path)
    assert_same_state(copy.deepcopy(layer).state_dict(), loaded(CAUSAL, tmp_path))
    assert_same_logits(layer, loaded(CAUSAL, tmp_path), batch)


def test_lora_on_int4_trains_as_on_the_rounded_weights(llama, batch, tmp_path):
    distrt.from_pretrained(llama, quantize="int4").save_pretrained(tmp_path / "rounded")
    layer = distrt.from_pretrained(llama, lora=ALL_LINEAR, quantize="int4")
    theirs = with_adapter(loaded(CAUSAL, tmp_path / "rounded"), layer, tmp_path / "adapter")
    np.testing.assert_allclose(our_losses(layer, batch), torch_losses(theirs, batch), rtol=1e-4)


def test_checkpoints_leave_frozen_weights_in_the_files_of_the_model(llama, batch, tmp_path):
    def fresh(folder, quantize="int8"):
        return distrt.from_pretrained(folder, lora=peft.LoraConfig(), quantize=quantize)

    with training(fresh(llama)) as pipeline:
        pipeline.train_step(batch)
        pipeline.save(tmp_path / "run")
        expected = pipeline.train_step(batch).loss
    files = [safe_open(path, "numpy") for path in (tmp_path / "run").glob("*.safetensors")]
    keys = [key for file in files for key in file.offset_keys() if "inv_freq" not in key]
    assert keys
    assert all("lora_" in key for key in keys)

    resharded = loaded(CAUSAL, llama).bfloat16()
    resharded.save_pretrained(tmp_path / "same")
    with training(fresh(tmp_path / "same"), stages=1) as pipeline:
        pipeline.restore(tmp_path / "run")
        assert pipeline.train_step(batch).loss == pytest.approx(expected, rel=1e-5)

    resharded.model.layers[1].mlp.up_proj.weight.data *= 1.1
    shutil.rmtree(tmp_path / "same")
    resharded.save_pretrained(tmp_path / "other")
    for other in (fresh(tmp_path / "other"), fresh(llama, "int4"), fresh(llama, None)):
        with training(other) as pipeline, pytest.raises(CheckpointError, match="other frozen"):
            pipeline.restore(tmp_path / "run")
