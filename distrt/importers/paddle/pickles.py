"""Paddle's pickles, `.pdparams` and `.pdiparams.info`, read without running anything they name."""

import io
import math
import pickle
import pickletools
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from distrt.errors import ModelFileError
from distrt.importers.limits import check_shape, decoding, reading
from distrt.ir.types import BFLOAT16, Array

_NAMES = "StructuredToParameterName@@"
_SLICED = "UnpackBigParamInfor@@"


class _StoredDType:
    """Stands in for `numpy.dtype`, which would accept pointers to objects from a file."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: Any) -> None:
        self.order = state[1]


class _StoredArray:
    """Stands in for `numpy.ndarray`, and allocates nothing that the file does not hold."""

    def __init__(self, *placeholders: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @decoding()
    def array(self) -> Array:
        _, shape, stored, fortran, data = self.state
        if stored.code[:1] not in ("b", "i", "u", "f") or not stored.code[1:].isdigit():
            raise ModelFileError(f"expected arrays of real numbers, got type {stored.code!r:.20}")
        check_shape(shape)
        dtype = np.dtype(stored.code).newbyteorder(stored.order)
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise ModelFileError(f"expected the elements of {list(shape)}, got {len(data)} bytes")
        array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
        return array.view(BFLOAT16).astype(np.float32) if dtype == np.uint16 else array


def _latin1(characters: str, encoding: str) -> bytes:
    """How protocol 2 spells bytes."""
    return characters.encode("latin1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": _StoredArray,
            "numpy._core.multiarray._reconstruct": _StoredArray,
            "numpy.ndarray": _StoredArray,
            "numpy.dtype": _StoredDType,
            "collections.OrderedDict": OrderedDict,
            "builtins.tuple": tuple,
            "__builtin__.tuple": tuple,
            "_codecs.encode": _latin1,
        }
        if f"{module}.{name}" not in allowed:
            raise ModelFileError(f"expected only arrays, but it asks to run {module}.{name}")
        made: Any = allowed[f"{module}.{name}"]
        return lambda *arguments: made(*arguments)  # so that the file cannot alter the class


@decoding()
def unpickle(data: bytes) -> Any:
    # The unpickler allocates what lengths and memo indices ask for, before it checks them.
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name.endswith("PUT") and int(argument or 0) > (position or 0):
            raise ModelFileError(f"the memo index {argument} is out of range")
    return _Unpickler(io.BytesIO(data)).load()


def read_checkpoint(path: Path, use_structured_name: bool) -> dict[str, Array]:
    """The arrays of a `.pdparams` file, under their keys or else their generated names."""
    with reading(path, "a state dict saved by paddle.save"):
        state = _model_state(unpickle(path.read_bytes()))
        names, sliced = state.pop(_NAMES, {}), state.pop(_SLICED, {})
        names, arrays = {} if use_structured_name else names, {}
        for key, parts in sliced.items():  # protocols 2 and 3 cannot hold 4 GiB in one piece
            joined = np.concatenate([state.pop(part).array() for part in parts["slices"]])
            arrays[str(names.get(key, key))] = joined.reshape(parts["OriginShape"])
        for key, value in state.items():
            name, stored = value if isinstance(value, tuple) else (names.get(key, key), value)
            arrays[str(key if use_structured_name else name)] = stored.array()
        return arrays


def _holds_tensors(state: object) -> bool:
    return isinstance(state, dict) and all(
        key in (_NAMES, _SLICED)
        or isinstance(value[-1] if isinstance(value, tuple) else value, _StoredArray)
        for key, value in state.items()
    )


def _model_state(saved: Any) -> Any:
    """A training checkpoint keeps the weights beside the optimizer's state and counters."""
    if _holds_tensors(saved):
        return saved
    entries = saved.items() if isinstance(saved, dict) else ()
    found = {key: value for key, value in entries if value and _holds_tensors(value)}
    usual = [key for key in ("model", "state_dict", "model_state_dict", "net") if key in found]
    if not usual and len(found) != 1:
        raise ModelFileError(
            "expected a state dict, or a checkpoint that has one under 'model' or 'state_dict'"
        )
    return found[usual[0] if usual else next(iter(found))]
