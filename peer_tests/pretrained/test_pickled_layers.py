import json
import pickle
import shutil

import numpy as np
import peft
import pytest
from safetensors.numpy import save_file
from transformers import dynamic_module_utils

import distrt
from distrt.errors import ArgumentError
from peer_tests.torch_cases.pretrained import assert_same_logits, loaded
from support.elsewhere import elsewhere

LORA = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def test_another_process_trains_and_saves_without_the_files(llama, batch, tmp_path):
    def train(layer, optimizer, folder):
        settings = {"cluster": "inprocess", "stages": 2, "checkpoint_dir": folder / "run"}
        with distrt.Pipeline(layer, optimizer=optimizer, **settings) as pipeline:
            losses = [pipeline.train_step(batch).loss for _ in range(2)]
        layer.save_pretrained(folder / "model")
        return losses, sum(file.stat().st_size for file in folder.glob("run/*/*.safetensors"))

    source, sent, expected = shutil.copytree(llama, tmp_path / "source"), [], []
    for number, settings in enumerate([{}, {"lora": LORA, "quantize": "int8"}]):
        layer = distrt.from_pretrained(source, **settings)
        optimizer = distrt.optim.Adam(layer.parameters())
        if settings:  # so that one has exports and moments, and the other has not
            train(layer, optimizer, tmp_path / "before")
        sent.append(pickle.dumps((layer, optimizer, tmp_path / f"there{number}")))
        expected.append(train(layer, optimizer, tmp_path / f"here{number}"))
    shutil.rmtree(source)
    for got, wanted in zip(elsewhere(train, sent, tmp_path), expected, strict=True):
        assert got[0] == wanted[0]
        assert got[1] == pytest.approx(wanted[1], rel=0.05)  # frozen weights are still left out
    assert (tmp_path / "there0/model/tokenizer.json").exists()
    theirs = loaded("AutoModelForCausalLM", tmp_path / "there0/model")
    assert_same_logits(distrt.from_pretrained(tmp_path / "here0/model"), theirs, batch)


def test_a_copy_knows_that_a_frozen_weight_was_changed(llama, tmp_path):
    layer = distrt.from_pretrained(llama, lora=LORA)
    layer.parameters()["model.norm.weight"].set_value(np.zeros(64))
    with pytest.raises(ArgumentError, match="an adapter would lose the changes"):
        pickle.loads(pickle.dumps(layer)).save_pretrained(tmp_path)


OWN_CODE = """
import torch, transformers

class Settings(transformers.PretrainedConfig):
    model_type = "own"

class Own(transformers.PreTrainedModel):
    config_class = Settings

    def __init__(self, config):
        super().__init__(config)
        self.linear = torch.nn.Linear(2, 2, bias=False)
        self.post_init()

    def forward(self, x):
        return self.linear(x)
"""


def test_a_models_own_code_goes_along(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path / "cache")
    (tmp_path / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Settings", "AutoModel": "own.Own"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    save_file({"linear.weight": 3 * np.eye(2, dtype="float32")}, tmp_path / "model.safetensors")
    layer = distrt.from_pretrained(tmp_path, auto_class="AutoModel", trust_remote_code=True)
    sent = pickle.dumps((layer, np.ones((1, 2), "float32")))
    shutil.rmtree(tmp_path / "cache")
    assert elsewhere(lambda layer, x: layer(x).numpy().tolist(), [sent], tmp_path) == [[[3, 3]]]
