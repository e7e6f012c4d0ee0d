"""Real models give transformers' greedy text, wherever they are cut."""

import pytest
import torch
import transformers

import distrt

NEW_TOKENS = 40
TEXTS = ["The capital of France is", "Grüße aus Köln! def fibonacci(n):", "One, two, three, " * 40]
CHATS = [[{"role": "user", "content": one}] for one in ("What is 2 + 2?", "Describe the moon.")]
PROMPTS = {"HuggingFaceTB/SmolLM2-135M-Instruct": TEXTS + CHATS, "openai-community/gpt2": TEXTS}


@pytest.fixture(scope="module", params=PROMPTS)
def case(request):
    """A layer, its prompts, and the text that transformers gives for each of them alone."""
    name = request.param
    theirs = transformers.pipeline("text-generation", name, dtype=torch.float32, device="cpu")
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "return_full_text": False}
    expected = [theirs(prompt, **settings)[0]["generated_text"] for prompt in PROMPTS[name]]
    return distrt.from_pretrained(name, frozen=True), PROMPTS[name], expected


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_the_text_is_transformers(case, stages):
    layer, prompts, expected = case
    with distrt.Pipeline(layer, stages=stages, cluster="inprocess") as pipeline:
        completions = pipeline.generate(prompts, max_new_tokens=NEW_TOKENS)
        assert sum(len(worker.stages) for worker in pipeline.workers) == stages
    assert [one.text for one in completions] == expected
