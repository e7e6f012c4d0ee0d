"""Time fine-tuning steps of SmolLM2-135M on the automatic plan, beside torch and peft.

Both sides compute in float32 with the same batch and AdamW, fused in torch, and their losses must
agree. The adapter has rank 8 on every linear layer, and starts from the same weights.
"""

import tempfile

import numpy as np
import peers
import peft
import torch
from distilgpt2 import use_onednn
from rows import THREADS, row, take_turns, torch_stepper
from transformers import AutoModelForCausalLM

import distrt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH, TURNS, LEARNING_RATE = 4, 128, 5, 5e-5


def contest(work, lora, target):
    layer = distrt.from_pretrained(NAME, lora=lora).train()
    module = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    if lora:
        with tempfile.TemporaryDirectory() as folder:
            layer.save_pretrained(folder)
            module = peft.PeftModel.from_pretrained(module, folder, is_trainable=True)
    if peers.is_tuned():
        use_onednn(module)
    ids = np.random.default_rng(0).integers(module.config.vocab_size, size=(ROWS, LENGTH))
    batch, tokens = {"input_ids": ids, "labels": ids}, torch.from_numpy(ids)
    trained = [weight for weight in module.train().parameters() if weight.requires_grad]
    torch_step = torch_stepper(
        torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True),
        lambda: module(input_ids=tokens, labels=tokens, use_cache=False).loss,
    )
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=LEARNING_RATE)
    with distrt.Pipeline(layer, optimizer=optimizer, replicas="auto") as pipeline:
        print(pipeline.plan(batch))
        seconds, losses = take_turns(lambda: pipeline.train_step(batch).loss, torch_step, TURNS)
    np.testing.assert_allclose(*losses, atol=1e-2)
    against = "torch with peft, 2 threads" if lora else "torch, 2 threads"
    print(row(f"SmolLM2-135M, {work}, {ROWS} x {LENGTH}", against, seconds, target))


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    contest("all weights", None, 1.25)
    contest("LoRA", peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"), 1.4)
