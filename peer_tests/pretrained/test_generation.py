"""Generation against transformers' own uncached pass. More families are in `make test-peers`."""

import numpy as np
import peft
import pytest
import torch

import distrt
from distrt.errors import ArgumentError
from peer_tests.torch_cases.generation import OPTIONS, PROMPTS, assert_follow, logprobs_of
from peer_tests.torch_cases.pretrained import saved, training


def test_generation_alternates_with_lora_on_quantised_shards(tmp_path):
    saved("mistral", tmp_path)
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    layer = distrt.from_pretrained(tmp_path, lora=lora, quantize="int8")
    with training(layer, tensor_parallel=2) as pipeline:
        with pytest.raises(ArgumentError, match="more than the model's context of 64"):
            pipeline.generate(PROMPTS, max_new_tokens=60)
        before = pipeline.generate(PROMPTS, **OPTIONS)
        ids = np.array([PROMPTS[1]] * 2)
        pipeline.train_step({"input_ids": ids, "labels": ids})
        after = pipeline.generate(PROMPTS, **OPTIONS)
        assert pipeline.generate(PROMPTS[:1], **OPTIONS) == after[:1] != before[:1]
        ids = np.array([PROMPTS[1] + after[1].tokens] * 2)
        labels = np.where(np.arange(ids.shape[1]) < len(PROMPTS[1]), -100, ids)
        loss = pipeline.train_step({"input_ids": ids, "labels": labels}).loss
    assert loss == pytest.approx(-np.mean(after[1].logprobs), abs=1e-5)


def test_a_prepared_model_generates_from_what_the_script_has_made_of_it(tmp_path):
    module, _ = saved("gpt2", tmp_path, resid_pdrop=0.5)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    settings = {"cluster": "inprocess", "stages": 2}
    model, optimizer = distrt.torch.prepare(module.train(), optimizer, **settings)
    with model.pipeline as pipeline:
        stream = pipeline.stream(PROMPTS[:1], max_new_tokens=8, stop=[])
        tokens = [next(stream)[1] for _ in range(3)]
        with torch.no_grad():
            model.transformer.wpe.weight.mul_(-9)
        tokens += [token for _, token in stream]
        completions = pipeline.generate(PROMPTS, **OPTIONS)
        assert all(part.training for part in model.modules())
    assert_follow(module, completions)
    assert tokens[3:] == logprobs_of(module, PROMPTS[0], tokens).argmax(1)[3:].tolist()
