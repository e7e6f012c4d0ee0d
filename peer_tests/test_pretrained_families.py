"""Every architecture comes out of its files, and goes back, as by transformers' own methods."""

import numpy as np
import pytest
import torch
from safetensors import safe_open

import distrt
from distrt.pretrained.lazy import Lazy
from peer_tests.torch_cases.architectures import CAUSAL, OTHERS
from peer_tests.torch_cases.compare import assert_same_gradients
from peer_tests.torch_cases.pretrained import assert_same_state, loaded, saved

TRAINED = """llama qwen2 qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox opt bloom falcon mixtral
    qwen3_moe deepseek_v3 gpt_oss olmoe mamba bert/MaskedLM t5/Seq2SeqLM bart/Seq2SeqLM
    vit/ImageClassification resnet/ImageClassification whisper/SpeechSeq2Seq
    llava/ImageTextToText"""

# Their initialisation touches a matrix even when it has been loaded.
READ_BY_THEIR_CODE = ("youtu", "wav2vec2", "wavlm", "hubert")


def keys_in(folder):
    return {key for file in folder.glob("*.safetensors") for key in safe_open(file, "pt").keys()}  # noqa: SIM118


@pytest.mark.parametrize("name", [name for name in (*CAUSAL, *OTHERS) if name != "gemma3n"])
def test_weights_and_buffers_are_those_of_ordinary_loading(name, tmp_path, monkeypatch):
    module, _ = saved(name, tmp_path / "base")
    read, values = [], Lazy.values
    monkeypatch.setattr(Lazy, "values", lambda self: read.append(self.shape) or values(self))
    layer = distrt.from_pretrained(tmp_path / "base")
    matrices = {weight.shape for weight in module.parameters() if weight.squeeze().ndim > 1}
    assert matrices.isdisjoint(read) or name.partition("/")[0] in READ_BY_THEIR_CODE
    assert_same_state(layer.state_dict(), module)
    for key, buffer in module.named_buffers():
        expected = torch.view_as_real(buffer) if buffer.is_complex() else buffer
        actual = layer.parameters()[key].numpy()
        np.testing.assert_array_equal(actual.astype(float), expected.double(), key)

    layer.save_pretrained(tmp_path / "again", max_shard_size="30KB")
    assert keys_in(tmp_path / "again") == keys_in(tmp_path / "base")
    assert_same_state(layer.state_dict(), loaded(type(module), tmp_path / "again"))


@pytest.mark.parametrize("name", TRAINED.split())
def test_it_trains_with_no_example(name, tmp_path):
    module, inputs = saved(name, tmp_path)
    layer = distrt.from_pretrained(tmp_path).train()
    count = 1 if name.startswith("resnet") else 2
    assert_same_gradients(layer, module.train(), inputs(4, 9), stages=2, microbatches=count)
