"""Fine-tune a causal language model from transformers, and save the model or its adapter.

python examples/finetune_hf.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --lora-rank 8

Each line of a .jsonl file has a "text", a "prompt" and a "completion", or a list of "messages".
Any other file is one text.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import distrt

IGNORED = -100  # a label that counts in no loss


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("data", type=Path, help="a UTF-8 text or JSON Lines file")
    parser.add_argument("--output", type=Path, default="tuned", help="default: %(default)s")
    for name, default in {"stages": 2, "steps": 20, "batch": 8, "length": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--lora-rank", type=int, help="train an adapter, not all the weights")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="for the frozen weights")
    parser.add_argument("--lr", type=float, help="default: 5e-5, or 2e-4 for an adapter")
    parser.add_argument("--checkpoint-dir", help="where to save the run, and resume it from")
    parser.add_argument("--cluster", help='a Ray address, or "inprocess"')
    options = parser.parse_args()
    if min(options.stages, options.steps, options.batch, options.length - 1) < 1:
        parser.error("expected --stages, --steps and --batch from 1 up, and --length from 2 up")
    if options.quantize and not options.lora_rank:
        parser.error("quantised weights are frozen, so --quantize needs --lora-rank")
    if options.output.is_file() or any(options.output.glob("*config.json")):
        parser.error(f"{options.output} is in use; give another --output")
    if options.lr is None:
        options.lr = 2e-4 if options.lora_rank else 5e-5
    return options


def read_records(path):
    """Each with the number of its line."""
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield 1, {"text": text}
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except ValueError as error:
            raise SystemExit(f"{path}, line {number}: expected JSON: {error}") from None


def tokenize(record, tokenizer):
    """The tokens, and their labels. A prompt is not learned."""
    if "messages" in record:
        tokens = tokenizer.apply_chat_template(record["messages"], return_dict=False)
        return tokens, tokens
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if "text" in record:
        tokens = tokenizer.encode(record["text"] + "", verbose=False) + end
        return tokens, tokens
    prompt = tokenizer.encode(record["prompt"] + "")
    completion = tokenizer.encode(record["completion"] + "", add_special_tokens=False) + end
    return prompt + completion, [IGNORED] * len(prompt) + completion


def read_tokens(path, tokenizer):
    """All the records end to end, as two arrays: tokens and labels."""
    parts = [np.zeros((2, 0), np.int64)]
    for number, record in read_records(path):
        try:
            parts.append(np.array(tokenize(record, tokenizer), np.int64))
        except (KeyError, TypeError, ValueError) as error:
            raise SystemExit(
                f'{path}, line {number}: expected a "text", a "prompt" and a "completion", '
                f'or "messages": {error}'
            ) from None
    return np.concatenate(parts, axis=1)


def batch_for(step, tokens, labels, rows, length):
    """Windows that depend only on the step, so that a resumed run goes on with the same data."""
    learned = np.flatnonzero(labels[1:] != IGNORED) + 1
    middles = np.random.default_rng(step).choice(learned, (rows, 1))
    places = np.clip(middles - length // 2, 0, len(tokens) - length) + np.arange(length)
    return {"input_ids": tokens[places], "labels": labels[places]}


def main(options):
    distrt.check_output_path(options.output)  # now, and not after the work
    lora = None
    if options.lora_rank:
        from peft import LoraConfig

        rank = options.lora_rank
        lora = LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    layer = distrt.from_pretrained(
        options.model, auto_class="AutoModelForCausalLM", lora=lora, quantize=options.quantize
    ).train()
    tokens, labels = read_tokens(options.data, AutoTokenizer.from_pretrained(options.model))
    if len(tokens) < options.length:
        raise SystemExit(f"{options.data} has {len(tokens)} tokens, fewer than --length")
    with distrt.Pipeline(
        layer,
        optimizer=distrt.optim.AdamW(layer.parameters(), lr=options.lr),
        stages=options.stages,
        cluster=options.cluster,
        checkpoint_dir=options.checkpoint_dir,
        clip_norm=1.0,
    ) as pipeline:
        print(pipeline.plan(batch_for(0, tokens, labels, options.batch, options.length)))
        for step in range(pipeline.step, options.steps):
            batch = batch_for(step, tokens, labels, options.batch, options.length)
            result = pipeline.train_step(batch)
            print(f"step {result.step}: loss {result.loss:.4f} in {result.seconds:.2f} s")
        layer.save_pretrained(options.output)
    print(f"saved the {'adapter' if lora else 'model'} in {options.output}")


if __name__ == "__main__":
    try:
        main(parse_options())
    except (distrt.DistrtError, OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"error: {error}") from None
