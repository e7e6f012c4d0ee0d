"""Teach a language model to use short words, by reinforcement learning.

python examples/reinforce.py

Each step samples several answers to a few questions, and makes those likelier that beat the others
in their group (Shao et al. 2024). One pipeline does both, on one copy of the weights.
"""

import argparse
import re
import time

import numpy as np
import peft
import torch

import distrt
from distrt import ops

THINGS = ["the moon", "a violin", "honey", "a volcano", "chess", "a river", "tea", "a bicycle"]
THINGS += ["the sun", "a library", "snow", "a tiger", "bread", "a bridge", "gold", "the wind"]
QUESTIONS, GROUP, NEW_TOKENS, LETTERS = 2, 8, 20, 4
IGNORED = -100  # a label that counts in no loss


def chat_about(thing):
    return [
        {"role": "system", "content": "Explain it simply."},
        {"role": "user", "content": f"What is {thing}?"},
    ]


def reward(completion):
    """The share of the tokens that went to short words. Repeating a word earns nothing."""
    words = set(re.findall(r"\w+", completion.text.lower()))
    return sum(len(word) <= LETTERS for word in words) / NEW_TOKENS


def policy_loss(output, labels, advantages):
    surprise = ops.cross_entropy(output.logits, labels, reduction="none")
    return (surprise.sum(1) * advantages).mean()


def as_batch(completions, length):
    """A label is the next token, if the model chose it. No token sees the padding after it."""
    ids = np.zeros((len(completions), length), np.int64)
    labels = np.full_like(ids, IGNORED)
    for row, one in enumerate(completions):
        tokens = one.prompt_tokens + one.tokens[:-1]
        ids[row, : len(tokens)] = tokens
        labels[row, len(one.prompt_tokens) - 1 : len(tokens)] = one.tokens
    return ids, labels


def main(options):
    start, random = time.monotonic(), np.random.default_rng(0)
    torch.manual_seed(0)  # for the adapter's first weights
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    layer = distrt.from_pretrained(options.model, lora=lora)  # in eval mode, as it generates
    chats = [chat_about(thing) for thing in THINGS]
    prompts = layer.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    length = max(map(len, prompts)) + NEW_TOKENS - 1  # the same for all steps, which share a plan
    with distrt.Pipeline(
        layer,
        loss=policy_loss,
        optimizer=distrt.optim.Adam(layer.parameters(), lr=options.lr),
        clip_norm=1.0,
        stages=options.stages,
        cluster=options.cluster,
    ) as pipeline:
        for step in range(1, options.steps + 1):
            asked = random.choice(len(prompts), QUESTIONS, replace=False).repeat(GROUP)
            completions = pipeline.generate(
                [prompts[number] for number in asked],
                max_new_tokens=NEW_TOKENS,
                temperature=1.0,
                seed=random.integers(2**32, size=len(asked)),  # or a group would be all alike
            )
            rewards = np.reshape([reward(one) for one in completions], (QUESTIONS, GROUP))
            advantages = (rewards - rewards.mean(1, keepdims=True)).astype(np.float32)
            ids, labels = as_batch(completions, length)
            pipeline.train_step({"input_ids": ids}, (labels, advantages.ravel()))
            print(
                f"step {step:2}, {time.monotonic() - start:3.0f} s: reward {rewards.mean():.2f} "
                f"{'#' * round(20 * rewards.mean()):20} {completions[0].text!r:.70}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or folder")
    add("--steps", type=int, default=30, help="default: %(default)s")
    add("--lr", type=float, default=5e-4, help="default: %(default)s")
    add("--stages", type=int, default=2, help="default: %(default)s")
    add("--cluster", help='a Ray address, or "inprocess"')
    try:
        main(parser.parse_args())
    except distrt.DistrtError as error:
        raise SystemExit(f"error: {error}") from None
