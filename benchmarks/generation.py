"""Time generation with SmolLM2-135M beside llama.cpp and transformers, in tokens a second.

python benchmarks/generation.py [one] [many] [prompt] [int8] [int4] [float32] [lora] [stages]
                                [crowd]

All sides get the same prompts and choose as many greedy tokens. A time covers the whole call, with
the prompt. Sides take turns, and a ratio is the median of the turns' ratios. A peer runs in the
fastest of its forms. Every side's tokens are checked against one uncached pass in transformers.
"""

import argparse
import contextlib
import functools
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers
from generation_peers import llama_cpp_forms, transformers_forms
from ours import one_cluster
from rows import THREADS, timed_turns

import distrt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves at dawn, when the harbour is still grey and the gulls have not yet woken. "
    "It carries the post, two crates of apples and a teacher who has never seen the island. "
)
TRIALS, FAR_AHEAD = 3, 1.2  # for each form of a peer
# Of each side's tokens, the share that must be transformers' own choice after the same tokens.
AGREEMENT, ROUNDED_AGREEMENT = 0.95, 0.5


class Work(NamedTuple):
    requests: int
    prompt: int
    new: int

    @property
    def counted(self):
        return self.requests * (self.new if self.new > 1 else self.prompt)


class Contest(NamedTuple):
    title: str
    work: Work
    loading: dict  # the arguments of from_pretrained
    gguf: str | None  # llama.cpp's type of weights
    targets: dict  # by the name of the side that the pipeline is compared with


ONE, MANY, CROWD, PROMPT = Work(1, 16, 64), Work(16, 16, 64), Work(64, 16, 16), Work(1, 256, 1)
FROZEN = {"frozen": True}
LORA = {"lora": peft.LoraConfig(r=8, target_modules="all-linear")}
LLAMA_CPP, TRANSFORMERS, ONE_STAGE = "llama.cpp", "transformers", "one such stage"
PIPELINE, LAYER = "pipeline", "layer"
CONTESTS = {
    "one": Contest("One request, 16-bit", ONE, FROZEN, "F16", {LLAMA_CPP: 1, TRANSFORMERS: None}),
    "many": Contest("16 requests, 16-bit", MANY, FROZEN, "F16", {LLAMA_CPP: 1, TRANSFORMERS: 2}),
    "prompt": Contest("A prompt of 256 tokens, 16-bit", PROMPT, FROZEN, "F16", {LLAMA_CPP: 1}),
    "int8": Contest("One request, int8", ONE, {"quantize": "int8"}, "Q8_0", {LLAMA_CPP: 0.8}),
    "int4": Contest("One request, int4", ONE, {"quantize": "int4"}, "Q4_0", {LLAMA_CPP: 0.8}),
    "float32": Contest("One request, float32", ONE, {}, "F16", {LLAMA_CPP: None}),
    "lora": Contest("One request, 16-bit with LoRA", ONE, LORA, "F16", {LLAMA_CPP: None}),
    "stages": Contest("16 requests, two one-thread stages", MANY, FROZEN, None, {ONE_STAGE: 1.6}),
    "crowd": Contest("64 requests, two one-thread stages", CROWD, FROZEN, None, {ONE_STAGE: None}),
}


@functools.cache
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def prompts_for(work):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME).encode(TEXT)
    return [np.resize(np.roll(tokens, -n), work.prompt).tolist() for n in range(work.requests)]


def our_tokens(generator, prompts, count):
    return [one.tokens for one in generator.generate(prompts, max_new_tokens=count, stop=[])]


def our_sides(contest, stack):
    def pipeline(**settings):
        layer = distrt.from_pretrained(NAME, **contest.loading)
        return stack.enter_context(distrt.Pipeline(layer, **settings))

    if ONE_STAGE in contest.targets:
        small = {"threads": 1, "resources": {"CPU": 0.5}}  # so that both fit on two cores
        sides = {PIPELINE: pipeline(stages=2, **small), ONE_STAGE: pipeline(stages=1, **small)}
    else:
        sides = {PIPELINE: pipeline(stages=1, threads=THREADS)}
    if contest is CONTESTS["one"]:
        sides[LAYER] = distrt.from_pretrained(NAME, **contest.loading)
    return {name: functools.partial(our_tokens, one) for name, one in sides.items()}


def peer_forms(contest, stack):
    work, forms = contest.work, {}
    if LLAMA_CPP in contest.targets:
        opened = llama_cpp_forms(reference(), contest.gguf, work.requests, work.prompt + work.new)
        forms[LLAMA_CPP] = stack.enter_context(opened)
    if TRANSFORMERS in contest.targets:
        forms[TRANSFORMERS] = transformers_forms(reference())
    return forms


def finalists(forms, prompts, count):
    """The names of the best two in short trials, or of one that is far ahead."""
    calls = [functools.partial(form, prompts, -(-count // 4)) for form in forms.values()]
    seconds, _ = timed_turns(calls, TRIALS)
    least = dict(zip(forms, np.min(seconds, axis=1), strict=True))
    first, second = sorted(least, key=least.get)[:2]
    return [first] if least[second] > FAR_AHEAD * least[first] else [first, second]


@torch.inference_mode()
def check(side, prompts, tokens, work, least):
    if np.shape(tokens) != (work.requests, work.new):
        raise SystemExit(f"{side} gave {np.shape(tokens)} tokens for {work}")
    whole = torch.tensor(np.hstack([prompts, tokens]))
    logits = reference()(whole[:, :-1], logits_to_keep=work.new).logits
    if (share := np.mean(logits.argmax(-1).numpy() == tokens)) < least:
        raise SystemExit(f"only {share:.0%} of the tokens of {side} are transformers' choice")


def measure(contest, turns):
    """The seconds of each side's turns, and the form in which each peer ran."""
    work, prompts = contest.work, prompts_for(contest.work)
    with contextlib.ExitStack() as stack:
        entrants = {(side, ""): one for side, one in our_sides(contest, stack).items()}
        for one in entrants.values():
            one(prompts, work.new)  # which plans and compiles
        for peer, forms in peer_forms(contest, stack).items():
            entrants |= {(peer, form): forms[form] for form in finalists(forms, prompts, work.new)}
        calls = [functools.partial(one, prompts, work.new) for one in entrants.values()]
        times, results = timed_turns(calls, turns)
    seconds, chosen = {}, {}
    for (side, form), took, tokens in zip(entrants, times, results, strict=True):
        is_rounded = "quantize" in contest.loading or form == "bfloat16"
        check(side, prompts, tokens[-1], work, ROUNDED_AGREEMENT if is_rounded else AGREEMENT)
        if side not in seconds or np.median(took) < np.median(seconds[side]):
            seconds[side], chosen[side] = np.array(took), form
    return seconds, chosen


def print_rows(contest, seconds, chosen):
    rows = [(contest.title, PIPELINE, peer, target) for peer, target in contest.targets.items()]
    if LAYER in seconds:
        rows.append((f"{contest.title}, with no pipeline", LAYER, LLAMA_CPP, None))
    for title, side, peer, target in rows:
        ratio = np.median(seconds[peer] / seconds[side])
        rates = [f"{contest.work.counted / np.median(seconds[one]):,.0f}" for one in (side, peer)]
        verdict = [f"{target:.2f}", "met" if ratio >= target else "missed"] if target else ["", ""]
        against = f"{peer} {contest.gguf}" if peer == LLAMA_CPP else peer
        cells = [title, against, *rates, f"{ratio:.2f}", *verdict]
        print(f"| {' | '.join(cells)} |  {chosen[peer]}".rstrip(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"by default all of: {' '.join(CONTESTS)}")
    parser.add_argument("--turns", type=int, default=5, help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(CONTESTS):
        parser.error(f"there is no row {unknown.pop()!r}")
    if options.turns < 1:
        parser.error("expected --turns from 1 up")
    torch.set_num_threads(THREADS)
    print("| Work | Against | distrt, tokens/s | Peer, tokens/s | Ratio | Target | |")
    print("|---|---|--:|--:|--:|--:|---|")
    with one_cluster():
        for contest in map(CONTESTS.get, options.rows or CONTESTS):
            print_rows(contest, *measure(contest, options.turns))


if __name__ == "__main__":
    main()
