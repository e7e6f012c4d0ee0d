"""Tensors as ONNX stores them: inside the model's file, or in files beside it."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from distrt.errors import ModelFileError
from distrt.importers.limits import MAX_TABLE_ELEMENTS, check_shape, decoding
from distrt.importers.onnx.dtypes import NARROW, to_dtype
from distrt.importers.onnx.scope import text
from distrt.ir.types import Array, TensorType
from distrt.mapped import read_or_map


class Store:
    """Decodes the tensors of one model. External data is mapped, so it is read when it is used."""

    def __init__(self, model: Path) -> None:
        self._folder = model.absolute().parent
        # In a hub's cache, the model and its data are both links into one other folder.
        self._allowed = (self._folder.resolve(), model.resolve().parent)
        self._files: dict[str, memoryview] = {}
        self._copies: dict[tuple[str, int, int], memoryview] = {}

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    def array(self, tensor: TensorProto) -> Array:
        """For a narrow type, its bytes."""
        check_shape(tensor.dims)
        kind = _stored_type(tensor)
        if is_external(tensor):
            data = self.external_bytes(tensor)
        elif tensor.data_type in NARROW:
            data = memoryview(tensor.raw_data or bytes(byte & 255 for byte in tensor.int32_data))
        else:
            try:
                return numpy_helper.to_array(tensor)
            except ValueError:
                raise ModelFileError(
                    f"expected {kind.size} elements of {kind.dtype} in the tensor {tensor.name!r}"
                ) from None
        if len(data) != kind.nbytes:
            raise ModelFileError(
                f"expected {kind.nbytes} bytes for the tensor {tensor.name!r}, got {len(data)}"
            )
        return np.frombuffer(data, kind.dtype).reshape(kind.shape)

    def dense(self, sparse: SparseTensorProto) -> Array:
        shape = tuple(sparse.dims)
        check_shape(shape, MAX_TABLE_ELEMENTS)
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        array = np.zeros(shape, values.dtype)
        with decoding():
            places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
            array[places] = values
        return array

    def close(self, still_needed: Iterable[TensorProto]) -> None:
        """Copy the external data of these, and let go of the files, which may change."""
        for tensor in filter(is_external, still_needed):
            self._copies[_span(tensor)] = memoryview(bytes(self.external_bytes(tensor)))
        self._files.clear()

    def external_bytes(self, tensor: TensorProto) -> memoryview:
        location, offset, length = span = _span(tensor)
        if span in self._copies:
            return self._copies[span]
        if location not in self._files:
            self._files[location] = self._open(location)
        if not 0 <= offset <= offset + length <= len(self._files[location]):
            raise ModelFileError(
                f"expected {length} bytes at {offset} of {location!r} for the tensor "
                f"{tensor.name!r}, but it has {len(self._files[location])}; it may be cut short"
            )
        return self._files[location][offset : offset + length]

    def _open(self, location: str) -> memoryview:
        with decoding():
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
        return memoryview(read_or_map(path))


def _stored_type(tensor: TensorProto) -> TensorType:
    if narrow := NARROW.get(tensor.data_type):
        return TensorType(((math.prod(tensor.dims) * narrow.bits + 7) // 8,), np.dtype(np.uint8))
    return TensorType(tuple(tensor.dims), to_dtype(tensor.data_type))


def _span(tensor: TensorProto) -> tuple[str, int, int]:
    """The file, the offset and the length of external data."""
    entries = {entry.key: text(entry.value) for entry in tensor.external_data}
    if "length" not in entries:
        entries["length"] = str(_stored_type(tensor).nbytes)
    try:
        return entries.get("location", ""), int(entries.get("offset", 0)), int(entries["length"])
    except ValueError:
        raise ModelFileError(f"expected numbers for where {tensor.name!r} lies") from None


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
