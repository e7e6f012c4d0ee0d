"""What generation gets of a pretrained model: frozen weights, limits and a tokenizer."""

import copy
import json
import pickle
import shutil
import tempfile

import numpy as np
import peft
import pytest
import torch
import transformers

import distrt
from distrt.errors import ArgumentError, ModelFileError
from distrt.generation.of_transformers import vocabulary_of
from distrt.pretrained import from_config
from peer_tests.torch_cases.pretrained import assert_same_logits, assert_same_state, loaded
from peer_tests.torch_cases.tokenizers import ANSWER, BEGIN, END, USER, word_tokenizer

CHAT = [{"role": "user", "content": "w10 w11"}]


@pytest.fixture
def folder(llama, tmp_path):
    """The tiny model, with a tokenizer that begins each text with a token and has a template."""
    word_tokenizer().save_pretrained(shutil.copytree(llama, tmp_path / "model"))
    return tmp_path / "model"


def tokenizer_of(layer):
    return layer._vocabulary().tokenizer()


def test_a_frozen_model_keeps_its_stored_type_and_its_results(llama, module, batch, tmp_path):
    layer = distrt.from_pretrained(llama, frozen=True)
    for one in (layer, from_config(llama, frozen=True)):
        weights = [x for name, x in one.parameters().items() if name.endswith("weight")]
        assert {(x.dtype.name, x.stop_gradient) for x in weights} == {("bfloat16", True)}
    assert_same_logits(layer, module, batch)
    layer.save_pretrained(tmp_path)
    assert_same_state(loaded("AutoModelForCausalLM", tmp_path).state_dict(), module)


def test_an_adapter_is_frozen_too_and_brings_its_own_tokenizer(folder, tmp_path):
    lora = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"])
    adapted = peft.get_peft_model(loaded("AutoModelForCausalLM", folder), lora)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    assert tokenizer_of(distrt.from_pretrained(adapter)).encode("w10") == [BEGIN, 10]

    word_tokenizer(letter="v", template=None).save_pretrained(adapter)
    layer = distrt.from_pretrained(folder, lora=adapter, frozen=True)
    assert all(one.stop_gradient for one in layer.parameters().values())
    assert tokenizer_of(layer).encode("v10") == [BEGIN, 10]
    assert layer.tokenizer.chat_template is None  # and not the base's
    layer.save_pretrained(tmp_path / "again")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "again").decode([10]) == "v10"
    again = peft.PeftModel.from_pretrained(
        loaded("AutoModelForCausalLM", folder), tmp_path / "again"
    )
    assert_same_state(again.state_dict(), adapted)


def test_texts_and_chats_begin_with_one_special_token(folder):
    tokenizer = tokenizer_of(distrt.from_pretrained(folder))
    assert tokenizer.encode("w10 w11") == [BEGIN, 10, 11]
    assert tokenizer.encode(CHAT) == [BEGIN, USER, 10, 11, END, ANSWER]
    begun = (*CHAT, {"role": "assistant", "content": "w12"})
    assert tokenizer.encode(begun) == [BEGIN, USER, 10, 11, END, ANSWER, 12]
    assert tokenizer.decode(np.array([BEGIN, 10, 11, END])) == "w10 w11"


def test_bad_prompts_are_explained(folder):
    layer = distrt.from_pretrained(folder)
    for prompt, reason in [
        ([], "a list of messages"),
        (CHAT[0], "a list of messages"),
        (["w10"], "each message"),
        ([{"role": "user"}], "each message"),
        ([{"role": "user", "content": None}], "each message"),
        ([{"content": "w10"}], "each message"),
        ([{"role": "cook", "content": "w10"}], "refuses this chat: no such role"),
        ("w10 \udcff", "not valid text"),
    ]:
        with pytest.raises(ArgumentError, match=reason):
            tokenizer_of(layer).encode(prompt)
    layer.tokenizer.chat_template = None
    with pytest.raises(ArgumentError, match="no chat template"):
        tokenizer_of(layer).encode(CHAT)


def test_copies_have_the_tokenizer_when_the_folder_is_gone(folder):
    layer = distrt.from_pretrained(folder)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.tokenizer = word_tokenizer(letter="v")
    copies.append(pickle.loads(pickle.dumps(layer)))
    shutil.rmtree(folder)
    assert [tokenizer_of(one).decode([10]) for one in copies] == ["w10", "w10", "v10"]


def test_the_tokenizer_leaves_no_files_and_can_be_saved(folder, tmp_path, monkeypatch):
    layer = distrt.from_pretrained(folder)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    layer.tokenizer.save_pretrained(tmp_path / "saved")
    assert not list(scratch.iterdir())
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (again.encode("w10"), again.chat_template) == (
        [BEGIN, 10],
        word_tokenizer().chat_template,
    )


def test_a_missing_tokenizer_is_none_and_a_damaged_one_fails_only_when_used(folder):
    (folder / "tokenizer.json").write_text("{")
    vocabulary = distrt.from_pretrained(folder)._vocabulary()
    with pytest.raises(ModelFileError, match="cannot load the tokenizer of"):
        vocabulary.tokenizer()
    (folder / "tokenizer.json").unlink()
    layer = distrt.from_pretrained(folder)
    assert (layer.tokenizer, tokenizer_of(layer)) == (None, None)


def test_stop_tokens_are_the_generation_configs_or_else_the_configs(folder):
    path = folder / "generation_config.json"
    for written, expected in [({"eos_token_id": [5, 7]}, (5, 7)), ({"top_k": 50}, (2,))]:
        path.write_text(json.dumps(written))
        assert distrt.from_pretrained(folder)._vocabulary().stop == expected


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}


@pytest.mark.parametrize(
    ("family", "settings", "context", "stop"),
    [
        ("gpt2", {"n_positions": 40}, 40, ()),  # whose default end lies beyond 96 words
        ("mpt", {"max_seq_len": 40}, 40, ()),
        ("bloom", {}, None, (2,)),
        ("llama", {"max_position_embeddings": 40, "rope_parameters": YARN}, 160, (2,)),
    ],
)
def test_the_limits_of_several_families(family, settings, context, stop):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=96, num_hidden_layers=1, **settings
    )
    with torch.device("meta"):
        found = vocabulary_of(transformers.AutoModelForCausalLM.from_config(config))
    assert (found.size, found.context, found.stop) == (96, context, stop)
