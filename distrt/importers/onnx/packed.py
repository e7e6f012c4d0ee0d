"""Integers of fewer than 8 bits. They stay packed, and are widened where they are used."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distrt.importers.onnx.dtypes import NARROW, Narrow
from distrt.ir.types import FLOAT32, Array, Shape
from distrt.tracing.expr import Expr
from distrt.tracing.indexing import slice_axis, take


@dataclass(frozen=True)
class Packed:
    """A tensor of a narrow type. `data` has its bytes in a row, as the file does."""

    data: Expr
    shape: Shape
    kind: Narrow

    @staticmethod
    def of(data: Expr, *, shape: Shape, code: int) -> Packed:
        return Packed(data, shape, NARROW[code])

    def widened(self) -> Expr:
        return unpack(self.data, codes(self.kind), math.prod(self.shape)).reshape(self.shape)

    def take(self, indices: Expr, axis: int) -> Expr:
        """As `take` of the widened tensor. Where rows are whole bytes, only theirs are widened."""
        size = math.prod(self.shape[1:])
        if axis or size * self.kind.bits % 8:
            return take(self.widened(), indices, axis)
        rows = take(self.data.reshape(self.shape[0], size * self.kind.bits // 8), indices)
        return unpack(rows, codes(self.kind), size).reshape(*indices.shape, *self.shape[1:])


def values_of(x: Expr | Packed) -> Expr:
    return x.widened() if isinstance(x, Packed) else x


def codes(kind: Narrow) -> Array:
    """For each byte, the numbers that it holds, from its lowest bits up."""
    fields = (np.arange(256)[:, None] >> np.arange(0, 8, kind.bits)) % (1 << kind.bits)
    return np.where(fields > kind.limits[1], fields - (1 << kind.bits), fields).astype(FLOAT32)


def unpack(data: Expr, table: Array, count: int) -> Expr:
    """The first `count` numbers in the bytes of the last axis. `table` has each byte's numbers."""
    numbers = take(table, data).reshape(*data.shape[:-1], data.shape[-1] * table.shape[1])
    return slice_axis(numbers, numbers.ndim - 1, slice(count))
