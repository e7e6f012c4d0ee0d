"""How a model and its inputs are described. This runs under Paddle 2.6 as well as Paddle 3."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn


@dataclass(frozen=True)
class Input:
    """A size that is given as a letter is dynamic in the export."""

    shape: tuple
    dtype: str
    draw: Callable

    def spec(self, name):
        shape = [None if isinstance(size, str) else size for size in self.shape]
        return paddle.static.InputSpec(shape, self.dtype, name)

    def sample(self, rng):
        sizes = {"B": 5, "T": 7, "H": 8, "W": 12}
        shape = [sizes.get(size, size) for size in self.shape]
        return np.asarray(self.draw(rng, shape)).astype(self.dtype)


def floats(*shape):
    return Input(shape, "float32", lambda rng, sizes: rng.standard_normal(sizes))


def between(low, high, *shape):
    return Input(shape, "float32", lambda rng, sizes: rng.uniform(low, high, sizes))


def ids(count, *shape, low=0, dtype="int64"):
    return Input(shape, dtype, lambda rng, sizes: rng.randint(low, count, sizes))


@dataclass(frozen=True)
class Case:
    build: Callable
    inputs: tuple
    coupled: bool = False  # whether no axis of the inputs has independent rows
    tolerance: float = 1e-4  # for gradients, as a share of the largest reference value


def model(build, *inputs, **options):
    return Case(build, inputs, **options)


class Between(nn.Layer):
    """Puts a parameter on either side of a function, so that there are two stages to train."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        one = nn.initializer.Constant(1.0)
        self.before = self.create_parameter([], default_initializer=one)
        self.after = self.create_parameter([], default_initializer=one)

    def forward(self, x0, x1=None):  # Paddle cannot export a signature with *arguments
        inputs = [x0] if x1 is None else [x0, x1]
        scaled = [x * self.before if paddle.is_floating_point(x) else x for x in inputs]
        result = self.function(*scaled)
        first, *others = result if isinstance(result, (list, tuple)) else [result]
        return [first.astype("float32") * self.after, *others]


def call(function, *inputs, **options):
    """A function of tensors, by default of one with the shape [batch, 4, 6]."""
    return Case(lambda: Between(function), inputs or (floats("B", 4, 6),), **options)


def layer(build, *inputs, **options):
    return Case(lambda: Between(build()), inputs or (floats("B", 4, 6),), **options)
