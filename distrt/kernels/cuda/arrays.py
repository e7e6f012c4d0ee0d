"""CuPy as the array library of plain ops, with checks that wait until the step has ended."""

import copy
from typing import Any

import numpy as np

from distrt.ir.arrays import ArrayModule
from distrt.ir.types import INT64, Array
from distrt.kernels.cuda.blas import Blas
from distrt.kernels.cuda.device import Gpu
from distrt.kernels.cuda.engines import Engines
from distrt.kernels.cuda.walks import copy_now


class CudaArrays(ArrayModule):
    """`failure` holds the number of the first check that failed on the device, or 0."""

    special_module = "cupyx.scipy.special"

    def __init__(self, gpu: Gpu) -> None:
        self.module, self.gpu, self.blas = gpu.cupy, gpu, Blas(gpu)
        self.engines = Engines(gpu)
        self.failure = gpu.empty((1,), np.dtype(np.int32))
        gpu.clearer(self.failure)()
        self._errors: list[Exception] = []
        self._numbers: dict[tuple[type, str], int] = {}

    def __getattr__(self, name: str) -> Any:
        self.gpu.activate()
        return getattr(self.module, name)

    def activate(self) -> None:
        self.gpu.activate()

    def copyto(self, target: Array, source: Array, casting: str = "same_kind") -> None:
        copy_now(self.gpu, target, source, casting)

    def scatter_add(self, target: Array, index: Any, values: Array) -> None:
        if target.itemsize >= 4:
            self.add.at(target, index, values)
        else:  # the device has no atomic addition for narrow types
            wide = target.astype(INT64 if target.dtype.kind in "biu" else np.float32)
            self.add.at(wide, index, values.astype(wide.dtype))
            self.copyto(target, wide, "unsafe")

    def distinct(self, indices: Array, size: int) -> tuple[Array, Array]:
        return self.arange(size), indices  # to count fewer, the host would have to wait

    def require(self, condition: Array, error: Exception) -> None:
        first = (self.failure == 0) & ~self.asarray(condition).all()
        self.copyto(self.failure, self.where(first, self.number(error), self.failure))

    def number(self, error: Exception) -> int:
        """What a kernel writes to `failure` to have `error` raised."""
        key = type(error), str(error)
        if key not in self._numbers:
            self._errors.append(error)
            self._numbers[key] = len(self._errors)
        return self._numbers[key]

    def error(self, number: int) -> Exception:
        return copy.copy(self._errors[number - 1])  # callers add to the message
