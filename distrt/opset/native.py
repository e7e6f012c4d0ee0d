"""Calls into a shared library that was built against `include/distrt_op.h`."""

from __future__ import annotations

import ctypes
import functools
import tempfile
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrt.errors import CustomOpError, DeviceError
from distrt.ir.arrays import ArrayModule
from distrt.ir.strides import View
from distrt.ir.types import BFLOAT16, BOOL, Array, TensorType

ABI_VERSION = 1
_MAX_RANK, _ERROR_SIZE = 64, 1024
_CPU, _CUDA = 1, 2
_TYPE_CODES = {  # DLPack's
    **{np.dtype(f"int{bits}"): 0 for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): 1 for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): 2 for bits in (16, 32, 64)},
    BFLOAT16: 4,
    BOOL: 6,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("count", c_int64),
        ("ints", POINTER(c_int64)),
        ("floats", POINTER(c_double)),
        ("text", c_char_p),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(_Tensor)),
        ("outputs", POINTER(_Tensor)),
        ("attributes", POINTER(_Attribute)),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("attribute_count", c_int32),
        ("error_size", c_int32),
        ("error", POINTER(ctypes.c_char)),
        ("stream", c_void_p),
    )


_Function = ctypes.CFUNCTYPE(ctypes.c_int, POINTER(_Call))


class Entry(ctypes.Structure):
    """A `DistrtOp`."""

    _fields_ = (
        *((name, c_char_p) for name in ("name", "backward_of", "inputs", "outputs", "attributes")),
        *((name, _Function) for name in ("infer", "cpu", "cuda")),
        ("rowwise", c_int32),
        ("shared", c_char_p),
    )


class _Map(ctypes.Structure):
    _fields_ = (("ops", POINTER(Entry)), ("count", c_int64))


@functools.cache
def entries(library: bytes) -> list[Entry]:
    """Load the contents of a library file, once in each process, and list its ops."""
    # Paddle's libraries have the same entry point but return C++ objects. They are told apart
    # before loading, which would run their constructors.
    if b"DISTRT_AbiVersion" not in library:
        built = "it was built for Paddle's C++ ABI; " if b"PD_GetOpMetaInfoMap" in library else ""
        raise CustomOpError(
            f"{built}expected a shared library that uses DISTRT_EXPORT_OPS from distrt_op.h, "
            "which is in distrt.get_include()"
        )
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        try:
            loaded = ctypes.CDLL(file.name)
            version, get_map = loaded.DISTRT_AbiVersion(), loaded.PD_GetOpMetaInfoMap
        except (OSError, AttributeError) as error:
            raise CustomOpError(str(error).replace(f"{file.name}: ", "")) from None
    if version != ABI_VERSION:
        raise CustomOpError(
            f"expected ABI version {ABI_VERSION}, got {version}; "
            "build it again with the header in distrt.get_include()"
        )
    get_map.restype = POINTER(_Map)
    table = get_map().contents
    return [table.ops[number] for number in range(table.count)]


@dataclass(frozen=True)
class NativeKernel:
    """One op of a library. It holds the library's bytes, so it works wherever it is unpickled."""

    library: bytes = field(repr=False)
    number: int

    @property
    def entry(self) -> Entry:
        return entries(self.library)[self.number]

    def infer(
        self, inputs: Sequence[TensorType], count: int, attributes: Mapping[str, Any]
    ) -> list[TensorType]:
        outputs = (_Tensor * count)(*(_describe(inputs[0]) for _ in range(count)))
        self._call(self.entry.infer, list(map(_describe, inputs)), outputs, attributes, None)
        return list(map(self._type_of, outputs))

    def fill(
        self,
        xp: ArrayModule,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        attributes: Mapping[str, Any],
    ) -> None:
        on_host = isinstance(outputs[0], np.ndarray)
        function = self.entry.cpu if on_host else self.entry.cuda
        if not function:
            raise DeviceError(
                f"{self.entry.name.decode()}: the library has no {'CPU' if on_host else 'CUDA'} "
                "kernel for this op; run its stage on the other kind of device"
            )
        dense = [xp.asarray(array, order="C") for array in inputs]
        stream = None if on_host else xp.cuda.get_current_stream().ptr
        results = (_Tensor * len(outputs))(*map(_point_at, outputs))
        self._call(function, list(map(_point_at, dense)), results, attributes, stream)

    def _call(
        self,
        function: Any,
        inputs: Sequence[_Tensor],
        outputs: ctypes.Array[_Tensor],
        attributes: Mapping[str, Any],
        stream: int | None,
    ) -> None:
        packed = [_attribute(name, value) for name, value in attributes.items()]
        message = ctypes.create_string_buffer(_ERROR_SIZE)
        arrays = (_Tensor * len(inputs))(*inputs), outputs, (_Attribute * len(packed))(*packed)
        counts = len(inputs), len(outputs), len(packed)
        code = function(_Call(*arrays, *counts, _ERROR_SIZE - 1, message, stream))
        if code:
            reason = message.value.decode(errors="replace") or "the library gave no reason"
            raise CustomOpError(f"{self.entry.name.decode()}: {reason} (code {code})")

    def _type_of(self, tensor: _Tensor) -> TensorType:
        dtypes = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _TYPE_CODES.items()}
        dtype = dtypes.get((tensor.code, tensor.bits, tensor.lanes))
        if dtype is None or not 0 <= tensor.ndim <= _MAX_RANK:
            raise CustomOpError(
                f"{self.entry.name.decode()}: expected infer to give a real dtype and at most "
                f"{_MAX_RANK} axes, got code {tensor.code}, {tensor.bits} bits, {tensor.ndim} axes"
            )
        return TensorType(tuple(tensor.shape[: tensor.ndim]), dtype)


def _describe(kind: TensorType) -> _Tensor:
    sizes = c_int64 * _MAX_RANK
    return _Tensor(
        device_type=_CPU,
        ndim=kind.ndim,
        code=_TYPE_CODES[kind.dtype],
        bits=8 * kind.dtype.itemsize,
        lanes=1,
        shape=sizes(*kind.shape),
        strides=sizes(*View.dense(kind.shape).strides),
    )


def _point_at(array: Array) -> _Tensor:
    tensor = _describe(TensorType.of(array))
    if isinstance(array, np.ndarray):
        tensor.data = array.ctypes.data
    else:
        tensor.data, tensor.device_type, tensor.device_id = array.data.ptr, _CUDA, array.device.id
    return tensor


def _attribute(name: str, value: Any) -> _Attribute:
    if isinstance(value, str):
        return _Attribute(name.encode(), len(value.encode()), text=value.encode())
    numbers = value if isinstance(value, tuple) else (value,)
    if all(isinstance(number, int) for number in numbers):
        return _Attribute(name.encode(), len(numbers), ints=(c_int64 * len(numbers))(*numbers))
    return _Attribute(name.encode(), len(numbers), floats=(c_double * len(numbers))(*numbers))
