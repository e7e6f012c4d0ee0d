"""The buffers that a tensor has on a worker. Plans count and workers allocate by these rules."""

import enum
from typing import NamedTuple, TypeAlias

from distrt.ir.types import FLOAT32, HALVES, DType, TensorType

_PADDED_TO = (
    64  # elements, so that the buffers of neighbouring tensors line up whatever their dtype
)


class Role(enum.StrEnum):
    VALUE = "weights"
    GRADIENT = "gradients"
    MASTER = "master weights"  # the float32 value that a half-precision one is rounded from
    NEXT = "new statistics"  # what a call has written, until the driver commits it
    KEPT = "earlier gradients"  # to go back to, if a call that adds to them fails


class Moment(NamedTuple):
    """One array of an optimizer's state."""

    optimizer: int
    number: int


BufferKind: TypeAlias = Role | Moment


def buffer_dtype(dtype: DType, kind: BufferKind) -> DType:
    """All that training adds to a half-precision tensor is float32."""
    return FLOAT32 if dtype in HALVES and kind not in (Role.VALUE, Role.NEXT) else dtype


def padded_size(size: int) -> int:
    return -(-size // _PADDED_TO) * _PADDED_TO


def buffer_bytes(tensor: TensorType, kind: BufferKind) -> int:
    return padded_size(tensor.size) * buffer_dtype(tensor.dtype, kind).itemsize


def update_buffers(dtype: DType, optimizer: int, moments: int) -> list[BufferKind]:
    """What an optimizer keeps for a tensor."""
    masters = [Role.MASTER] if dtype in HALVES else []
    return [*masters, *(Moment(optimizer, number) for number in range(moments))]


def training_buffers(dtype: DType, moments: int, accumulates: bool) -> list[BufferKind]:
    """What a tensor needs besides its value, if it is trained."""
    kept = [Role.KEPT] if accumulates else []
    return [Role.GRADIENT, *kept, *update_buffers(dtype, 0, moments)]
