"""Dropout and noise, which depend only on the call, the site and the place in the full batch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes, Shard, Sharding
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import FLOAT64, Array, Shape, TensorType

# SplitMix64 (Steele, Lea and Flood 2014). Its n-th output needs only n, so any piece of a mask
# can be made alone, on any device.
GAMMA, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_BITS = 2**64 - 1


def mix(z: Array) -> Array:
    """Scramble an array of uint64."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(MIX_1)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(MIX_2)
    return z ^ (z >> np.uint64(31))


def random_stream(seed: int, call: int) -> int:
    """The stream of one forward call, as the signed integer that a program's context holds."""
    state = mix(np.array([seed & _BITS], np.uint64)) + np.uint64((call + 1) * GAMMA & _BITS)
    return int(mix(state).view(np.int64)[0])


@dataclass(frozen=True)
class Dropout(Op):
    """`(x, context)` zeroes a share `p` of `x` and scales the rest up.

    Element `i` of the full-batch array is kept if the top 32 bits of `mix(key + i * GAMMA)`
    reach `threshold`, where `key = mix(stream + site_offset)`. A micro-batch holds stretches of
    `run` elements, which in the full array lie `stride` apart and begin `row` elements further
    on for each earlier row. `run` is 0 where the array is whole.
    """

    p: float
    site: int
    run: int = field(default=0, repr=False)
    stride: int = field(default=0, repr=False)
    row: int = field(default=0, repr=False)

    @property
    def threshold(self) -> int:
        return round(self.p * 2**32)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    @property
    def site_offset(self) -> int:
        return (self.site + 1) * GAMMA & _BITS

    def infer(self, x: TensorType, context: TensorType) -> TensorType:
        return x.require_float()

    def compute(self, xp: ArrayModule, x: Array, context: Array) -> Array:
        index = xp.arange(x.size, dtype=np.int64)
        if self.run:
            index = index // self.run * self.stride + index % self.run + context[1:] * self.row
        key = mix(context[:1].astype(np.uint64) + np.uint64(self.site_offset))
        bits = mix(key + index.astype(np.uint64) * np.uint64(GAMMA)) >> np.uint64(32)
        return xp.where((bits >= np.uint64(self.threshold)).reshape(x.shape), x * self.gain, 0)

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, context: TensorLike
    ) -> tuple[TensorLike, None]:
        return self(dy, context), None

    def split(self, x: TensorType, context: TensorType) -> Axes:
        return Axes([range(x.ndim), [None]], [range(x.ndim)])

    def flops(self, x: TensorType, context: TensorType) -> int:
        return 20 * x.size

    def is_linear(self, positions: frozenset[int]) -> bool:
        return positions == {0}

    def for_piece(self, sharding: Sharding, piece: TensorType, whole: TensorType) -> Dropout:
        if not isinstance(sharding, Shard):
            return self
        return replace(
            self,
            run=math.prod(piece.shape[sharding.axis :]) // sharding.outer,
            stride=math.prod(whole.shape[sharding.axis :]) // sharding.outer,
            row=sharding.inner * math.prod(whole.shape[sharding.axis + 1 :]),
        )


@dataclass(frozen=True)
class Uniform(Op):
    """`(context)` gives numbers strictly between 0 and 1, which float32 holds exactly."""

    shape: Shape
    site: int

    def infer(self, context: TensorType) -> TensorType:
        return TensorType(self.shape, FLOAT64)

    def compute(self, xp: ArrayModule, context: Array) -> Array:
        key = mix(context[:1].astype(np.uint64) + np.uint64((self.site + 1) * GAMMA % 2**64))
        index = xp.arange(math.prod(self.shape), dtype=np.uint64)
        bits = mix(key + index * np.uint64(GAMMA)) >> np.uint64(41)
        return ((bits + 0.5) / 2**23).reshape(self.shape)
