"""save_pretrained writes what transformers loads, and harms nothing."""

import errno
import shutil

import numpy as np
import peft
import pytest
import transformers

import distrt
from distrt.errors import ArgumentError, ModelFileError
from distrt.tensor_files import Writer
from peer_tests.torch_cases.pretrained import assert_same_state, contents, loaded, training

CAUSAL = "AutoModelForCausalLM"


def changed(folder, **arguments):
    layer = distrt.from_pretrained(folder, **arguments)
    layer.set_state_dict({"model.norm.weight": np.full(64, 0.123, "float32")}, strict=False)
    return layer


def test_with_the_pipeline_open_and_closed(llama, batch, tmp_path):
    layer = distrt.from_pretrained(llama)
    with training(layer) as pipeline:
        pipeline.train_step(batch)
        layer.save_pretrained(tmp_path, max_shard_size="100KB")
        assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
        assert_same_state(layer.state_dict(), loaded(CAUSAL, tmp_path))
        pipeline.train_step(batch)
    layer.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    default = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(layer.state_dict(), default)
    assert default.lm_head.weight is default.model.embed_tokens.weight
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("w7 w9")["input_ids"] == [7, 9]


@pytest.mark.parametrize("copy", [shutil.copy, lambda source, link: link.symlink_to(source)])
def test_over_the_files_that_it_reads(llama, tmp_path, copy):
    before = contents(llama)
    for path in llama.iterdir():
        copy(path, tmp_path / path.name)
    layer, other = changed(tmp_path), distrt.from_pretrained(tmp_path)
    layer.save_pretrained(tmp_path, max_shard_size="80KB")
    assert_same_state(layer.state_dict(), loaded(CAUSAL, tmp_path))
    assert_same_state(other.state_dict(), loaded(CAUSAL, llama))
    assert contents(llama) == before


@pytest.mark.parametrize("arguments", [{"quantize": "int8"}, {"lora": peft.LoraConfig()}])
def test_never_over_frozen_weights_that_checkpoints_need(llama, arguments):
    with pytest.raises(ArgumentError, match="still needed"):
        distrt.from_pretrained(llama, **arguments).save_pretrained(llama, merge=True)


def test_never_into_the_cache_of_the_hub(llama, tmp_path):
    with pytest.raises(ArgumentError, match="still needed"):
        changed(llama).save_pretrained(tmp_path / "models--a--b" / "snapshots" / "abc")


def test_a_model_and_an_adapter_never_share_a_folder(llama, tmp_path):
    layer = distrt.from_pretrained(llama, lora=peft.LoraConfig())
    for merge in (False, True):
        layer.save_pretrained(tmp_path / str(merge), merge)
        with pytest.raises(ArgumentError, match="load the two together"):
            layer.save_pretrained(tmp_path / str(merge), not merge)


def test_a_full_disk_loses_nothing(llama, tmp_path, monkeypatch):
    distrt.from_pretrained(llama).save_pretrained(tmp_path, max_shard_size="80KB")
    before, layer, write = contents(tmp_path), changed(llama), Writer.write
    room = iter(range(12))

    def write_until_full(self, data):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "write", write_until_full)
        with pytest.raises(ModelFileError, match="No space left"):
            layer.save_pretrained(tmp_path, max_shard_size="80KB")
    assert contents(tmp_path) == before
    layer.save_pretrained(tmp_path)
    assert_same_state(layer.state_dict(), loaded(CAUSAL, tmp_path))


def test_other_files_of_the_source_stay_there(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    for name in ("train.py", "hub_token.json"):
        (source / name).write_text("private")
    distrt.from_pretrained(source).save_pretrained(tmp_path / "saved")
    assert b"private" not in contents(tmp_path / "saved").values()
