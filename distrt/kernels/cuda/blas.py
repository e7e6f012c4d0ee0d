"""Matrix products by cuBLASLt, straight from strided arrays."""

from __future__ import annotations

import importlib
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distrt.errors import DeviceError
from distrt.ir.strides import View
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, Shape
from distrt.kernels.cuda.device import Gpu, Launch, real
from distrt.kernels.cuda.walks import steps

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}  # cudaDataType
_COMPUTE_TYPES = {FLOAT32: 68, FLOAT64: 70}  # cublasComputeType_t; neither allows TF32
_WORKSPACE_BYTES = 2**25  # what NVIDIA recommends for Hopper
LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Matrices:
    """Evenly spaced matrices. Rows are `leading` apart, or columns are if `transposed`."""

    array: Array
    count: int
    rows: int
    columns: int
    stride: int
    leading: int
    transposed: bool

    @property
    def alignment(self) -> int:
        """The power of two, up to 256, that divides the address of every row or column."""
        size = self.array.itemsize
        return math.gcd(256, self.array.data.ptr, self.leading * size, self.stride * size)

    @staticmethod
    def of(array: Array, batch: Shape = ()) -> Matrices | None:
        """`array` broadcast over `batch`, or None if cuBLAS cannot read it where it lies."""
        shape = (*batch, *array.shape[-2:])
        return Matrices._within(array, shape, (math.prod(batch), *array.shape[-2:]))

    @staticmethod
    def tall(array: Array) -> Matrices | None:
        """The rows of all matrices as one."""
        return Matrices._within(
            array, array.shape, (1, math.prod(array.shape[:-1]), array.shape[-1])
        )

    @staticmethod
    def _within(array: Array, shape: Shape, stacked: Shape) -> Matrices | None:
        view = View(shape, steps(array, shape)).reshaped(stacked)
        if view is None:
            return None
        (count, rows, columns), (stride, down, across) = view.shape, view.strides
        stride = stride if count > 1 else 0
        for transposed, lines, length, apart, along in (
            (False, rows, columns, down, across),
            (True, columns, rows, across, down),
        ):
            leading = apart if lines > 1 else length
            if (along == 1 or length == 1) and length <= leading <= LARGEST_SIZE and stride >= 0:
                return Matrices(array, count, rows, columns, stride, leading, transposed)
        return None


class Blas:
    """cuBLASLt's rules choose the algorithms, not timings, so every run gives the same bits."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    @cached_property
    def _library(self) -> Any:
        return importlib.import_module("nvmath.bindings.cublasLt")

    @cached_property
    def _handle(self) -> int:
        self._gpu.activate()
        try:
            handle: int = self._library.create()
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f"products on a GPU need nvmath-python and cuBLAS, which do not load ({error}). "
                "distrt[gpu] and distrt[gpu-cuda12] include them."
            ) from error
        weakref.finalize(self, self._library.destroy, handle).atexit = False
        return handle

    @cached_property
    def _workspace(self) -> Array:
        return self._gpu.empty((_WORKSPACE_BYTES,), np.dtype(np.uint8))

    def product(self, c: Matrices, a: Matrices, b: Matrices, scale: float, add: bool) -> Launch:
        """A call that sets `c`, whose rows are dense, to `scale * a @ b`, or adds that to it."""
        handle, library, workspace = self._handle, self._library, self._workspace
        # cuBLAS counts by columns, so it sees each matrix transposed: c.T = b.T @ a.T.
        dtype, matrices = real(a.array.dtype), (b, a, c, c)
        operation = _Description(library, "matmul_desc", _COMPUTE_TYPES[dtype], _DATA_TYPES[dtype])
        operation.set(TRANSA=b.transposed, TRANSB=a.transposed)
        layouts = [self._layout(x) for x in matrices]
        algorithm = self._choose(operation, layouts, matrices)
        factors = np.array([scale, add], dtype)
        alpha, beta = factors.ctypes.data, factors.ctypes.data + factors.itemsize
        placed = [(x.array.data.ptr, one.pointer) for x, one in zip(matrices, layouts, strict=True)]
        arguments = (
            *(handle, operation.pointer, alpha, *placed[0], *placed[1], beta, *placed[2]),
            *(*placed[3], algorithm.ctypes.data, workspace.data.ptr, workspace.size),
        )
        owners = self, operation, layouts, algorithm, factors, matrices

        def multiply(stream: Any, _owners: object = owners) -> None:
            library.matmul(*arguments, stream.ptr)

        return Launch(self._gpu, multiply)

    def _layout(self, x: Matrices) -> _Description:
        sizes = (x.rows, x.columns) if x.transposed else (x.columns, x.rows)
        data_type = _DATA_TYPES[x.array.dtype]
        layout = _Description(self._library, "matrix_layout", data_type, *sizes, x.leading)
        layout.set(BATCH_COUNT=x.count, STRIDED_BATCH_OFFSET=x.stride)
        return layout

    def _choose(
        self, operation: _Description, layouts: Sequence[_Description], matrices: Sequence[Matrices]
    ) -> Array:
        library = self._library
        preference = _Description(library, "matmul_preference")
        # A product that is split along its depth must not add the pieces up in a half type.
        scheme = library.ReductionScheme.COMPUTE_TYPE
        preference.set(MAX_WORKSPACE_BYTES=_WORKSPACE_BYTES, REDUCTION_SCHEME_MASK=scheme)
        for letter, x in zip("ABCD", matrices, strict=True):
            preference.set(**{f"MIN_ALIGNMENT_{letter}_BYTES": x.alignment})
        found, count = np.zeros(1, library.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        pointers = (one.pointer for one in (operation, *layouts, preference))
        self._gpu.activate()
        library.matmul_algo_get_heuristic(
            self._handle, *pointers, 1, found.ctypes.data, count.ctypes.data
        )
        if not count[0]:
            raise DeviceError(f"cuBLAS has no {matrices[0].array.dtype} product for this GPU")
        return found  # which begins with the algorithm


class _Description:
    """One of cuBLASLt's opaque structures, all of whose functions are named after its `kind`."""

    def __init__(self, library: Any, kind: str, *arguments: int) -> None:
        self._library, self._kind = library, kind
        self.pointer: int = getattr(library, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(library, f"{kind}_destroy"), self.pointer).atexit = False

    def set(self, **attributes: int) -> None:
        library, kind = self._library, self._kind
        keys = getattr(library, f"{kind.title().replace('_', '')}Attribute")
        setter = getattr(library, f"{kind}_set_attribute")
        for name, number in attributes.items():
            value = np.array(number, getattr(library, f"get_{kind}_attribute_dtype")(keys[name]))
            setter(self.pointer, keys[name], value.ctypes.data, value.nbytes)
