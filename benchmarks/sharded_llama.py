"""The model and the batch of the benchmarks of sharding.

It is a random Llama with the matrices of SmolLM2-135M. That has 9 heads in 3 groups, which torch
cannot divide in two, so this has 12 narrower heads in 4 groups.
"""

import argparse
import contextlib
import tempfile

import numpy as np

import distrt

VOCABULARY, LAYERS, ROWS, LENGTH, LEARNING_RATE = 49152, 30, 4, 128, 5e-5
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, LENGTH))
BATCH = {"input_ids": IDS, "labels": IDS}


@contextlib.contextmanager
def saved_model(description):
    """Its folder and its name. The command line may ask for fewer layers."""
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--layers", type=int, default=LAYERS, help="default: %(default)s")
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=parser.parse_args().layers,
        num_attention_heads=12,
        num_key_value_heads=4,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    module = transformers.LlamaForCausalLM(config)
    name = f"A Llama of {module.num_parameters() / 1e6:.0f}M weights, {ROWS} x {LENGTH}"
    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        del module
        yield folder, name


def open_pipeline(folder, **settings):
    """Of one stage, on workers that have one thread each."""
    layer = distrt.from_pretrained(folder).train()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=LEARNING_RATE)
    return distrt.Pipeline(layer, optimizer=optimizer, stages=1, threads=1, **settings)
