"""Build an activation written in C, and fit a wave through it on a pipeline of Ray actors."""

import argparse
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import distrt
from distrt import ops

WIDTH, BATCH = 64, 256


def build_and_load():
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = Path(__file__).with_name("snake.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "snake.so")
        flags = ["-O2", "-shared", "-fPIC", "-I", distrt.get_include()]
        subprocess.run([*compiler, *flags, source, "-o", library, "-lm"], check=True)
        distrt.load_custom_operator_lib(library)  # workers get its bytes, so the file can go


def model(params, x):
    for name in ("first", "second"):
        x = distrt.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])
        x = ops.custom("snake", x, params[f"{name}.frequency"])
    return distrt.linear(x, params["head.weight"])


def initial_weights(random):
    weights = {"head.weight": np.zeros((WIDTH, 1))}
    for name, inputs in (("first", 1), ("second", WIDTH)):
        weights[f"{name}.weight"] = random.normal(0, inputs**-0.5, (inputs, WIDTH))
        weights[f"{name}.bias"] = random.normal(0, 0.5, WIDTH)
        weights[f"{name}.frequency"] = np.full(WIDTH, 2.0)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    build_and_load()
    random = np.random.default_rng(0)
    layer = distrt.trace(model, initial_weights(random))
    optimizer = distrt.optim.Adam(layer.parameters(), lr=3e-3)
    settings = {"stages": arguments.stages, "microbatches": 4, "device": "cpu"}
    with distrt.Pipeline(layer, loss=ops.mse_loss, optimizer=optimizer, **settings) as pipeline:
        for step in range(1, arguments.steps + 1):
            x = random.uniform(-3, 3, (BATCH, 1)).astype(np.float32)
            loss = pipeline.train_step(x, np.sin(4 * x)).loss
            if step in (1, arguments.steps) or step % 50 == 0:
                print(f"step {step:4}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
