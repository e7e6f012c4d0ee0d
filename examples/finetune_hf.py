"""Fine-tune a causal language model from transformers on a text file, and save the result.

python examples/finetune_hf.py distilbert/distilgpt2 book.txt --stages 2 --output tuned
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import distrt


def batches(tokens, rows, length, steps):
    """Windows of the text, at random places."""
    random = np.random.default_rng(0)
    for _ in range(steps):
        ids = tokens[random.integers(len(tokens) - length + 1, size=(rows, 1)) + np.arange(length)]
        yield {"input_ids": ids, "labels": ids}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    for name, default in {"stages": 2, "steps": 20, "batch": 8, "length": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=5e-5, help="default: %(default)s")
    parser.add_argument("--cluster", help='a Ray address, or "inprocess"')
    options = parser.parse_args()
    if min(options.stages, options.steps, options.batch, options.length - 1) < 1:
        parser.error("expected --stages, --steps and --batch from 1 up, and --length from 2 up")
    return options


def main():
    options = parse_options()
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {options.text}: {error}") from None
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --length")
    module = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    example = next(batches(tokens, options.batch, options.length, 1))
    layer = distrt.from_torch(module, example).train()
    with distrt.Pipeline(
        layer,
        loss=lambda output: output.loss,
        optimizer=distrt.optim.AdamW(layer.parameters(), lr=options.lr),
        stages=options.stages,
        cluster=options.cluster,
        clip_norm=1.0,
    ) as pipeline:
        print(pipeline.plan(example))
        for batch in batches(tokens, options.batch, options.length, options.steps):
            result = pipeline.train_step(batch)
            print(f"step {result.step}: loss {result.loss:.4f} in {result.seconds:.2f} s")

    ids = torch.from_numpy(example["input_ids"])
    with torch.no_grad():
        before = module(input_ids=ids, labels=ids).loss
        module.load_state_dict(
            {name: torch.from_numpy(w) for name, w in layer.state_dict().items()}
        )
        after = module(input_ids=ids, labels=ids).loss
    print(f"torch's loss on the first batch: {before:.4f} before, {after:.4f} after")
    if options.output:
        module.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
