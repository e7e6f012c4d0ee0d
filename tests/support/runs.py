"""A short training run with every kind of state: moments, a tie, dropout, statistics, a warm-up."""

import numpy as np

import distrt
from distrt import ops
from support.models import normal


def model(p, ids):
    x = ops.dropout(ops.tanh(ops.embedding(ids, p["table"]) @ p["a"]), 0.25)
    x = ops.batch_norm(x @ p["b"], p["mean"], p["variance"], training=False)
    with_statistics = ops.batch_norm(p["b"], p["seen_mean"], p["seen_variance"])
    return ops.tanh(x @ with_statistics @ p["c"]) @ p["table"].T


def batch(step):
    return tuple(np.random.default_rng(step).integers(7, size=(2, 5)))


def open_run(width=4, **settings):
    weights = normal(0, table=(7, width), a=(width, width), b=(width, width), c=(width, width))
    weights |= {"mean": np.zeros(width), "seen_mean": np.zeros(width)}
    weights |= {"variance": np.ones(width), "seen_variance": np.ones(width)}
    layer = distrt.trace(model, weights)
    optimizer = distrt.optim.AdamW(layer.parameters(), lambda step: 0.01 * min(1, (step + 1) / 12))
    defaults = {"cluster": "inprocess", "microbatches": 2, "clip_norm": 0.5, "timeout": 60}
    return layer, distrt.Pipeline(
        layer, loss=ops.cross_entropy, optimizer=optimizer, **defaults | settings
    )


def train(pipeline, until):
    return [pipeline.train_step(*batch(step)).loss for step in range(pipeline.step, until)]


def undisturbed(steps, **settings):
    """The losses, and the weights at the end."""
    layer, pipeline = open_run(**settings)
    with pipeline:
        losses = train(pipeline, steps)
    return losses, layer.state_dict()
