"""Tensors as ONNX stores them: inside the model's file, or in files beside it."""

import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from distrt.errors import ModelFileError
from distrt.importers.limits import MAX_TABLE_ELEMENTS, check_shape
from distrt.importers.onnx.dtypes import to_dtype
from distrt.ir.types import Array

_LEAST_MAPPED_BYTES = 1 << 20  # a mapping keeps its file open, which small files are not worth


class Store:
    """Decodes the tensors of one model. External data is mapped, so it is read when it is used."""

    def __init__(self, model: Path) -> None:
        self._folder = model.absolute().parent
        # In a hub's cache, the model and its data are both links into one other folder.
        self._allowed = (self._folder.resolve(), model.resolve().parent)
        self._files: dict[str, memoryview] = {}

    def array(self, tensor: TensorProto) -> Array:
        shape, dtype = tuple(tensor.dims), to_dtype(tensor.data_type)
        check_shape(shape)
        if not is_external(tensor):
            try:
                return numpy_helper.to_array(tensor)
            except ValueError:
                raise ModelFileError(
                    f"expected {math.prod(shape)} elements of {dtype} in the tensor {tensor.name!r}"
                ) from None
        data = self.external_bytes(tensor)
        if len(data) != (size := math.prod(shape) * dtype.itemsize):
            raise ModelFileError(
                f"expected {size} bytes for the tensor {tensor.name!r}, got {len(data)}"
            )
        return np.frombuffer(data, dtype).reshape(shape)

    def dense(self, sparse: SparseTensorProto) -> Array:
        shape = tuple(sparse.dims)
        check_shape(shape, MAX_TABLE_ELEMENTS)
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        array = np.zeros(shape, values.dtype)
        coordinates = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
        array[coordinates] = values
        return array

    def external_bytes(self, tensor: TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        if location not in self._files:
            self._files[location] = self._open(location)
        if "length" in entries:
            length = int(entries["length"])
        else:
            length = math.prod(tensor.dims) * to_dtype(tensor.data_type).itemsize
        if not 0 <= offset <= offset + length <= len(self._files[location]):
            raise ModelFileError(
                f"expected {length} bytes at {offset} of {location!r} for the tensor "
                f"{tensor.name!r}, but it has {len(self._files[location])}; it may be cut short"
            )
        return self._files[location][offset : offset + length]

    def _open(self, location: str) -> memoryview:
        relative, path = Path(location), (self._folder / location).resolve()
        if (
            relative.is_absolute()
            or ".." in relative.parts
            or not any(map(path.is_relative_to, self._allowed))
        ):
            raise ModelFileError(
                f"expected external data inside the model's folder, got {location!r}"
            )
        if not path.is_file():
            raise ModelFileError(f"the file {location!r}, which holds its weights, is missing")
        if path.stat().st_size < _LEAST_MAPPED_BYTES:
            return memoryview(path.read_bytes())
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def tensors_in(message: Any) -> Iterator[TensorProto]:
    """Every tensor anywhere in a protobuf message."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_in(part)
