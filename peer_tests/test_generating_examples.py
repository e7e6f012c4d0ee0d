"""examples/chat.py and examples/reinforce.py, on a tiny model."""

import io
import re
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from peer_tests.torch_cases.tokenizers import byte_tokenizer, word_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"
NEW_TOKENS = 6


class Screen(io.StringIO):
    """Its user presses Ctrl-C when that many pieces of text have come."""

    def __init__(self, patience=None):
        super().__init__()
        self._patience, self._pieces = patience, 0

    def flush(self):
        self._pieces += not self.getvalue().endswith("> ")
        if self._pieces == self._patience:
            self._patience = None
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def module(tmp_path):
    """It is saved in `tmp_path`. Its weights are large, so that every word of a prompt matters."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=96, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    (module := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    return module


@pytest.fixture
def run(module, tmp_path, monkeypatch):
    def run(name, *flags, typed=b"", patience=None):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--cluster=inprocess", *flags])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        monkeypatch.setattr(sys, "stdout", screen := Screen(patience))
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [line.lstrip("> ") for line in screen.getvalue().splitlines()]

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield run
    signal.signal(signal.SIGINT, before)


def answer_to(module, *turns):
    """transformers' own, after the user's and the model's turns."""
    chat = [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(turns)]
    tokenizer = word_tokenizer()
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    whole = module.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokenizer.decode(whole[0, len(ids) :], skip_special_tokens=True)


def test_a_chat_remembers_what_fits_and_goes_on_after_ctrl_c(run, module):
    lines = run(
        "chat.py",
        *("--temperature=0", f"--max-new-tokens={NEW_TOKENS}", "--context=27", "--stages=2"),
        typed=b"w10 w11\n\nw20\n" + b"w30 " * 30 + b"\nw40 \xc3\n",
        patience=2,
    )
    first = " ".join(answer_to(module, "w10 w11").split()[:2])
    second = answer_to(module, "w10 w11", first, "w20")
    third = answer_to(module, "w20", second, "w40 \N{REPLACEMENT CHARACTER}")
    assert lines == [first, second, "That is too long for the model's context.", third, ""]


def test_a_character_of_several_tokens_is_printed_once_it_is_whole(capsys):
    text, tokenizer = "Grüße, 世界 🙂 .", byte_tokenizer()
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert len(tokens) == len(text.encode())
    show_answer = runpy.run_path(str(EXAMPLES / "chat.py"))["show_answer"]
    cut_off = [*tokens, tokens[2]]
    assert show_answer(((0, token) for token in cut_off), tokenizer) == text
    assert capsys.readouterr().out == text + "\n"


def test_the_reward_rises(run, tmp_path):
    word_tokenizer(letter="www").save_pretrained(tmp_path)  # of which five words are short
    lines = run("reinforce.py", "--steps=30", "--lr=1e-2")
    rewards = [float(re.search(r"reward (\S+)", line)[1]) for line in lines]
    assert len(rewards) == 30
    assert np.mean(rewards[-5:]) > 0.12 > 0.07 > rewards[0]  # chance gives 0.045
