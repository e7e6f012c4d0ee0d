"""The host's memory and cores as a device."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from llvmlite.binding import get_host_cpu_name
from threadpoolctl import threadpool_info

from distrt.host import usable_cores, usable_memory
from distrt.ir.arrays import HOST
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import Array, DType
from distrt.kernels.backend import ALIGNMENT, Call, Kernel
from distrt.kernels.cpu import updates
from distrt.kernels.cpu.jit.threads import run_in_parts
from distrt.kernels.cpu.routines import Routine
from distrt.kernels.cpu.table import ACCUMULATING, KernelTable
from distrt.opset.updates import UpdateRule


@cache
def _blas_kinds() -> list[str]:
    """Finding them reads the process's whole memory map, which takes milliseconds."""
    return sorted({str(pool.get("architecture")) for pool in threadpool_info()})


class CpuBackend:
    """Runs every call at once, on the calling thread."""

    def __init__(self) -> None:
        self.xp = HOST
        self.kernels: Mapping[type[Op], Kernel] = KernelTable()
        self.accumulating: frozenset[type[Op]] = ACCUMULATING
        self._held = self._peak = 0
        self._sizes: dict[int, tuple[object, int]] = {}  # each buffer's weak reference, by its id
        self._freed: list[object] = []  # those call back on any thread, so they only append

    def allocate(self, nbytes: int) -> Array:
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        self._count(nbytes)
        reference = weakref.ref(padded, self._freed.append)  # far cheaper than a finalizer
        self._sizes[id(reference)] = reference, nbytes
        start = -padded.__array_interface__["data"][0] % ALIGNMENT
        return padded[start : start + nbytes]

    def window(self, buffer: Array, start: int, dtype: DType, view: View) -> Array:
        if 0 in view.shape:
            return np.empty(view.shape, dtype)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, dtype, buffer, start + view.offset * dtype.itemsize, strides)

    def joined(self, calls: Sequence[Call]) -> list[Call]:
        return [Routine(calls)] if calls else []

    def clear(self, array: Array) -> None:
        run_in_parts(np.ndarray.fill, (array.reshape(-1).view(np.uint8),), 0)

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
        updates.update(rule, lr, step, scale, weight, grad, moments)

    def squared_norm(self, flat: Array) -> float:
        return updates.squared_norm(flat)

    def describe(self) -> tuple[str, int]:
        hardware = f"{get_host_cpu_name()} with {usable_cores()} cores, BLAS for {_blas_kinds()}"
        return hardware, usable_memory()

    def forget_peak(self) -> None:
        self._peak = 0
        self._count(0)

    def peak_bytes(self) -> int:
        return self._peak

    def _count(self, nbytes: int) -> None:
        while self._freed:
            self._held -= self._sizes.pop(id(self._freed.pop()))[1]
        self._held += nbytes
        self._peak = max(self._peak, self._held)

    def finish(self) -> None:
        """Nothing is ever queued."""
