"""Time a distilgpt2 fine-tuning step on the automatic plan, beside torch with two threads.

Both use the downloaded weights in float32, the same batch, and AdamW, fused in torch. Without
dropout their losses must agree. Importing and planning are timed too, with the memory that they
add to the driver.
"""

import argparse
import resource
import time

import numpy as np
import peers
import torch
from rows import THREADS, row, take_turns, torch_stepper
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import distrt

LEARNING_RATE = 5e-5


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def use_onednn(module):
    """Weights are stored as oneDNN reads them, outputs first."""
    linear = peers.onednn_linear()
    for one in module.modules():
        if isinstance(one, Conv1D):
            one.weight.data = one.weight.data.T.contiguous()
        if isinstance(one, Conv1D | torch.nn.Linear):
            one.forward = lambda x, one=one: linear(x, one.weight, one.bias)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"batch": 4, "length": 128, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--dropout", type=float, default=0.0, help="the model's own is 0.1")
    options = parser.parse_args()

    torch.set_num_threads(THREADS)
    rates = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], options.dropout)
    module = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **rates)
    for weight in module.parameters():
        weight.detach().sum()  # brings the memory-mapped file in, so that it counts as the module's
    weights = sum(weight.nbytes for weight in module.parameters())
    ids = np.random.default_rng(0).integers(
        module.config.vocab_size, size=(options.batch, options.length)
    )
    batch, tokens = {"input_ids": ids, "labels": ids}, torch.from_numpy(ids)

    before, start = peak_bytes(), time.perf_counter()
    layer = distrt.from_torch(module, batch).train()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=LEARNING_RATE)
    with distrt.Pipeline(layer, optimizer=optimizer) as pipeline:
        print(pipeline.plan(batch))
        print(
            f"import, start and plan: {time.perf_counter() - start:.1f} s, and "
            f"{(peak_bytes() - before) / weights:.2f}x the weights in the driver's memory"
        )
        if peers.is_tuned():
            use_onednn(module)
        torch_step = torch_stepper(
            torch.optim.AdamW(module.train().parameters(), lr=LEARNING_RATE, fused=True),
            lambda: module(input_ids=tokens, labels=tokens, use_cache=False).loss,
        )
        seconds, losses = take_turns(
            lambda: pipeline.train_step(batch).loss, torch_step, options.steps
        )
    if not options.dropout:
        np.testing.assert_allclose(*losses, atol=1e-2)
    work = f"distilgpt2 fine-tuning step, batch {options.batch} x {options.length}"
    print(row(work, "torch, 2 threads", seconds, 1.15))


if __name__ == "__main__":
    main()
