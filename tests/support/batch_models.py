"""Models whose batch is not simply the first axis of every input that is as long."""

import numpy as np

from distrt import ops
from distrt.importers.torch.converters.indexing import _masked_scatter
from distrt.opset.norms import BatchNorm
from support.models import Case, normal

WIDTH = 4


def case_of(fn, inputs, targets, loss=ops.mse_loss, **more_weights):
    """`inputs` and `targets` are arrays, or the shapes of random ones."""
    random = np.random.default_rng(1)
    arrays = [
        tuple(random.normal(size=one) if isinstance(one, tuple) else one for one in given)
        for given in (inputs, targets)
    ]
    weights = normal(0, a=(WIDTH, WIDTH), b=(WIDTH, WIDTH), **more_weights)
    return Case(fn, weights, *arrays, loss)


def normalise(x):
    return BatchNorm(tuple(range(x.ndim - 1)), 1e-5)(x)


def sequence_first(rows=4, length=4, mix=lambda h: h):
    def fn(p, x):
        return mix(ops.recurrence("tanh", x, p["a"], p["b"])[0]) @ p["b"]

    return case_of(fn, [(length, rows, WIDTH)], [(length, rows, WIDTH)])


def layers_first(rows=2):
    def fn(p, state, x):
        h = x.transpose(1, 0, 2)
        for layer in range(2):
            h = ops.recurrence("tanh", h, p["a"], p["b"], h0=state[layer])[0]
        return h[-1]

    return case_of(fn, [(2, rows, WIDTH), (rows, 3, WIDTH)], [(rows, WIDTH)])


def square_mask(rows=4):
    def fn(p, mask, places, x):
        h = x @ p["a"] + ops.embedding(places, p["table"])
        return ops.softmax(h @ h.transpose(0, 2, 1) + mask, -1) @ ops.tanh(x @ p["b"])

    rows = (rows, 4, WIDTH)
    return case_of(fn, [(4, 4), np.arange(4), rows], [rows], table=(4, WIDTH))


def class_weights():
    def loss(logits, labels, weights):
        each = ops.take(weights, labels, 0)
        smooth = (ops.log_softmax(logits, -1) * weights).sum()
        return ((ops.cross_entropy(logits, labels, reduction="none") * each).sum() - smooth) / (
            each.sum()
        )

    targets = np.array([0, 3, 3, 1]), np.array([0.5, 1.0, 2.0, 4.0])
    return case_of(lambda p, x: ops.tanh(x @ p["a"]) @ p["b"], [(4, WIDTH)], targets, loss)


def two_towers():
    def fn(p, real, fake):
        return ops.tanh(real @ p["a"]), ops.tanh(fake @ p["b"])

    return case_of(fn, [(4, WIDTH)] * 2, [], lambda out: out[0].mean() - (out[1] ** 2).mean())


def folded(rows=3):
    """Two pictures for each row, in one axis with the rows."""

    def fn(p, pictures):
        h = ops.tanh(pictures @ p["a"]).reshape(-1, 2, WIDTH)
        return ops.softmax(h, 1).max(1) @ p["b"]

    return case_of(fn, [(2 * rows, WIDTH)], [(rows, WIDTH)])


def flat_target():
    def fn(p, x):
        return (ops.softmax(x @ p["a"], 0) @ p["b"]).reshape(-1, WIDTH)

    return case_of(fn, [(2, 3, WIDTH)], [(6, WIDTH)])


def captions(counts, mix=lambda h: h):
    """Row i has `counts[i]` pictures, each of which fills two marked places of its text."""

    def fn(p, ids, pictures):
        seen = mix(ops.softmax(pictures @ p["a"], 1))
        seen = ops.concat([seen[number] for number in range(seen.shape[0])], 0)
        text, marked = ops.embedding(ids, p["table"]), (ids == 0).reshape(*ids.shape, 1)
        return ops.softmax(_masked_scatter(text, marked, seen), 1) @ p["b"]

    random, length = np.random.default_rng(2), 9
    ids = random.integers(1, 5, (len(counts), length))
    for row, count in zip(ids, counts, strict=True):
        row[random.permutation(length)[: 2 * count]] = 0
    return case_of(fn, [ids, (sum(counts), 2, WIDTH)], [(*ids.shape, WIDTH)], table=(5, WIDTH))
