"""Hold completions against one pass of a module of transformers, with no cache."""

import numpy as np
import torch

PROMPTS = [[5, 6, 7], list(range(3, 24))]  # tiny models have windows of 5
OPTIONS = {"max_new_tokens": 20, "temperature": 1.0, "stop": []}


def logprobs_of(module, prompt, tokens):
    """Of every word, in the place of each new token."""
    with torch.no_grad():
        logits = module.eval()(
            input_ids=torch.tensor([prompt + tokens[:-1]]), use_cache=False
        ).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1).numpy()


def assert_follow(module, completions, tolerance=1e-5):
    for one in completions:
        expected = logprobs_of(module, one.prompt_tokens, one.tokens)
        chosen = expected[range(len(one.tokens)), one.tokens]
        np.testing.assert_allclose(one.logprobs, chosen, rtol=0, atol=tolerance)
