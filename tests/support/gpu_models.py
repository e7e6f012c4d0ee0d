"""A tiny language model that needs all that links can be asked for, and a way to train it."""

import numpy as np

import distrt
from distrt import ops

VOCABULARY, LENGTH, WIDTH, BLOCKS = 11, 4, 8, 4


def _forward(params, tokens):
    first = x = ops.dropout(ops.embedding(tokens, params["table"]), 0.25)
    for block in range(BLOCKS):
        h = ops.layer_norm(x, params[f"{block}.scale"], params[f"{block}.shift"])
        h = ops.gelu(distrt.linear(h, params[f"{block}.weight"], params[f"{block}.bias"]))
        heads = h.reshape(-1, LENGTH, 2, WIDTH // 2).transpose(0, 2, 1, 3)
        mixed = ops.attention(heads, heads, heads, causal=True).transpose(0, 2, 1, 3)
        x = x + ops.dropout(mixed.reshape(x.shape), 0.25)
    return (x + first) @ params["table"].T


def language_model(dtype=np.float64):
    """With tied embeddings, dropout, and a connection that skips from its start to its end."""
    random = np.random.default_rng(0)
    shapes = {"table": (VOCABULARY, WIDTH)}
    for block in range(BLOCKS):
        shapes |= {f"{block}.{name}": (WIDTH,) for name in ("scale", "shift", "bias")}
        shapes[f"{block}.weight"] = (WIDTH, WIDTH)
    weights = {name: random.normal(0, 0.4, shape).astype(dtype) for name, shape in shapes.items()}
    return distrt.trace(_forward, weights)


def text(seed=0, rows=7):
    tokens = np.random.default_rng(seed).integers(VOCABULARY, size=(rows, LENGTH + 1))
    return tokens[:, :-1], tokens[:, 1:]


def training(layer, **settings):
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=0.01, eps=1e-4)
    settings = {"cluster": "inprocess", "clip_norm": 0.5, "timeout": 60, **settings}
    return distrt.Pipeline(layer, loss=ops.cross_entropy, optimizer=optimizer, **settings)


def history(layer, pipeline):
    """What comes of two fast steps and an eager pass, as one flat array."""
    results = [pipeline.train_step(*text(seed)) for seed in range(2)]
    tokens, labels = text(2)
    logits = layer(tokens)
    ops.cross_entropy(logits, labels).backward()
    tensors = [logits, *(t for one in layer.parameters().values() for t in (one, one.grad))]
    numbers = [(result.loss, result.grad_norm) for result in results]
    return np.concatenate([np.ravel(numbers), *(tensor.numpy().ravel() for tensor in tensors)])


def history_of(dtype=np.float64, **settings):
    layer = language_model(dtype)
    with training(layer, **settings) as pipeline:
        return history(layer, pipeline)


def unsplit_history(dtype=np.float64, **settings):
    return history_of(dtype, device="cpu", stages=1, microbatches=1, **settings)
