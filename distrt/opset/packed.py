"""Frozen matrices that stay in a small form, and products that read them in it.

A matrix is *stored* either as one array of floats, or as `(codes, scales)` or
`(codes, scales, zeros)`, which a `Packing` describes. A product gives them no gradient.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from distrt.errors import DTypeError, ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.layout import Axes
from distrt.ir.op import Op
from distrt.ir.tensor_like import TensorLike
from distrt.ir.types import FLOAT32, HALVES, Array, TensorType
from distrt.opset.grouped import GroupedMatMul, members
from distrt.opset.linalg import MatMul
from distrt.opset.shape import Spread
from distrt.opset.summing import product

BYTE = np.dtype(np.uint8)

_T = TypeVar("_T")
_TILE = 2**20  # weights that a plain product widens at a time


@dataclass(frozen=True)
class Packing:
    """How a matrix [..., R, `columns`] is stored. Each value is `(code - zero) * scale` in float32.

    `codes` has a row of bytes for each row of the matrix, low bits first. It may be longer than it
    needs to be. `scales` and `zeros` have a float of any type for each `block` of (rows, columns).
    The last block on each axis may be short.
    """

    bits: int  # 4 or 8
    columns: int
    block: tuple[int, int]
    signed: bool = False  # whether codes are in two's complement, whatever their array's type
    zero: int = 0  # of every block, where there are no `zeros`

    @property
    def row_bytes(self) -> int:
        return -(-self.columns * self.bits // 8)

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """For codes, or a matrix, of that `shape`."""
        return *shape[:-2], -(-shape[-2] // self.block[0]), -(-self.columns // self.block[1])

    def unpacked_type(self, codes: TensorType, *factors: TensorType) -> TensorType:
        if self.bits not in (4, 8) or min(self.block) < 1 or len(factors) not in (1, 2):
            raise ShapeError(f"expected 4 or 8 bits, with scales and perhaps zeros, got {self}")
        if codes.require_integer().dtype.itemsize != 1:
            raise DTypeError(f"expected bytes as codes, got {codes}")
        if codes.ndim < 2 or codes.shape[-1] < self.row_bytes:
            raise ShapeError(f"expected rows of at least {self.row_bytes} bytes, got {codes}")
        for one in factors:
            one.require_float().require_shape(self.scales_shape(codes.shape))
        return TensorType((*codes.shape[:-1], self.columns), FLOAT32)

    def unpack(self, xp: ArrayModule, stored: Sequence[Array], rows: range) -> Array:
        """A run of the matrix's `rows`, in float32."""
        codes = stored[0][..., rows.start : rows.stop, : self.row_bytes].astype(BYTE)
        if self.bits == 4:
            pairs = xp.stack([codes & 15, codes >> 4], -1)
            codes = pairs.reshape(*codes.shape[:-1], 2 * self.row_bytes)[..., : self.columns]
        half = 2 ** (self.bits - 1)
        values = (codes ^ half).astype(FLOAT32) - half if self.signed else codes.astype(FLOAT32)
        down = xp.arange(rows.start, rows.stop) // self.block[0]
        across = xp.arange(self.columns) // self.block[1]
        scales, *zeros = (
            xp.take(xp.take(one, down, -2).astype(FLOAT32), across, -1) for one in stored[1:]
        )
        return (values - (zeros[0] if zeros else self.zero)) * scales


@dataclass(frozen=True)
class Unpack(Op):
    """`(codes, scales[, zeros])` gives the matrix in float32."""

    widens = False

    packing: Packing

    def infer(self, *stored: TensorType) -> TensorType:
        return self.packing.unpacked_type(*stored)

    def compute(self, xp: ArrayModule, *stored: Array) -> Array:
        return self.packing.unpack(xp, stored, range(stored[0].shape[-2]))

    def vjp(
        self,
        dy: TensorLike,
        y: TensorLike,
        codes: TensorLike,
        scales: TensorLike,
        *zeros: TensorLike,
    ) -> tuple[TensorLike | None, ...]:
        """For scales or zeros that are trained after all."""
        centered = self(codes, scales.scalar(1).broadcast_to(scales.shape), *zeros)
        dzeros = -self._block_sums(dy) * scales.astype(FLOAT32)
        dscales = self._block_sums(dy * centered).astype(scales.dtype)
        return None, dscales, *(dzeros.astype(one.dtype) for one in zeros)

    def _block_sums(self, x: TensorLike) -> TensorLike:
        for axis, step in enumerate(self.packing.block, x.ndim - 2):
            size = x.shape[axis]
            count, step = -(-size // step), min(step, size)
            if size < count * step:
                x = Spread(axis, range(size), count * step)(x)
            x = x.reshape(x.type.with_axis(axis, count, step).shape).sum(axis + 1)
        return x

    def split(self, *stored: TensorType) -> Axes:
        last = stored[0].ndim - 1
        labels = [*range(last - 1), last - 1 if self.packing.block[0] == 1 else None, None]
        return Axes([labels] * len(stored), [labels])


@dataclass(frozen=True)
class PackedMatMul(Op):
    """`(x, *stored)` gives `x @ matrix`, or `x @ matrix.T`, and never widens the whole matrix.

    With no `packing`, the matrix is one array of floats. Its values take the type of `x`, as does
    the result. If `grouped`, the operands are `(x, *stored, groups)`, and each row meets one
    matrix of a stack, as in `GroupedMatMul`. With `fixed_order`, a row's result has the same bits
    whatever the other rows are, and however many.
    """

    name = "packed_matmul"
    widens = False

    packing: Packing | None
    transpose: bool = False
    grouped: bool = False
    fixed_order: bool = False

    def stored(self, others: Sequence[_T]) -> Sequence[_T]:
        """Those of the operands after `x` that hold the matrix."""
        return others[:-1] if self.grouped else others

    def matrix_type(self, others: Sequence[TensorType]) -> TensorType:
        stored = self.stored(others)
        if not self.packing and len(stored) != 1:
            raise ShapeError(f"expected one matrix, got {len(stored)}")
        matrix = self.packing.unpacked_type(*stored) if self.packing else stored[0]
        return matrix.require_float().require_rank(3 if self.grouped else 2)

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        matrix = self.matrix_type(others).with_dtype(x.require_float().dtype)
        if self.grouped:
            return GroupedMatMul(self.transpose).infer(x, matrix, others[-1])
        return MatMul(False, self.transpose).infer(x, matrix)

    def compute(self, xp: ArrayModule, x: Array, *others: Array) -> Array:
        result = self.infer(*map(TensorType.of, (x, *others)))
        stored, count = self.stored(others), result.with_axis(result.ndim - 1).size
        x = x.reshape(count, x.shape[-1])
        if not self.grouped:
            return self._product(xp, x, stored, result.shape[-1]).reshape(result.shape)
        y = xp.zeros((count, result.shape[-1]), x.dtype)
        for group, rows in members(xp, others[-1], len(stored[0])):
            y[rows] = self._product(xp, x[rows], [one[group] for one in stored], y.shape[1])
        return y.reshape(result.shape)

    def _product(self, xp: ArrayModule, x: Array, stored: Sequence[Array], width: int) -> Array:
        if self.fixed_order and len(x) > 1:
            return xp.concatenate([self._product(xp, row[None], stored, width) for row in x])
        wide = x.astype(FLOAT32) if x.dtype in HALVES else x
        y = xp.zeros((len(x), width), wide.dtype)
        for rows, tile in self._tiles(xp, stored):
            tile = tile.astype(x.dtype, copy=False).astype(wide.dtype, copy=False)
            if self.transpose:
                y[:, rows] = product(xp, wide, tile.T)
            else:
                y += product(xp, wide[:, rows], tile)
        return y.astype(x.dtype, copy=False)

    def _tiles(self, xp: ArrayModule, stored: Sequence[Array]) -> Iterator[tuple[slice, Array]]:
        count, width = stored[0].shape
        height = max(1, _TILE // max(1, width))
        for start in range(0, count, height):
            rows = slice(start, min(start + height, count))
            if self.packing:
                yield rows, self.packing.unpack(xp, stored, range(count)[rows])
            else:
                yield rows, stored[0][rows]

    def vjp(
        self, dy: TensorLike, y: TensorLike, x: TensorLike, *others: TensorLike
    ) -> tuple[TensorLike | None, ...]:
        turned = PackedMatMul(self.packing, not self.transpose, self.grouped)
        return turned(dy, *others), *[None] * len(others)

    def split(self, x: TensorType, *others: TensorType) -> Axes:
        rows = range(x.ndim - 1)
        whole = [[None] * one.ndim for one in self.stored(others)]
        return Axes([[*rows, None], *whole, *[rows] * self.grouped], [[*rows, None]])

    def flops(self, x: TensorType, *others: TensorType) -> int:
        return 2 * self.infer(x, *others).size * x.shape[-1]

    def is_linear(self, positions: frozenset[int]) -> bool:
        return positions == {0}

    def __str__(self) -> str:
        flags = [name for name in ("transpose", "grouped", "fixed_order") if getattr(self, name)]
        form = f"{self.packing.bits} bits" if self.packing else "floats"
        return f"packed_matmul{{{', '.join([form, *flags])}}}"
