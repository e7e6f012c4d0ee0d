"""The host's memory and cores as a device."""

import resource
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from distrt.ir.arrays import HOST
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import FLOAT32, Array, DType
from distrt.kernels.backend import ALIGNMENT, Kernel
from distrt.kernels.cpu import updates
from distrt.kernels.cpu.table import ACCUMULATING, KernelTable
from distrt.opset.updates import UpdateRule


class CpuBackend:
    """Runs every call at once, on the calling thread."""

    def __init__(self) -> None:
        self.xp = HOST
        self.kernels: Mapping[type[Op], Kernel] = KernelTable()
        self.accumulating: frozenset[type[Op]] = ACCUMULATING

    def allocate(self, nbytes: int) -> Array:
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % ALIGNMENT
        return padded[start : start + nbytes]

    def window(self, buffer: Array, start: int, dtype: DType, view: View) -> Array:
        if 0 in view.shape:
            return np.empty(view.shape, dtype)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, dtype, buffer, start + view.offset * dtype.itemsize, strides)

    def clear(self, array: Array) -> None:
        array.reshape(-1).view(np.uint8).fill(0)

    def upload(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def download(self, array: Array) -> Array:
        return array.copy()

    def update(
        self,
        rule: UpdateRule,
        lr: float,
        step: int,
        scale: float,
        weight: Array,
        grad: Array,
        moments: Sequence[Array],
    ) -> None:
        if weight.dtype == grad.dtype == FLOAT32:
            updates.update(rule, lr, step, scale, weight, grad, moments)
        else:
            rule.apply(self.xp, lr, step, weight, grad * scale, *moments)

    def squared_norm(self, flat: Array) -> float:
        if flat.dtype == FLOAT32:
            return updates.squared_norm(flat)
        return float(np.square(flat, dtype=np.float64).sum())

    def peak_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def finish(self) -> None:
        """Nothing is ever queued."""
