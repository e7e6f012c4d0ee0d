"""Time a distilgpt2 training step on two one-thread stages, beside torch with two threads.

Both use the downloaded weights in float32, the same batch, and AdamW, fused in torch. They take
turns, so that a change in the machine's speed meets both. Without dropout their losses must agree.
Importing and planning are timed too, with the memory that they add to the driver.
"""

import argparse
import resource
import statistics
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import distrt

LEARNING_RATE = 5e-5
WARM_UP = 2


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def timed(step):
    start = time.perf_counter()
    loss = step()
    return time.perf_counter() - start, loss


def torch_stepper(module, ids):
    optimizer = torch.optim.AdamW(module.train().parameters(), lr=LEARNING_RATE, fused=True)

    def step():
        loss = module(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"batch": 8, "length": 128, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--dropout", type=float, default=0.0, help="the model's own is 0.1")
    options = parser.parse_args()

    torch.set_num_threads(2)
    rates = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], options.dropout)
    module = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **rates)
    for weight in module.parameters():
        weight.detach().sum()  # brings the memory-mapped file in, so that it counts as the module's
    weights = sum(weight.nbytes for weight in module.parameters())
    ids = np.random.default_rng(0).integers(
        module.config.vocab_size, size=(options.batch, options.length)
    )
    batch = {"input_ids": ids, "labels": ids}

    before = peak_bytes()
    importing, layer = timed(lambda: distrt.from_torch(module, batch).train())
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=LEARNING_RATE)
    with distrt.Pipeline(layer, optimizer=optimizer, stages=2, threads=1) as pipeline:
        planning, plan = timed(lambda: pipeline.plan(batch))
        planned = peak_bytes() - before
        ours = [timed(lambda: pipeline.train_step(batch).loss)]
        uploaded = peak_bytes() - before
        torch_step = torch_stepper(module, torch.from_numpy(ids))
        theirs = [timed(torch_step)]
        for _ in range(WARM_UP - 1 + options.steps):
            ours.append(timed(lambda: pipeline.train_step(batch).loss))
            theirs.append(timed(torch_step))

    if not options.dropout:
        np.testing.assert_allclose([x for _, x in ours], [x for _, x in theirs], atol=1e-2)
    our_step, their_step = (
        statistics.median(t for t, _ in run[WARM_UP:]) for run in (ours, theirs)
    )
    print(plan)
    print(f"import {importing:.1f} s + plan {planning:.1f} s = {importing + planning:.1f} s")
    print(
        f"driver's peak memory beyond the module, over the weights' {weights / 1e6:.0f} MB: "
        f"{planned / weights:.2f}x once planned, {uploaded / weights:.2f}x after a step"
    )
    print(
        f"distilgpt2 step on {options.batch} x {options.length} tokens: distrt {our_step:.3f} s, "
        f"torch {their_step:.3f} s; torch / distrt = {their_step / our_step:.2f}"
    )


if __name__ == "__main__":
    main()
