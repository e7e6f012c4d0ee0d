"""A tensor's contents on their way into a pickle, a piece at a time."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from distrt.driver.state.sources import Source, SourceBlock, as_array
from distrt.ir.slices import TensorSlice
from distrt.ir.types import Array, TensorType


class Parcel:
    """In a pickle it stands for the array, which is what comes out.

    A pickler keeps every array and every `bytes` that it has written until it ends, which would be
    one more copy of a model. It keeps no integer, so each piece travels as one.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if operator.index(protocol) < 2:  # which write integers in decimal
            return np.asarray, (as_array(self._source),)
        return getattr, (_Pieces(self._source), "array")


class _Pieces:
    def __init__(self, source: Source) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return _Filling, (TensorType.of(self._source),), None, self._numbers()

    def _numbers(self) -> Iterator[int]:
        whole = TensorSlice.whole(self._source.shape)
        for _, piece in SourceBlock(self._source, whole).pieces(whole):
            yield int.from_bytes(piece.tobytes() + b"\1", "little")  # so that its length is kept


class _Filling:
    def __init__(self, kind: TensorType) -> None:
        self.array: Array = np.empty(kind.shape, kind.dtype)
        self._rest = self.array.reshape(-1).view(np.uint8)

    def append(self, number: int) -> None:
        count = number.bit_length() // 8
        self._rest[:count] = np.frombuffer(number.to_bytes(count + 1, "little"), np.uint8, count)
        self._rest = self._rest[count:]
