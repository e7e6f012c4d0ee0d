"""Matrix products by cuBLAS, straight from strided arrays."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distrt.errors import DeviceError
from distrt.ir.strides import View
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, Shape
from distrt.kernels.backend import Call
from distrt.kernels.cuda.device import Gpu, real
from distrt.kernels.cuda.walks import steps

_DATA_TYPES = {
    FLOAT16: "CUDA_R_16F",
    BFLOAT16: "CUDA_R_16BF",
    FLOAT32: "CUDA_R_32F",
    FLOAT64: "CUDA_R_64F",
}
# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, which CuPy does not name. Without it, a
# product that is split along its depth may add the pieces up in the half type.
_FULL_PRECISION_REDUCTION = 16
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
    """A handle of our own, so that no setting made elsewhere lets float32 fall to TF32."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    @cached_property
    def _library(self) -> Any:
        try:
            return self._gpu.cupy.cuda.cublas
        except ImportError as error:
            raise DeviceError(
                f"products on a GPU need cuBLAS, which cannot be loaded ({error}). "
                "distrt[gpu] and distrt[gpu-cuda13] include it."
            ) from error

    @cached_property
    def _handle(self) -> int:
        self._gpu.activate()
        handle: int = self._library.create()
        weakref.finalize(self, self._library.destroy, handle).atexit = False
        mode = self._library.CUBLAS_DEFAULT_MATH | _FULL_PRECISION_REDUCTION
        self._library.setMathMode(handle, mode)
        return handle

    def product(self, c: Matrices, a: Matrices, b: Matrices, scale: float, add: bool) -> Call:
        """A call that sets `c`, which is dense, to `scale * a @ b`, or adds that to it."""
        library, activate = self._library, self._gpu.activate
        factors = np.array([scale, add], real(a.array.dtype))
        alpha, beta = factors.ctypes.data, factors.ctypes.data + factors.itemsize
        wide = a.array.dtype == FLOAT64
        # cuBLAS counts by columns, so it sees each matrix transposed: c.T = b.T @ a.T.
        arguments = (
            self._handle,
            *(library.CUBLAS_OP_T if x.transposed else library.CUBLAS_OP_N for x in (b, a)),
            *(b.columns, a.rows, a.columns),
            *(alpha, *self._describe(b), *self._describe(a), beta, *self._describe(c)),
            c.count,
            library.CUBLAS_COMPUTE_64F if wide else library.CUBLAS_COMPUTE_32F,
            library.CUBLAS_GEMM_DEFAULT,
        )

        def multiply(_owners: object = (self, factors, a, b, c)) -> None:
            activate()
            library.gemmStridedBatchedEx(*arguments)

        return multiply

    def _describe(self, x: Matrices) -> tuple[int, int, int, int]:
        data_type = getattr(self._gpu.runtime, _DATA_TYPES[x.array.dtype])
        return x.array.data.ptr, data_type, x.leading, x.stride
