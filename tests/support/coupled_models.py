"""Models whose rows meet, which only replicas can divide."""

import numpy as np

import distrt
from distrt import ops
from distrt.opset.norms import Standardize
from distrt.tracing.custom_gradient import with_slope
from support.batch_models import WIDTH, case_of
from support.models import Case, gradients, normal


def mixing(mix, rows=5):
    """`mix(h, p)` lies between two layers."""

    def fn(p, x):
        return ops.tanh(mix(ops.tanh(x @ p["a"]), p) @ p["b"])

    return case_of(fn, [(rows, WIDTH)], [(rows, WIDTH)])


def halves_first(function):
    """Applies `function` to `[2, rows, 2]`, so that the rows lie between other axes."""

    def mix(h, p):
        halves = h.reshape(-1, 2, 2).transpose(1, 0, 2)
        return function(halves).reshape(halves.shape).transpose(1, 0, 2).reshape(h.shape)

    return mix


def dropped(h, p):
    """Masks fall on rows, on a gathered value, on a sum and on a shared value."""
    gathered = ops.dropout(ops.softmax(ops.dropout(h, 0.3), 0), 0.3)
    return gathered + ops.dropout(h.mean(0), 0.3) + ops.dropout(h.max(0), 0.3)


def normalised_gradient(h, p):
    """Both passes read all the rows of `h`."""
    y = with_slope(h, h, lambda dy: dy / ops.sqrt((dy * dy).sum()) - dy[::-1] * h[::-1])
    return y + 2 * h[::-1]


def gradient_of_a_sum(h, p):
    return h * with_slope(h.sum(0), h, lambda dy: ops.tanh(dy) * h)


MIXES = {
    "mean": lambda h, p: h - h.mean(0),
    "variance": lambda h, p: h / ops.sqrt(((h - h.mean(0)) ** 2).mean(0) + 0.1),
    "product of sums": lambda h, p: h * (h.sum() * (h * h).sum(0)),
    "covariance": lambda h, p: h @ ops.tanh(h.T @ h),
    "maximum": lambda h, p: h - h.max(0),
    "first row": lambda h, p: h * h[0],
    "attention": lambda h, p: ops.softmax(h @ h.T, 0) @ h,
    "neighbours": lambda h, p: ops.take(h, ops.argmax(h @ p["b"] @ h.T, 1), 0) + h,
    "flags": lambda h, p: ops.where((h > 0)[::-1], h, -2 * h),
    "two views": lambda h, p: ops.tanh(ops.concat([h, h * h], 0) @ p["a"])[1 : len(h) + 1],
    "rows within an axis": halves_first(lambda x: ops.cumsum(x.reshape(-1), 0)),
    "norm of one axis": halves_first(lambda x: Standardize((0,), 1e-3)(x.reshape(-1))),
    "norm between axes": halves_first(Standardize((1,), 1e-3)),
    "dropout": dropped,
    "custom gradient": normalised_gradient,
    "custom gradient of a sum": gradient_of_a_sum,
    "custom gradient of a weight": lambda h, p: h @ with_slope(p["a"], p["a"], ops.tanh),
}


def contrastive(rows=5, symmetric=True):
    """Two towers, whose matching rows are to be nearest."""

    def fn(p, pictures, ids):
        seen = ops.tanh(pictures @ p["a"])
        read = ops.tanh(ops.embedding(ids, p["table"]) @ p["b"]).mean(1)
        return seen @ read.T

    def loss(logits):
        both = [logits, logits.T][: 1 + symmetric]
        return sum(ops.cross_entropy(one, np.arange(len(one))) for one in both)

    ids = np.random.default_rng(0).integers(9, size=(rows, 3))
    return case_of(fn, [(rows, WIDTH), ids], [], loss, table=(9, WIDTH))


def residual_network(rows=5, dtype=np.float64):
    """Its first norm is of the input."""

    def norm(p, name, x, **settings):
        terms = (p[f"{name}.{part}"] for part in ("mean", "variance", "gain", "shift"))
        return ops.batch_norm(x, *terms, **settings)

    def fn(p, x):
        x = ops.relu(norm(p, "1", ops.conv2d(norm(p, "0", x), p["first"], padding=1)))
        x = ops.relu(x + norm(p, "2", ops.conv2d(x, p["second"], padding=1), unbiased=True))
        return x.mean((2, 3)) @ p["head"]

    weights = normal(0, first=(4, 4, 3, 3), second=(4, 4, 3, 3), head=(4, 3))
    random = np.random.default_rng(1)
    for name in (f"{n}.{part}" for n in "012" for part in ("mean", "variance", "gain", "shift")):
        weights[name] = random.uniform(0.5, 1.5, 4)
    x, labels = random.normal(size=(rows, 4, 5, 5)).astype(dtype), random.integers(3, size=rows)
    weights = {name: array.astype(dtype) for name, array in weights.items()}
    return Case(fn, weights, (x,), (labels,), ops.cross_entropy)


def outcome(case, **settings):
    """All that a call leaves: the loss, the gradients of weights and inputs, and statistics."""
    layer = case.layer()
    inputs = [distrt.Tensor(x, stop_gradient=x.dtype.kind != "f") for x in case.inputs]
    with case.pipeline(layer, **{"stages": 1, **settings}) as pipeline:
        loss = pipeline.forward_backward(tuple(inputs), case.targets).loss
        found = gradients(layer.parameters()), gradients(dict(enumerate(inputs)))
        return loss, *found, layer.state_dict()
