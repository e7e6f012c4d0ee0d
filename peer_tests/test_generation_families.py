"""Tiny models of transformers generate what one uncached pass of theirs expects, or are refused."""

import numpy as np
import peft
import pytest
import torch

import distrt
from distrt.errors import GenerationError
from peer_tests.torch_cases.architectures import build
from peer_tests.torch_cases.generation import OPTIONS, PROMPTS, assert_follow
from peer_tests.torch_cases.pretrained import saved

FAMILIES = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj
    opt falcon gpt_bigcode starcoder2 olmo2 cohere2 stablelm mixtral qwen3_moe gpt_oss deepseek_v3
    granite_swa llama4_text"""


def sharpened(name, folder, **settings):
    """With its first, tiny weights a model attends evenly, and a wrong position would not show."""
    module, _ = build(name, **settings)
    with torch.no_grad():
        for one in module.parameters():
            one.add_(torch.randn_like(one), alpha=0.15)
    module.save_pretrained(folder)
    return module


@pytest.mark.parametrize("name", FAMILIES.split())
def test_a_family_follows_transformers_past_its_windows_on_any_cut(name, tmp_path):
    module, layer = sharpened(name, tmp_path), distrt.from_pretrained(tmp_path)
    alone = [layer.generate([prompt], **OPTIONS)[0] for prompt in PROMPTS]
    assert_follow(module, alone, 2e-4)
    with distrt.Pipeline(layer, stages=3, cluster="inprocess") as pipeline:
        assert pipeline.generate(PROMPTS * 9, **OPTIONS) == alone * 9


@pytest.mark.parametrize("name", ["llama", "gpt2", "falcon", "mixtral", "gpt_oss"])
def test_shards_generate_what_transformers_expects(name, tmp_path):
    module, layer = sharpened(name, tmp_path), distrt.from_pretrained(tmp_path)
    with distrt.Pipeline(layer, stages=2, tensor_parallel=2, cluster="inprocess") as pipeline:
        together = pipeline.generate(PROMPTS, **OPTIONS)
        assert pipeline.generate(PROMPTS[:1], **OPTIONS) == together[:1]
    assert_follow(module, together, 2e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_log_probabilities_are_those_of_training(name, quantize, tmp_path):
    saved(name, tmp_path)
    targets = ["c_attn"] if name == "gpt2" else ["q_proj", "v_proj"]
    lora = peft.LoraConfig(r=4, target_modules=targets, fan_in_fan_out=name == "gpt2")
    layer = distrt.from_pretrained(tmp_path, lora=lora, quantize=quantize).train()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=0.05)
    with distrt.Pipeline(layer, optimizer=optimizer, stages=2, cluster="inprocess") as pipeline:
        losses = []
        for _ in range(2):
            (one,) = pipeline.generate(PROMPTS[:1], **OPTIONS)
            ids = np.array([one.prompt_tokens + one.tokens])
            labels = np.where(np.arange(ids.shape[1]) < len(PROMPTS[0]), -100, ids)
            losses.append(pipeline.train_step({"input_ids": ids, "labels": labels}).loss)
            assert losses[-1] == pytest.approx(-np.mean(one.logprobs), abs=1e-5)
    assert losses[0] != losses[1]


def test_a_window_far_longer_than_any_traced_prompt_is_kept(tmp_path):
    module = sharpened("mistral", tmp_path, sliding_window=1100, max_position_embeddings=4096)
    layer, random = distrt.from_pretrained(tmp_path), np.random.default_rng(0)
    for length in (10, 1090, 2500):
        assert_follow(
            module, layer.generate(random.integers(90, size=(1, length)), **OPTIONS), 2e-4
        )


def test_rotary_tables_that_change_with_the_length_serve_up_to_it(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 32}
    module, layer = sharpened("phi3", tmp_path, **settings), distrt.from_pretrained(tmp_path)
    assert_follow(module, layer.generate(PROMPTS[:1], **OPTIONS), 2e-4)
    with pytest.raises(GenerationError, match="computes something else in a sequence of 40"):
        layer.generate(PROMPTS[1:], **OPTIONS)


def test_a_module_and_its_exported_file_generate_too(tmp_path):
    module, ids = sharpened("llama", tmp_path).eval(), torch.ones(2, 5, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": ids.clone(), "use_cache": False}
    assert_follow(module, distrt.from_torch(module, inputs).generate(PROMPTS, **OPTIONS), 2e-4)

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask, use_cache=False).logits

    axes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 2
    exported = torch.export.export(Logits().eval(), (ids, ids.clone()), dynamic_shapes=axes)
    torch.export.save(exported, tmp_path / "model.pt2")
    torch.onnx.export(exported, f=tmp_path / "model.onnx")
    for file in ("model.pt2", "model.onnx"):
        assert_follow(module, distrt.load(tmp_path / file).generate(PROMPTS, **OPTIONS), 2e-4)


def test_a_paddle_layer_generates_too():
    paddle = pytest.importorskip("paddle")

    class Decoder(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.places = paddle.nn.Embedding(99, 16), paddle.nn.Embedding(64, 16)
            self.block = paddle.nn.TransformerEncoderLayer(16, 4, 32)
            self.head = paddle.nn.Linear(16, 99)

        def forward(self, ids):
            places = paddle.arange(ids.shape[1])
            mask = paddle.where(places <= places[:, None], 0.0, -1e4).astype("float32")
            return self.head(self.block(self.words(ids) + self.places(places), mask))

    paddle.seed(0)
    source = Decoder()
    layer = distrt.from_paddle(source, [paddle.static.InputSpec([None, None], "int64")])
    (one,) = layer.generate(PROMPTS[:1], **OPTIONS)
    source.eval()
    logits = source(paddle.to_tensor([PROMPTS[0] + one.tokens[:-1]]))[0, len(PROMPTS[0]) - 1 :]
    expected = paddle.nn.functional.log_softmax(logits).numpy()[range(20), one.tokens]
    np.testing.assert_allclose(one.logprobs, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bloom", "transformer.h.0.self_attention"),
        ("mpt", "as ALiBi does"),
        ("bert", "lets a token see later ones"),
        ("mamba", "conv at backbone.layers.0.mixer .* mixes tokens"),
        ("deepseek_v32", "depends on the tokens"),
        ("t5/Seq2SeqLM", "an encoder and a decoder"),
    ],
)
def test_a_family_that_needs_more_than_a_cache_is_refused_by_name(name, message, tmp_path):
    saved(name, tmp_path)
    with pytest.raises(GenerationError, match=message):
        distrt.from_pretrained(tmp_path).generate(PROMPTS, **OPTIONS)
