"""ONNX's numbers for element types."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from distrt.errors import UnsupportedOpError
from distrt.ir.types import BFLOAT16, FLOAT32, FLOAT64, HALVES, DType
from distrt.tracing.expr import Expr

_AS_IN_NUMPY = "bool float16 int8 int16 int32 int64 uint8 uint16 uint32 uint64"

DTYPES: dict[int, DType] = {
    TensorProto.FLOAT: FLOAT32,
    TensorProto.DOUBLE: FLOAT64,
    TensorProto.BFLOAT16: BFLOAT16,
    **{TensorProto.DataType.Value(name.upper()): np.dtype(name) for name in _AS_IN_NUMPY.split()},
}


class Narrow(NamedTuple):
    """A type of integer of which a byte holds several."""

    bits: int
    is_signed: bool

    @property
    def limits(self) -> tuple[int, int]:
        least = -(1 << self.bits - 1) if self.is_signed else 0
        return least, least + (1 << self.bits) - 1


NARROW: dict[int, Narrow] = {
    TensorProto.INT4: Narrow(4, True),
    TensorProto.UINT4: Narrow(4, False),
    TensorProto.INT2: Narrow(2, True),
    TensorProto.UINT2: Narrow(2, False),
}


def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


def to_dtype(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedOpError(f"the element type {type_name(code)} is not supported")
    return DTYPES[code]


def widened(x: Expr) -> Expr:
    """For a row of several steps, which would overflow or round too often in a half type."""
    return x.astype(FLOAT32) if x.dtype in HALVES else x


def to_code(dtype: DType) -> int:
    return next(code for code, known in DTYPES.items() if known == dtype)
