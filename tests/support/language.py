"""A tiny language model with every kind of attention, and its numbers from one uncached pass."""

import numpy as np

import distrt
from distrt import ops
from support.models import normal

WORDS, CONTEXT, WIDTH, HEADS, KEY_HEADS, DIM, WINDOW = 23, 96, 24, 6, 3, 4, 11
PROMPTS = [[3], [5, 6, 7, 8, 9], [*range(20), *range(17)], [7, 7], [1, 2, 3] * 6]


def weights(dtype=np.float32):
    sizes = {"gain": (WIDTH,), "q": (WIDTH, HEADS * DIM), "o": (HEADS * DIM, WIDTH)}
    sizes |= dict.fromkeys("kv", (WIDTH, KEY_HEADS * DIM))
    sizes |= {"up": (WIDTH, 48), "down": (48, WIDTH)}
    shapes = {f"b{i}.{name}": shape for i in range(2) for name, shape in sizes.items()}
    shapes |= {"table": (WORDS, WIDTH), "positions": (CONTEXT, WIDTH), "b1.sinks": (HEADS,)}
    return {name: (w / 2).astype(dtype) for name, w in normal(0, **shapes).items()}


def _rotated(x):
    """Only the first two features turn."""
    angles = (np.arange(x.shape[2])[:, None] * 0.3).astype(x.dtype)
    a, b, cos, sin = x[..., :1], x[..., 1:2], np.cos(angles), np.sin(angles)
    return ops.concat([a * cos - b * sin, b * cos + a * sin, x[..., 2:]], -1)


def _repeated(x):
    batch, heads, length, dim = x.shape
    shape = batch, heads, HEADS // heads, length, dim
    return ops.broadcast_to(x[:, :, None], shape).reshape(batch, HEADS, length, dim)


def causal(p, q, k, v):
    return ops.attention(q, k, v, causal=True)


def windowed(p, q, k, v):
    """With capped scores and sinks."""
    length = q.shape[2]
    seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-WINDOW, dtype=bool)
    scores = ops.where(seen, ops.tanh(q @ k.transpose(0, 1, 3, 2) * 0.5 / 2) * 2, -1e30)
    sinks = ops.broadcast_to(p["b1.sinks"].reshape(1, HEADS, 1, 1), (*q.shape[:3], 1))
    return ops.softmax(ops.concat([scores, sinks], -1), -1)[..., :length] @ v


def model(attentions=(causal, windowed), between=lambda x: x):
    def fn(p, ids):
        batch, length = ids.shape
        x = ops.embedding(ids, p["table"]) + p["positions"][:length]
        for i, attention in enumerate(attentions):
            h = ops.rms_norm(x, p[f"b{i}.gain"] + 1)
            heads = ((h @ p[f"b{i}.{name}"]).reshape(batch, length, -1, DIM) for name in "qkv")
            q, k, v = (one.transpose(0, 2, 1, 3) for one in heads)
            mixed = attention(p, _rotated(q), _repeated(_rotated(k)), _repeated(v))
            x = x + mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ p[f"b{i}.o"]
            h = ops.dropout(ops.silu(x @ p[f"b{i}.up"]), 0.1) @ p[f"b{i}.down"]
            x = between(x + ops.rms_norm(h, p[f"b{i}.gain"]))  # for one token, x looks like a bias
        return x @ p["table"].T

    return fn


def layer(dtype=np.float32, **parts):
    return distrt.trace(model(**parts), weights(dtype))


def pipeline(layer, **settings):
    optimizer = distrt.optim.AdamW(layer.parameters(), 0.05)
    settings = {"cluster": "inprocess", "timeout": 60, "optimizer": optimizer} | settings
    return distrt.Pipeline(layer, loss=ops.cross_entropy, **settings)


def train(pipeline):
    ids = np.random.default_rng(pipeline.step).integers(WORDS, size=(4, 9))
    return pipeline.train_step(ids[:, :-1], ids[:, 1:]).loss


def logprobs(layer, tokens):
    """After each token, of every word. The layer is left in eval mode."""
    logits = layer.eval()(np.array([tokens])).numpy()[0].astype(np.float64)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def assert_follow_the_model(layer, completions, tolerance=1e-5):
    for one in completions:
        expected = logprobs(layer, one.prompt_tokens + one.tokens)[len(one.prompt_tokens) - 1 : -1]
        chosen = expected[range(len(one.tokens)), one.tokens]
        np.testing.assert_allclose(one.logprobs, chosen, rtol=0, atol=tolerance)
