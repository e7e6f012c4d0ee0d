"""Round a matrix to 8 or 4 bits a weight, in blocks along its rows.

Checkpoints leave quantised weights out and make them again, so the result must never change. Every
step is one correctly rounded float32 operation, and no block depends on another.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from distrt.errors import ConfigError, ShapeError
from distrt.ir.types import BFLOAT16, FLOAT32, Array, Shape, TensorType
from distrt.opset.packed import BYTE, Packing

_BITS = {"int8": 8, "int4": 4}
_BLOCK = 32
_PIECE = 2**17  # weights, whose few arrays stay in the cache
_LEAST_SCALE = 2.0**-100  # so that no value is subnormal
_ZERO_STEPS = 16  # in one code. bfloat16 holds all such zeros, and unpacking then never rounds


@dataclass(frozen=True)
class Scheme:
    """Scales and zeros are bfloat16, which makes 8.5 or 5 bits a weight in all."""

    packing: Packing
    shape: Shape

    @property
    def types(self) -> tuple[TensorType, ...]:
        """Of the stored arrays, in the order of operands."""
        codes = TensorType((*self.shape[:-1], self.packing.row_bytes), BYTE)
        scales = TensorType(self.packing.scales_shape(self.shape), BFLOAT16)
        return (codes, scales) if self.packing.bits == 8 else (codes, scales, scales)

    @property
    def widths(self) -> tuple[int, ...]:
        """Of one block: in the matrix, and then in each stored array."""
        return _BLOCK, _BLOCK * self.packing.bits // 8, *[1] * (len(self.types) - 1)

    def quantise_blocks(self, blocks: Array) -> tuple[Array, ...]:
        """From any run of whole blocks of some rows."""
        return Scheme(replace(self.packing, columns=blocks.shape[-1]), blocks.shape).quantise(
            blocks
        )

    def quantise(self, rows: Array) -> tuple[Array, ...]:
        """From whole rows [..., columns] to those rows of each stored array.

        A block that holds an infinity or a NaN unpacks as NaN.
        """
        columns, count = self.packing.columns, math.prod(rows.shape[:-1])
        if rows.shape[-1:] != (columns,):
            raise ShapeError(f"expected rows of {columns} weights, got {TensorType.of(rows)}")
        stored = [np.empty((count, kind.shape[-1]), kind.dtype) for kind in self.types]
        matrix, height = rows.reshape(count, columns), max(1, _PIECE // max(1, columns))
        rounded = _to_8_bits if self.packing.bits == 8 else _to_4_bits
        with np.errstate(all="ignore"):
            for start in range(0, count if columns else 0, height):
                piece = matrix[start : start + height]
                for whole, part in zip(stored, rounded(_blocks(piece)), strict=True):
                    in_rows = part.reshape(len(piece), -1)
                    whole[start : start + height] = in_rows[:, : whole.shape[1]]
        return tuple(one.reshape(*rows.shape[:-1], one.shape[1]) for one in stored)


def scheme(name: str, shape: Shape) -> Scheme:
    """How `quantize=name` stores a matrix, or a stack of them."""
    if name not in _BITS:
        raise ConfigError(f"expected quantize to be 'int8' or 'int4', got {name!r}")
    if len(shape) < 2:
        raise ShapeError(f"expected a matrix to quantise, got shape {list(shape)}")
    bits = _BITS[name]
    return Scheme(Packing(bits, shape[-1], (1, _BLOCK), signed=bits == 8), tuple(shape))


def _blocks(rows: Array) -> Array:
    """A new float32 array with a block in each row."""
    if missing := -rows.shape[1] % _BLOCK:
        rows = np.concatenate([rows, np.zeros((len(rows), missing), rows.dtype)], 1)
    return rows.astype(FLOAT32, order="C").reshape(-1, _BLOCK)


def _bounds(blocks: Array) -> tuple[Array, Array]:
    """How far each block reaches below zero, and above it."""
    columns = blocks.T.copy()  # since NumPy is slow along short axes
    return np.abs(columns.min(0, initial=0)), columns.max(0, initial=0)


def _spread(factors: Array) -> Array:
    """Repeating them is quicker than broadcasting along so short an axis."""
    return factors.repeat(_BLOCK).reshape(-1, _BLOCK)


def _as_scales(steps: Array) -> Array:
    """The least bfloat16 values that are no smaller, still as float32."""
    bits = np.maximum(steps, _LEAST_SCALE).view(np.uint32)
    return np.where(np.isfinite(steps), ((bits + 0xFFFF) & 0xFFFF0000).view(FLOAT32), np.nan)


def _cleared(blocks: Array, scales: Array) -> Array:
    """NaN becomes a different integer on each kind of CPU."""
    if (broken := np.isnan(scales)).any():
        blocks[broken] = 0
    return blocks


def _to_8_bits(blocks: Array) -> tuple[Array, Array]:
    scales = _as_scales(np.maximum(*_bounds(blocks)) / 127)
    blocks /= _spread(scales)
    return _cleared(np.rint(blocks, blocks), scales).astype(np.int8).view(BYTE), scales


def _to_4_bits(blocks: Array) -> tuple[Array, Array, Array]:
    below, above = _bounds(blocks)
    scales = _as_scales(above / 15 + below / 15)
    zeros = _cleared(np.rint(below / scales * _ZERO_STEPS) / _ZERO_STEPS, scales)
    blocks /= _spread(scales)
    blocks += _spread(zeros)
    pairs = _cleared(np.rint(blocks, blocks), scales).astype(BYTE).view("<u2")
    return (pairs | pairs >> 4).astype(BYTE), scales, zeros
