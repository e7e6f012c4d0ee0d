"""Time a pass over 80 lengths that a pipeline has never seen, beside one over their mean length.

The pipeline first takes steps at the mean length alone, which import the model and compile its
kernels. The pass then pays for every program and plan that the new lengths need. The mean length is
timed for ten steps before the pass, and for ten after it.
"""

import argparse
import statistics
import time

import numpy as np
from rows import row

import distrt

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
ROWS, MEAN, COUNT, WARM_UP, STEADY = 4, 128, 80, 2, 10


def batch_of(length):
    ids = np.random.default_rng(length).integers(40_000, size=(ROWS, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}


def pipeline_of(name):
    layer = distrt.from_pretrained(name).train()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=1e-5)
    return distrt.Pipeline(layer, optimizer=optimizer, stages=2)


def timed(pipeline, length):
    batch, start = batch_of(length), time.perf_counter()
    pipeline.train_step(batch)
    return time.perf_counter() - start


def contest(label):
    offsets = np.arange(1, COUNT // 2 + 1)
    lengths = np.random.default_rng(0).permutation(np.concatenate([MEAN - offsets, MEAN + offsets]))
    pipeline = pipeline_of(MODELS[label])
    try:
        for _ in range(WARM_UP):
            timed(pipeline, MEAN)
        steady = [timed(pipeline, MEAN) for _ in range(STEADY)]
        varied = [timed(pipeline, int(length)) for length in lengths]
        steady += [timed(pipeline, MEAN) for _ in range(STEADY)]
    finally:
        pipeline.close(discard=True)
    seconds = statistics.mean(varied), statistics.median(steady)
    print(row(f"{label}, {COUNT} new lengths", f"its mean length, {MEAN}", seconds, 1 / 1.3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, action="append")
    for one in parser.parse_args().model or MODELS:
        contest(one)
