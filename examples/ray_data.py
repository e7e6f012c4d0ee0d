"""Train on batches that Ray Data prepares on the same cluster, and then predict.

python examples/ray_data.py
"""

import numpy as np
import ray

import distrt
from distrt import ops


def make_layer():
    random = np.random.default_rng(0)
    weights = {"a": random.normal(0, 0.3, (8, 32)), "b": random.normal(0, 0.3, (32, 8))}
    return distrt.trace(lambda p, x: ops.tanh(x @ p["a"]) @ p["b"], weights)


def prepare(rows):
    x = np.cos(rows["id"][:, None] * np.arange(1, 9))
    return {"x": x, "y": np.sin(x)}


def train_and_predict(dataset):
    layer = make_layer()
    optimizer = distrt.optim.Adam(layer.parameters(), lr=0.01)
    # With no `stages`, the pipeline leaves Ray Data a CPU, and then all that its plan leaves idle.
    with distrt.Pipeline(layer, loss=ops.mse_loss, optimizer=optimizer) as pipeline:
        batches = dataset.iter_batches(batch_size=64)
        losses = [pipeline.train_step(batch["x"], batch["y"]).loss for batch in batches]
        inputs = dataset.select_columns(["x"]).iter_batches(batch_size=64)
        return losses, np.concatenate([output.numpy() for output in pipeline.map(inputs)])


if __name__ == "__main__":
    losses, outputs = train_and_predict(ray.data.range(1000).map_batches(prepare))
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}; {len(outputs)} rows predicted")
