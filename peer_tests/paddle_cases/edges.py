"""Inputs that lie exactly on kinks, ties and halves, and windows that hang over an edge."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_cases.case import Input, call, floats, ids, model
from paddle_cases.control import Base


def among(values, *shape):
    """Each of `values` equally often, in a random order."""
    return Input(
        shape,
        "float32",
        lambda rng, sizes: rng.permutation(np.resize(values, math.prod(sizes))).reshape(sizes),
    )


HALVES = among(np.arange(-7, 7.5, 0.5), "B", 4, 6)
TIES = among([-2, -1, 0, 1, 2], "B", 4, 6)
TIED_IMAGE = among([-2, 0, 2], "B", 4, 4, 6)
SHARES = among([0, 0.25, 0.5, 0.75, 1], "B", 4, 6)
IMAGE = floats("B", 2, 5, 7)

KINKS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.25),
    "prelu": lambda x: F.prelu(x, paddle.full([1], 0.25)),
    "rrelu": lambda x: F.rrelu(x, training=False),
    "elu": lambda x: F.elu(x, 0.5),
    "elu_negative": lambda x: F.elu(x, -0.5),
    "celu": lambda x: F.celu(x, 0.5),
    "selu": F.selu,
    "hardtanh": F.hardtanh,
    "hardswish": F.hardswish,
    "hardsigmoid": lambda x: F.hardsigmoid(x, 0.25, 0.5),
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "thresholded_relu": F.thresholded_relu,
    "softplus": lambda x: F.softplus(x, 1, 2),
    "log_sigmoid": F.log_sigmoid,
    "softsign": F.softsign,
    "abs": paddle.abs,
    "clip": lambda x: paddle.clip(x, -1, 2),
    "clip_below": lambda x: paddle.clip(x, min=0),
    "clip_crossed": lambda x: paddle.clip(x, 1, 1),
    "round": lambda x: paddle.round(x) + x,
    "remainder": lambda x: x % 2,
    "floor_divide": lambda x: (x.astype("int64") // 2).astype("float32") + x,
}
ON_TIES = {
    "max": lambda x: x.max(2),
    "min": lambda x: x.min([1, 2], keepdim=True),
    "amax": lambda x: x.amax(2),
    "amin": lambda x: x.amin([1, 2]),
    "cumprod": lambda x: x.cumprod(2),
    "cummax": lambda x: paddle.cummax(x, 2),
    "cummin": lambda x: paddle.cummin(x, 2),
    "argmax": lambda x: x.sum(2) * x.argmax(2).astype("float32"),
    "sort": lambda x: paddle.sort(x, 2),
    "sort_down": lambda x: paddle.sort(x, 2, descending=True),
    "norm_1": lambda x: paddle.norm(x, 1, 2),
    "norm_2": lambda x: paddle.norm(x[:, :, :1], 2, 2),
    "norm_inf": lambda x: paddle.norm(x, math.inf, 2),
    "norm_minus_inf": lambda x: paddle.norm(x, -math.inf, 2),
    "normalize": lambda x: F.normalize(x, axis=2),
}
ON_TIED_PAIRS = {
    "maximum": paddle.maximum,
    "minimum": paddle.minimum,
    "maximum_broadcast": lambda x, y: paddle.maximum(x, y[:, :1]),
    "fmax": paddle.fmax,
    "fmin": paddle.fmin,
    "heaviside": paddle.heaviside,
    "smooth_l1": lambda x, y: F.smooth_l1_loss(x, y, "none"),
    "l1": lambda x, y: F.l1_loss(x, y, "none"),
}
POOLS = {
    f"{kind}_{name}": lambda x, pool=pool, settings=settings: pool(x, *settings)
    for kind, pool in {
        "max": lambda x, *s: F.max_pool2d(x, *s[:3], ceil_mode=s[3]),
        "mean": lambda x, *s: F.avg_pool2d(x, *s, exclusive=True),
        "inclusive": lambda x, *s: F.avg_pool2d(x, *s, exclusive=False),
    }.items()
    for name, settings in {
        "overhang": (4, 3, 1, True),
        "same": (2, 2, "SAME", False),
        "uneven": (3, 2, [0, 2, 2, 1], False),
        "uneven_overhang": (3, 2, [0, 1, 1, 0], True),
    }.items()
}


def _of_probabilities(x, label):
    certain = F.one_hot(label, 6)
    return F.cross_entropy(x * 0.5 + certain * 0.25, label, reduction="none", use_softmax=False)


def _of_soft_probabilities(x, label):
    shares = F.one_hot(label, 6)
    return F.cross_entropy(x + 0.125, shares, reduction="none", soft_label=True, use_softmax=False)


class MaximumInLoop(Base):
    def forward(self, x):
        h, size = x * (self.a.bias * 0 + 1), x.abs().max().detach()
        while size > 0.3:
            h = h * 0.5 + h.max(1, keepdim=True)
            size = size * 0.5
        return self.b(h)


CASES = {
    **{name: call(function, HALVES) for name, function in KINKS.items()},
    **{name: call(function, TIES) for name, function in ON_TIES.items()},
    **{name: call(function, TIES, TIES) for name, function in ON_TIED_PAIRS.items()},
    **{name: call(function, IMAGE) for name, function in POOLS.items()},
    "dist_inf": call(lambda x, y: paddle.dist(x, y, math.inf), TIES, TIES, coupled=True),
    "whole_max": call(lambda x: x.max() + x.min(), TIES, coupled=True),
    "maxout": call(lambda x: F.maxout(x, 2), TIED_IMAGE),
    "adaptive_max": call(lambda x: F.adaptive_max_pool2d(x, 3), TIED_IMAGE),
    "logit": call(lambda x: paddle.logit(x, 0.25), SHARES),
    "bce": call(
        lambda x, y: F.binary_cross_entropy(x, y.detach(), reduction="none"), SHARES, SHARES
    ),
    "kl_div": call(lambda x, y: F.kl_div(x, y.detach(), reduction="none"), TIES, SHARES),
    "zero_probability": call(_of_probabilities, SHARES, ids(6, "B", 4)),
    "soft_probabilities": call(_of_soft_probabilities, SHARES, ids(6, "B", 4)),
    "max_in_loop": model(MaximumInLoop, among([-1, 0, 1], "B", 6), coupled=True),
}
