"""What quantising costs SmolLM2-135M, on the English of Python's language reference."""

import math
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

import distrt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 32, 256


def main():
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = np.array(AutoTokenizer.from_pretrained(NAME).encode(text, verbose=False))
    starts = np.linspace(0, len(tokens) - LENGTH, WINDOWS, dtype=int)
    batches = tokens[starts[:, None] + np.arange(LENGTH)].reshape(-1, 2, LENGTH)
    found = {}
    for quantize in (None, "int8", "int4"):
        layer = distrt.from_pretrained(NAME, quantize=quantize)
        with distrt.no_grad():
            losses = [layer(input_ids=ids, labels=ids).loss.numpy() for ids in batches]
        found[quantize] = math.exp(np.mean(losses))
        change = found[quantize] / found[None] - 1
        print(f"{quantize or 'as stored'}: perplexity {found[quantize]:.3f}, {change:+.2%}")
    print("target: int8 within 1%")


if __name__ == "__main__":
    main()
