"""Random models of the layers that shards divide, in sizes that seldom divide evenly."""

import numpy as np

import distrt
from distrt import ops
from distrt.opset.grouped import GroupedMatMul
from distrt.tracing.custom_gradient import with_slope
from support.random_programs import CLASSES, custom_settings, named_settings

WIDTH = 16


def _heads(x, count):
    return x.reshape(*x.shape[:2], count, -1).transpose(0, 2, 1, 3)


def attended(q, k, v, heads, groups, mask=None):
    k, v = (ops.repeat(_heads(one, groups), heads // groups, axis=1) for one in (k, v))
    y = ops.attention(_heads(q, heads), k, v, mask, causal=True, dropout=0.2)
    return y.transpose(0, 2, 1, 3).reshape(*q.shape[:2], -1)


def attention(random, new):
    groups = int(random.integers(1, 5))
    heads = groups * int(random.integers(-(-3 // groups), 4))
    q, k, v = (new(WIDTH, 4 * count) for count in (heads, groups, groups))
    out, bias = new(4 * heads, WIDTH), new(heads, 1, 1)
    return lambda p, x: attended(x @ p[q], x @ p[k], x @ p[v], heads, groups, p[bias]) @ p[out]


def joint_attention(random, new):
    groups = int(random.integers(1, 5))
    heads = groups * int(random.integers(1, 3))
    ends = 4 * np.cumsum([0, heads, groups, groups])
    qkv, bias, out = new(WIDTH, ends[-1]), new(ends[-1]), new(WIDTH, 4 * heads)

    def apply(p, x):
        joint = distrt.linear(x, p[qkv], p[bias])
        q, k, v = (joint[..., ends[n] : ends[n + 1]] for n in range(3))
        return attended(q, k, v, heads, groups) @ p[out].T

    return apply


def gated(random, new):
    size = int(random.integers(4, 12))
    both, down, bias = new(WIDTH, 2 * size), new(size, WIDTH), new(WIDTH)

    def apply(p, x):
        h = x @ p[both]
        return distrt.linear(
            ops.dropout(ops.silu(h[..., :size]) * h[..., size:], 0.2), p[down], p[bias]
        )

    return apply


def low_rank(random, new):
    size = int(random.integers(16, 20))
    up, down = (
        (new(*ends), new(ends[0], 2), new(2, ends[1])) for ends in [(WIDTH, size), (size, WIDTH)]
    )

    def adapted(p, x, names):
        return x @ p[names[0]] + 0.5 * (x @ p[names[1]] @ p[names[2]])

    return lambda p, x: adapted(p, ops.gelu(adapted(p, x, up)), down)


def experts(random, new):
    count = int(random.integers(2, 5))
    router, up, bias, down = (
        new(WIDTH, count),
        new(count, WIDTH, 18),
        new(count, 18),
        new(count, 18, WIDTH),
    )

    def apply(p, x):
        shares = ops.softmax(x @ p[router], -1)
        chosen = ops.argmax(shares, -1)
        h = GroupedMatMul()(x, p[up], chosen)
        h = ops.sqrt(h * h * (1 + p[bias][chosen] ** 2))  # which has no slope at a row of zeros
        return GroupedMatMul()(h, p[down], chosen) * ops.max(shares, -1, keepdims=True)

    return apply


def time_major(random, new):
    up, down = new(WIDTH, 7), new(7, WIDTH)

    def apply(p, x):
        h = ops.dropout(ops.tanh(x.transpose(1, 0, 2) @ p[up]), 0.2)
        return (h @ p[down]).transpose(1, 0, 2)

    return apply


def convolved(random, new):
    first, second = new(5, WIDTH, 3), new(WIDTH, 5, 1)

    def apply(p, x):
        h = ops.tanh(ops.conv1d(x.transpose(0, 2, 1), p[first] / 3, padding=1))
        return ops.conv1d(h, p[second]).transpose(0, 2, 1)

    return apply


def normalised_inside(random, new):
    up, down = new(WIDTH, 9), new(9, WIDTH)
    return lambda p, x: ops.softmax(x @ p[up], -1) @ p[down] + (p[up] ** 2).mean()


def clipped_gradient(random, new):
    up, down = new(WIDTH, 6), new(6, WIDTH)

    def apply(p, x):
        h = x @ p[up]
        return with_slope(h, h, lambda dy: ops.clip(dy * h, -0.01, 0.01)) @ p[down]

    return apply


def normalised_gradient(random, new):
    up, down = new(WIDTH, 6), new(6, WIDTH)

    def apply(p, x):
        h, x = x @ p[up], with_slope(x, x, ops.sin)
        return x + with_slope(h, h, lambda dy: ops.rms_norm(dy) / 100) @ p[down]

    return apply


LAYERS = (
    *(attention, joint_attention, gated, low_rank, experts),
    *(time_major, convolved, normalised_inside, clipped_gradient, normalised_gradient),
)


class RandomModel:
    """An embedding, residual layers of which one may run twice, and a head that may be tied."""

    def __init__(self, random, layers=LAYERS, count=None):
        self.weights = {}

        def new(*shape):
            name = f"w{len(self.weights)}"
            self.weights[name] = random.normal(0, 0.3, shape)
            return name

        self._table = new(CLASSES, WIDTH)
        self._head = self._table if random.random() < 0.5 else new(CLASSES, WIDTH)
        picks = random.choice(layers, random.integers(2, 5) if count is None else count)
        self._layers = [(make(random, new), new(WIDTH)) for make in picks]
        self._layers += self._layers[: random.integers(2)] if count is None else []

    def logits(self, p, ids):
        x = ops.embedding(ids, p[self._table])
        for apply, gain in self._layers:
            x = x + apply(p, ops.rms_norm(x, 1 + p[gain]))
        return ops.rms_norm(x) @ p[self._head].T

    def layer(self):
        return distrt.trace(self.logits, self.weights)


def random_mesh(random):
    """Settings with stages, replicas and shards, of at most 12 workers."""
    draw = random.choice([named_settings, custom_settings])
    return draw(random, most_microbatches=3, most_replicas=2) | {
        "tensor_parallel": int(random.choice([2, 2, 3])),
        "shard_optimizer": bool(random.integers(2)),
    }
