"""Small float64 models, and their gradients by the eager tape, which uses no compiler or worker."""

from dataclasses import dataclass

import numpy as np

import distrt
from distrt import ops
from distrt.scheduler.choice import CallSpec


@dataclass
class Case:
    fn: object
    weights: dict
    inputs: tuple
    targets: tuple
    loss: object = ops.mse_loss

    def layer(self):
        return distrt.trace(self.fn, self.weights)

    def pipeline(self, layer=None, **settings):
        settings = {"cluster": "inprocess", "loss": self.loss, "timeout": 60} | settings
        return distrt.Pipeline(layer or self.layer(), **settings)

    def tensors(self):
        return {name: distrt.Tensor(w, stop_gradient=False) for name, w in self.weights.items()}

    def eager_loss(self, tensors):
        output = self.fn(tensors, *map(distrt.Tensor, self.inputs))
        return self.loss(output, *map(distrt.Tensor, self.targets))

    def reference(self):
        tensors = self.tensors()
        loss = self.eager_loss(tensors)
        loss.backward()
        return loss.item(), gradients(tensors)

    def run(self, **settings):
        layer = self.layer()
        with self.pipeline(layer, **settings) as pipeline:
            loss = pipeline.forward_backward(self.inputs, self.targets).loss
            return loss, gradients(layer.parameters())

    def check(self, **settings):
        assert_same(self.run(**settings), self.reference())


def training_spec(case, **more):
    program = case.layer().program(*case.inputs)
    return CallSpec(program, frozenset(case.weights), frozenset([program.outputs[0].name]), **more)


def gradients(tensors):
    return {name: t.grad.numpy() for name, t in tensors.items() if t.grad is not None}


def assert_same(actual, expected, tolerance=1e-9):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same(actual[name], expected[name], tolerance)
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def normal(seed, **shapes):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape) * 0.5 for name, shape in shapes.items()}


def mlp(rows=8, depth=4, width=6, dropout=0.0, seed=0):
    def fn(p, x):
        for i in range(depth):
            x = ops.tanh(distrt.linear(x, p[f"fc{i}.w"], p[f"fc{i}.b"]))
            x = ops.dropout(x, dropout) if dropout else x
        return x

    shapes = {f"fc{i}.w": (width, width) for i in range(depth)}
    shapes |= {f"fc{i}.b": (width,) for i in range(depth)}
    x, y = normal(seed + 1, x=(rows, width), y=(rows, width)).values()
    return Case(fn, normal(0, **shapes), (x,), (y,))


def tied_gpt(rows=6, length=5, depth=2, dropout=0.0, seed=0):
    """Its first and last operations share a table, and some of its labels are masked."""

    def fn(p, ids):
        batch, size = ids.shape
        x = ops.embedding(ids, p["table"]) + p["positions"][:size]
        for i in range(depth):
            h = ops.layer_norm(x, p[f"b{i}.gain"], p[f"b{i}.shift"])
            q, k, v = (h @ p[f"b{i}.qkv"]).reshape(batch, size, 3, 2, 4).transpose(2, 0, 3, 1, 4)
            x = x + ops.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)
            h = ops.gelu(distrt.linear(x, p[f"b{i}.w"], p[f"b{i}.b"]))
            x = x + (ops.dropout(h, dropout) if dropout else h)
        return x @ p["table"].T

    sizes = {"gain": (8,), "shift": (8,), "qkv": (8, 24), "w": (8, 8), "b": (8,)}
    shapes = {f"b{i}.{name}": shape for i in range(depth) for name, shape in sizes.items()}
    ids, labels = np.random.default_rng(seed).integers(11, size=(2, rows, length))
    labels[0, 1:] = labels[-1, :2] = -100
    weights = normal(0, table=(11, 8), positions=(16, 8), **shapes)
    return Case(fn, weights, (ids,), (labels,), ops.cross_entropy)


def unet():
    def fn(p, x):
        top = ops.relu(ops.conv2d(x, p["in"], padding=1))
        middle = ops.tanh(ops.conv2d(ops.max_pool2d(top, 2), p["down"], padding=1))
        bottom = ops.tanh(ops.conv2d(ops.avg_pool2d(middle, 2), p["bottom"]))
        middle = ops.concat([middle, ops.conv2d_transpose(bottom, p["up1"], stride=2)], 1)
        top = ops.concat([top, ops.conv2d_transpose(middle, p["up2"], stride=2)], 1)
        return ops.conv2d(top, p["out_w"])

    shapes = {"in": (2, 1, 3, 3), "down": (2, 2, 3, 3), "bottom": (2, 2, 1, 1)}
    shapes |= {"up1": (2, 2, 2, 2), "up2": (4, 2, 2, 2), "out_w": (1, 4, 1, 1)}
    x, y = normal(1, x=(4, 1, 8, 8), y=(4, 1, 8, 8)).values()
    return Case(fn, normal(0, **shapes), (x,), (y,))


def normalised(rows=8):
    """With batch norm, whose running statistics are state."""

    def fn(p, x):
        h = ops.batch_norm(x @ p["w1"], p["mean"], p["variance"], p["gain"], p["shift"])
        return ops.tanh(h) @ p["w2"]

    weights = normal(0, w1=(3, 4), w2=(4, 3), gain=(4,), shift=(4,))
    x, y = normal(1, x=(rows, 3), y=(rows, 3)).values()
    return Case(fn, weights | {"mean": np.zeros(4), "variance": np.ones(4)}, (x,), (y,))
