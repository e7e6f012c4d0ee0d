"""Convolutions by the graph API of cuDNN 9, through ctypes, since CuPy has no binding for it.

The enumerations have the names and numbers of cudnn_graph.h, less their prefixes.
"""

from __future__ import annotations

import ctypes
import enum
import importlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrt.errors import DeviceError, OutOfMemoryError
from distrt.ir.strides import View
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, DType, Shape
from distrt.kernels.cuda.device import real
from distrt.opset.channels import to_first, to_last
from distrt.opset.shape import Transpose
from distrt.opset.window import Window

logger = logging.getLogger(__name__)

ALIGNMENT = 16  # bytes, that tensor cores need of each array
_POINTER, _ENUM, _COUNT = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
SIGNATURES: dict[str, list[Any]] = {  # each returns a status
    "cudnnCreate": [_POINTER],
    "cudnnDestroy": [_POINTER],
    "cudnnSetStream": [_POINTER, _POINTER],
    "cudnnBackendCreateDescriptor": [_ENUM, _POINTER],
    "cudnnBackendDestroyDescriptor": [_POINTER],
    "cudnnBackendSetAttribute": [_POINTER, _ENUM, _ENUM, _COUNT, _POINTER],
    "cudnnBackendGetAttribute": [_POINTER, _ENUM, _ENUM, _COUNT, _POINTER, _POINTER],
    "cudnnBackendFinalize": [_POINTER],
    "cudnnBackendExecute": [_POINTER, _POINTER, _POINTER],
}


class Status(enum.IntEnum):
    INTERNAL_ERROR_HOST_ALLOCATION_FAILED = 4003
    INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004


class Data(enum.IntEnum):
    FLOAT, DOUBLE, HALF, BFLOAT16 = 0, 1, 2, 9


class Mode(enum.IntEnum):
    CROSS_CORRELATION = 1


class Heuristic(enum.IntEnum):
    A, FALLBACK = 3, 2


class Note(enum.IntEnum):
    TENSOR_CORE, DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION = 0, 1, 2
    FFT, NONDETERMINISTIC, WINOGRAD = 3, 4, 5


class Type(enum.IntEnum):
    HANDLE, DATA_TYPE, INT64, FLOAT, DOUBLE, VOID_PTR = 0, 1, 3, 4, 5, 6
    CONVOLUTION_MODE, HEUR_MODE, NUMERICAL_NOTE, BACKEND_DESCRIPTOR = 7, 8, 11, 15


class Kind(enum.IntEnum):
    CONVOLUTION, ENGINE, ENGINECFG, ENGINEHEUR, EXECUTION_PLAN = 1, 2, 3, 4, 5
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER, OPERATION_CONVOLUTION_BACKWARD_DATA = 11, 12
    OPERATIONGRAPH, VARIANT_PACK, TENSOR = 15, 16, 17


# A descriptor's attributes have consecutive numbers. For each kind: their prefix, the first
# number, and their names.
ATTRIBUTES = {
    Kind.CONVOLUTION: (
        "CONVOLUTION",
        100,
        "COMP_TYPE CONV_MODE DILATIONS FILTER_STRIDES POST_PADDINGS PRE_PADDINGS SPATIAL_DIMS",
    ),
    Kind.ENGINEHEUR: ("ENGINEHEUR", 200, "MODE OPERATION_GRAPH RESULTS"),
    Kind.ENGINECFG: ("ENGINECFG", 300, "ENGINE"),
    Kind.EXECUTION_PLAN: ("EXECUTION_PLAN", 400, "HANDLE ENGINE_CONFIG WORKSPACE_SIZE"),
    Kind.OPERATION_CONVOLUTION_FORWARD: (
        "OPERATION_CONVOLUTION_FORWARD",
        700,
        "ALPHA BETA CONV_DESC W X Y",
    ),
    Kind.OPERATION_CONVOLUTION_BACKWARD_DATA: (
        "OPERATION_CONVOLUTION_BWD_DATA",
        706,
        "ALPHA BETA CONV_DESC W DX DY",
    ),
    Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER: (
        "OPERATION_CONVOLUTION_BWD_FILTER",
        712,
        "ALPHA BETA CONV_DESC DW X DY",
    ),
    Kind.OPERATIONGRAPH: ("OPERATIONGRAPH", 800, "HANDLE OPS"),
    Kind.TENSOR: (
        "TENSOR",
        900,
        "BYTE_ALIGNMENT DATA_TYPE DIMENSIONS STRIDES VECTOR_COUNT VECTORIZED_DIMENSION UNIQUE_ID",
    ),
    Kind.VARIANT_PACK: ("VARIANT_PACK", 1000, "UNIQUE_IDS DATA_POINTERS INTERMEDIATES WORKSPACE"),
    Kind.ENGINE: ("ENGINE", 1300, "OPERATION_GRAPH GLOBAL_INDEX KNOB_INFO NUMERICAL_NOTE"),
}
_ELEMENTS = {  # the others are enumerations, and so ints
    **dict.fromkeys([Type.HANDLE, Type.VOID_PTR, Type.BACKEND_DESCRIPTOR], "P"),
    Type.INT64: "q",
    Type.FLOAT: "f",
    Type.DOUBLE: "d",
}
_DATA = {FLOAT32: Data.FLOAT, FLOAT64: Data.DOUBLE, FLOAT16: Data.HALF, BFLOAT16: Data.BFLOAT16}
_IDS = 1, 2, 3  # of the input, the weight and the output
_MOST_NOTES = 64


class CudnnError(DeviceError):
    """cuDNN has refused a call."""


def load() -> Any:
    """The library, or None if it is not installed or `DISTRT_CUDNN` is 0."""
    if os.environ.get("DISTRT_CUDNN") == "0":
        return None
    try:
        # This finds pip's wheel, torch's included, or the system's, and only of version 9.
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudnn")
        library = ctypes.CDLL(found.abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        logger.warning("convolutions will be slow, since cuDNN 9 does not load (%s)", reason)
        return None
    for name, parameters in SIGNATURES.items():
        getattr(library, name).argtypes = parameters
    return library


def _call(library: Any, name: str, *arguments: object) -> None:
    status = getattr(library, name)(*arguments)
    if status in list(Status):  # no other engine may take over, or its bits would depend on luck
        raise OutOfMemoryError(f"cuDNN is out of memory in {name}")
    if status:
        raise CudnnError(f"{name} failed with cuDNN's status {status}")


def _create(owner: object, library: Any, create: str, destroy: str, *arguments: int) -> int:
    """A pointer that lasts as long as `owner`."""
    pointer = _POINTER()
    _call(library, create, *arguments, ctypes.byref(pointer))
    weakref.finalize(owner, getattr(library, destroy), pointer.value).atexit = False
    return pointer.value or 0


class _Descriptor:
    """Given attributes, each as a type and its values, it is finalized. Else cuDNN will fill it."""

    def __init__(self, library: Any, kind: Kind, **attributes: tuple[Any, ...]) -> None:
        self._library, self._kind = library, kind
        self.needs: list[object] = [attributes]  # what it points to must outlast it
        names = "cudnnBackendCreateDescriptor", "cudnnBackendDestroyDescriptor"
        self.pointer = _create(self, library, *names, kind)
        for name, (element, *values) in attributes.items():
            self._access("cudnnBackendSetAttribute", name, element, values)
        if attributes:
            _call(library, "cudnnBackendFinalize", self.pointer)

    def numbers(self, name: str, element: Type, most: int) -> list[int]:
        count = _COUNT()
        found = self._access("cudnnBackendGetAttribute", name, element, [0] * most, count)
        return found[: count.value]

    def parts(self, name: str, kind: Kind, most: int | None = None) -> list[_Descriptor]:
        get, count = "cudnnBackendGetAttribute", _COUNT(most or 0)
        if most is None:
            self._access(get, name, Type.BACKEND_DESCRIPTOR, [], count)
        parts = [_Descriptor(self._library, kind) for _ in range(count.value)]
        if parts:
            self._access(get, name, Type.BACKEND_DESCRIPTOR, parts, count)
        for part in parts:
            part.needs.append(self)
        return parts[: count.value]

    def _access(
        self, function: str, name: str, element: Type, values: Sequence[Any], *count: Any
    ) -> list[int]:
        _, first, names = ATTRIBUTES[self._kind]
        array = np.array([getattr(v, "pointer", v) for v in values], _ELEMENTS.get(element, "i"))
        described = self.pointer, first + names.split().index(name), element, len(array)
        address = array.ctypes.data if values else None
        _call(self._library, function, *described, *map(ctypes.byref, count), address)
        return list(array.tolist())


@dataclass(frozen=True)
class Convolution:
    """One of the three operations, on dense arrays whose channels lie last in memory."""

    kind: Kind
    dtype: DType
    shapes: tuple[Shape, ...]  # of the input, the weight and the output, with the channels first
    window: Window  # of two or three axes

    @property
    def views(self) -> list[View]:
        ndim = self.window.rank + 2
        moved = (tuple(shape[axis] for axis in to_last(ndim)) for shape in self.shapes)
        return [Transpose(to_first(ndim)).view(View.dense(shape)) for shape in moved]


class Cudnn:
    """A handle for the current device, which only one thread may use at a time."""

    def __init__(self, library: Any) -> None:
        self.library = library
        self.pointer = _create(self, library, "cudnnCreate", "cudnnDestroy")

    def describe(self, kind: Kind, **attributes: tuple[Any, ...]) -> _Descriptor:
        return _Descriptor(self.library, kind, **attributes)

    def engines(self, convolution: Convolution) -> Iterator[Engine]:
        """Those that are exact and repeatable, in the order of cuDNN's rules. None is timed."""
        # On float32, tensor cores mean TF32.
        allowed = {Note.TENSOR_CORE} if convolution.dtype in HALVES else set()
        refused, graph = set(Note) - allowed, (Type.BACKEND_DESCRIPTOR, self._graph(convolution))
        for mode in Heuristic:
            try:
                ranking = self.describe(
                    Kind.ENGINEHEUR, OPERATION_GRAPH=graph, MODE=(Type.HEUR_MODE, mode)
                )
                configurations = ranking.parts("RESULTS", Kind.ENGINECFG)
            except CudnnError:
                continue
            for configuration in configurations:
                try:
                    (engine,) = configuration.parts("ENGINE", Kind.ENGINE, 1)
                    notes = engine.numbers("NUMERICAL_NOTE", Type.NUMERICAL_NOTE, _MOST_NOTES)
                    if refused.isdisjoint(notes):
                        yield Engine(self, configuration)
                except CudnnError:  # the rules also name engines that then decline
                    continue

    def _graph(self, convolution: Convolution) -> _Descriptor:
        window, dtype = convolution.window, convolution.dtype
        x, w, y = (
            self.describe(
                Kind.TENSOR,
                UNIQUE_ID=(Type.INT64, number),
                DATA_TYPE=(Type.DATA_TYPE, _DATA[dtype]),
                BYTE_ALIGNMENT=(Type.INT64, ALIGNMENT),
                DIMENSIONS=(Type.INT64, *view.shape),
                STRIDES=(Type.INT64, *view.strides),
            )
            for number, view in zip(_IDS, convolution.views, strict=True)
        )
        before, after = zip(*window.padding, strict=True)
        geometry = self.describe(  # the groups follow from the shapes
            Kind.CONVOLUTION,
            COMP_TYPE=(Type.DATA_TYPE, _DATA[real(dtype)]),
            CONV_MODE=(Type.CONVOLUTION_MODE, Mode.CROSS_CORRELATION),
            SPATIAL_DIMS=(Type.INT64, window.rank),
            PRE_PADDINGS=(Type.INT64, *before),
            POST_PADDINGS=(Type.INT64, *after),
            DILATIONS=(Type.INT64, *window.dilation),
            FILTER_STRIDES=(Type.INT64, *window.stride),
        )
        number = Type.DOUBLE if dtype == FLOAT64 else Type.FLOAT
        values = (
            (number, 1),
            (number, 0),
            *((Type.BACKEND_DESCRIPTOR, d) for d in (geometry, w, x, y)),
        )
        names = ATTRIBUTES[convolution.kind][2].split()
        operation = self.describe(convolution.kind, **dict(zip(names, values, strict=True)))
        handle, operations = (Type.HANDLE, self), (Type.BACKEND_DESCRIPTOR, operation)
        return self.describe(Kind.OPERATIONGRAPH, HANDLE=handle, OPS=operations)


class Engine:
    """One way to run one convolution."""

    def __init__(self, cudnn: Cudnn, configuration: _Descriptor) -> None:
        self._cudnn = cudnn
        self._plan = cudnn.describe(
            Kind.EXECUTION_PLAN,
            HANDLE=(Type.HANDLE, cudnn),
            ENGINE_CONFIG=(Type.BACKEND_DESCRIPTOR, configuration),
        )
        (self.workspace_bytes,) = self._plan.numbers("WORKSPACE_SIZE", Type.INT64, 1)

    def at(self, addresses: Sequence[int], workspace: int) -> Callable[[int], None]:
        """What queues it on a stream, for the input, weight and output at these addresses."""
        cudnn = self._cudnn
        pack = cudnn.describe(
            Kind.VARIANT_PACK,
            DATA_POINTERS=(Type.VOID_PTR, *addresses),
            UNIQUE_IDS=(Type.INT64, *_IDS),
            WORKSPACE=(Type.VOID_PTR, workspace),
        )

        def queue(stream: int) -> None:
            pointers = cudnn.pointer, self._plan.pointer, pack.pointer
            _call(cudnn.library, "cudnnSetStream", cudnn.pointer, stream)
            _call(cudnn.library, "cudnnBackendExecute", *pointers)

        return queue
