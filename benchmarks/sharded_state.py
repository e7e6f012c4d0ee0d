"""The memory of each of four replicas with sharded optimizer state, and without."""

import argparse
import statistics

import numpy as np

import distrt
from distrt import ops

REPLICAS, ROWS, STEPS, TARGET, MIB = 4, 16, 5, 0.7, 2**20


def network(weights, x):
    for weight in weights.values():
        x = ops.tanh(x @ weight)
    return x


def train(width, depth, is_sharded):
    """The losses, a step's seconds, and the most bytes of any worker's process and arrays."""
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, ROWS, width), np.float32)
    weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    layer = distrt.trace(network, {f"w{number}": weight for number in range(depth)})
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=1e-5)
    settings = {"stages": 1, "replicas": REPLICAS, "shard_optimizer": is_sharded, "threads": 1}
    with distrt.Pipeline(layer, loss=ops.mse_loss, optimizer=optimizer, **settings) as pipeline:
        steps = [pipeline.train_step(x, y) for _ in range(STEPS)]
        process = max(worker.process_bytes for worker in pipeline.workers)
        arrays = max(worker.peak_bytes for worker in pipeline.workers)
        pipeline.close(discard=True)
    seconds = statistics.median(step.seconds for step in steps[2:])
    return [step.loss for step in steps], seconds, process, arrays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--depth", type=int, default=32)
    options = parser.parse_args()
    sharded, whole = (train(options.width, options.depth, choice) for choice in (True, False))
    np.testing.assert_allclose(sharded[0], whole[0], rtol=1e-4)
    print(f"{REPLICAS} replicas of {options.depth * options.width**2 / 1e6:.0f}M weights, AdamW")
    print("| The largest worker's | Sharded, MiB | Unsharded, MiB | Ratio | Target | |")
    print("|---|--:|--:|--:|--:|---|")
    for name, ours, theirs in zip(("process", "arrays"), sharded[2:], whole[2:], strict=True):
        verdict = "met" if ours < TARGET * theirs else "missed"
        sizes = f"{ours / MIB:,.0f} | {theirs / MIB:,.0f}"
        print(f"| {name} | {sizes} | {ours / theirs:.2f} | under {TARGET} | {verdict} |")
    print(f"A step takes {sharded[1] * 1e3:,.0f} ms sharded, and {whole[1] * 1e3:,.0f} ms not.")


if __name__ == "__main__":
    main()
