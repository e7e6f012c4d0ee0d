"""Try four learning rates at once with Ray Tune, each in a pipeline of its own.

python examples/ray_tune.py
"""

import tempfile

import numpy as np
from ray import tune

import distrt
from distrt import ops

RATES, STEPS = [0.0003, 0.003, 0.03, 3.0], 20


def make_layer():
    random = np.random.default_rng(0)
    weights = {"a": random.normal(0, 0.3, (8, 32)), "b": random.normal(0, 0.3, (32, 8))}
    return distrt.trace(lambda p, x: ops.tanh(x @ p["a"]) @ p["b"], weights)


def batch(step):
    x = np.random.default_rng(step).standard_normal((64, 8))
    return x, np.sin(x)


def train(config):
    layer = make_layer()
    optimizer = distrt.optim.Adam(layer.parameters(), lr=config["lr"])
    with distrt.Pipeline(layer, loss=ops.mse_loss, optimizer=optimizer) as pipeline:
        for step in range(STEPS):
            tune.report({"loss": pipeline.train_step(*batch(step)).loss})


def search(storage):
    # The workers get what the trial has. With {"cpu": 2, "gpu": 2} each would have a GPU.
    return tune.Tuner(
        tune.with_resources(train, {"cpu": 1}),
        param_space={"lr": tune.grid_search(RATES)},
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        best = search(folder).get_best_result("loss", "min")
        print(f"the best rate is {best.config['lr']}, with a loss of {best.metrics['loss']:.4f}")
