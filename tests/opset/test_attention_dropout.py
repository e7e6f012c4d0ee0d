"""Attention drops the weights that a dropout op in its place would, and stores none of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops

RANDOM = np.random.default_rng(0)
WEIGHTS = {"qkv": RANDOM.normal(size=(3, 1, 1, 4, 4)), "bias": RANDOM.normal(size=(2, 1, 1))}


def fused(p, x):
    q, k, v = (x @ p["qkv"][n] for n in range(3))
    mask = p["bias"] * ops.sin(x[:, :, None, :, 0])
    return ops.dropout(ops.attention(q, k, v, mask, causal=True, dropout=0.3), 0.2)


def in_steps(p, x):
    q, k, v = (x @ p["qkv"][n] for n in range(3))
    scores = q @ k.swapaxes(2, 3) / 2 + p["bias"] * ops.sin(x[:, :, None, :, 0])
    weights = ops.softmax(ops.where(np.tri(x.shape[2], dtype=bool), scores, -np.inf))
    # A sum in place of the second product keeps this from being recognised as attention.
    mixed = (ops.dropout(weights, 0.3)[..., None] * v[:, :, None]).sum(3)
    return ops.dropout(mixed, 0.2)


def pipeline(function, **settings):
    layer = distrt.trace(function, {name: w.astype(np.float32) for name, w in WEIGHTS.items()})
    settings = {"stages": 1, "microbatches": 1, "threads": 1} | settings
    return layer, distrt.Pipeline(layer, cluster="inprocess", loss=ops.mse_loss, **settings)


def gradients(function, x, **settings):
    layer, run = pipeline(function, **settings)
    with run:
        run.forward_backward(x, x)
        return np.concatenate([w.grad.numpy().ravel() for w in layer.parameters().values()])


@pytest.mark.parametrize(
    "settings",
    [{}, {"microbatches": 3, "stages": 2, "recompute": True}, {"microbatches": 2, "replicas": 2}],
    ids=str,
)
def test_the_same_weights_are_dropped_however_the_step_is_divided(settings):
    x = np.random.default_rng(1).standard_normal((7, 2, 37, 4), np.float32)
    assert_allclose(gradients(fused, x, **settings), gradients(in_steps, x), rtol=1e-4, atol=1e-5)


def test_nothing_is_dropped_in_eval_mode():
    x = np.random.default_rng(1).standard_normal((2, 2, 5, 4))
    layer = distrt.trace(lambda p, x: ops.attention(x, x, x * p["bias"], dropout=0.5), WEIGHTS)
    expected = ops.attention(x, x, x * WEIGHTS["bias"]).numpy()
    assert not np.allclose(layer(x).numpy(), expected)
    assert_allclose(layer.eval()(x).numpy(), expected)


def test_memory_grows_with_the_length_and_not_with_its_square():
    def attend(p, x):
        return ops.attention(*(x @ p["qkv"][n] for n in range(3)), causal=True, dropout=0.1)

    def peak(length):
        x = np.ones((2, 2, length, 4), np.float32)
        with pipeline(attend)[1] as run:
            return run.plan(x, x).peak_bytes[0]

    assert peak(640) < 12 * peak(64)
