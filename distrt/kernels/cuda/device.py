"""One GPU: finding it, its memory, and launching kernels on it.

All computing is queued on the device's default stream. CuPy keeps its current stream per thread,
and the default one is the same on every thread, so work stays in order whoever queues it.
"""

from __future__ import annotations

import functools
import importlib
import importlib.resources
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrt.errors import DeviceError, OutOfMemoryError
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, Shape
from distrt.kernels.backend import Call
from distrt.kernels.compiling import COMPILATIONS

CHUNK, WARP, BLOCK, LARGEST_BLOCK = 8, 32, 256, 512  # as in source/common.cuh

FLOATS = {FLOAT16: "float16", BFLOAT16: "bfloat16", FLOAT32: "float", FLOAT64: "double"}
WORDS = {
    np.dtype(np.uint8): "unsigned char",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.uint32): "unsigned",
    np.dtype(np.uint64): "unsigned long long",
}
_HEADERS = {
    "flash": ("tensor_cores.cuh", "tiles.cuh", "dropped_weights.cuh"),
    "grouped": ("tensor_cores.cuh", "squares.cuh"),
    "pools": ("windows.cuh",),
    "trials": ("windows.cuh",),
    "packed": ("stored.cuh",),
    "packed_squares": ("tensor_cores.cuh", "squares.cuh", "stored.cuh"),
    "softmax": ("dropped_weights.cuh",),
}


def load_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            f"a GPU needs CuPy, which cannot be imported ({error}). "
            "Install distrt[gpu] for CUDA 13, or distrt[gpu-cuda12] for CUDA 12."
        ) from error


def device_count() -> int:
    """How many GPUs this process sees: at least one, or else an error that says what is missing."""
    runtime = load_cupy().cuda.runtime
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if "cudaErrorNoDevice" not in str(error):
            raise DeviceError(
                f"a GPU needs an NVIDIA driver that suits the installed CuPy, and none works here "
                f"({error}). Check nvidia-smi. If it shows CUDA 12, install distrt[gpu-cuda12] "
                "in a new environment: distrt[gpu] needs CUDA 13."
            ) from error
        count = 0
    if not count:
        raise DeviceError("the NVIDIA driver shows no GPU. Check CUDA_VISIBLE_DEVICES.")
    return count


def real(dtype: DType) -> DType:
    """The type in which kernels compute values of `dtype`."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Module:
    """A file of kernels, at its element type. Some have a second type, a size or a switch."""

    file: str
    dtype: DType
    target: DType | None = None
    dim: int = 0
    option: bool = False

    def source(self) -> str:
        names = FLOATS | WORDS
        target = self.dtype if self.target is None else self.target
        types = f"#define T {names[self.dtype]}\n#define U {names[target]}\n"
        files = ["common.cuh", *_HEADERS.get(self.file, ()), f"{self.file}.cu"]
        numbers = f"#define DIM {self.dim}\n#define OPTION {self.option:d}\n"
        return types + numbers + "".join(map(_read, files))


@functools.cache
def _read(name: str) -> str:
    return (importlib.resources.files(__package__) / "source" / name).read_text("utf-8")


@dataclass(frozen=True)
class Grid:
    blocks: int
    threads: int

    @staticmethod
    def of_threads(count: int) -> Grid:
        threads = min(BLOCK, WARP * ceil_div(count, WARP))
        return Grid(ceil_div(count, threads), threads)

    @staticmethod
    def of_rows(rows: int, width: int) -> Grid:
        """A block for each row, with a thread for each chunk if the row is not too wide."""
        return Grid(rows, min(LARGEST_BLOCK, WARP * ceil_div(width, WARP * CHUNK)))


@dataclass(frozen=True, eq=False)
class Launch:
    """A call that only queues work on fixed addresses, so that a graph can replay it."""

    gpu: Gpu
    queue: Callable[[Any], object]  # on the stream that it is given

    def __call__(self) -> None:
        self.gpu.activate()
        self.queue(self.gpu.compute)


class Gpu:
    """CuPy's current device is per thread too, so every call from here selects this one first."""

    def __init__(self, index: int) -> None:
        count = device_count()
        if not 0 <= index < count:
            raise DeviceError(f"expected a GPU from 0 to {count - 1}, got gpu:{index}")
        self.index = index
        self.cupy = load_cupy()
        self.runtime = self.cupy.cuda.runtime
        self.properties: dict[str, Any] = self.runtime.getDeviceProperties(index)
        self.bus: str = self.runtime.deviceGetPCIBusId(index)  # names the card within its node
        self.reserved_bytes = 0
        self.compute = self.cupy.cuda.Stream.null
        self.activate: Call = functools.partial(self.runtime.setDevice, index)
        self._modules: dict[Module, Any] = {}
        self._kernels: dict[tuple[Module, str], Any] = {}

    def empty(self, shape: Shape, dtype: DType) -> Array:
        self.activate()
        try:
            return self.cupy.empty(shape, dtype)
        except MemoryError as error:
            raise self._out_of_memory(error) from error

    def reserve(self, nbytes: int) -> Any:
        """Memory for other streams and processes. The pool's may still be in use by queued work."""
        self.activate()
        try:
            memory = self.cupy.cuda.Memory(nbytes)
        except self.runtime.CUDARuntimeError as error:
            if "cudaErrorMemoryAllocation" not in str(error):
                raise
            raise self._out_of_memory(error) from error
        self.reserved_bytes += nbytes
        return memory

    def _out_of_memory(self, error: Exception) -> DeviceError:
        free, total = (f"{size / 2**20:,.0f}" for size in self.runtime.memGetInfo())
        return OutOfMemoryError(
            f"gpu:{self.index} is out of memory, with {free} of {total} MiB free: {error}"
        )

    def view(self, base: Array, offset: int, dtype: DType, shape: Shape, strides: Shape) -> Array:
        """An array over the memory of `base`, with `offset` and `strides` in bytes."""
        return self.cupy.ndarray(shape, dtype, base.data + offset, strides)

    def clearer(self, array: Array, byte: int = 0) -> Launch:
        """A call that fills a dense array with zeros, or with another byte."""
        fill = self.runtime.memsetAsync
        return Launch(self, lambda stream: fill(array.data.ptr, byte, array.nbytes, stream.ptr))

    def copy(self, target: int, source: int, nbytes: int, stream: Any = None) -> None:
        """Between two addresses on this device, which must be the current one."""
        within = self.runtime.memcpyDeviceToDevice
        self.runtime.memcpyAsync(target, source, nbytes, within, (stream or self.compute).ptr)

    def launcher(self, module: Module, name: str, grid: Grid, *arguments: object) -> Launch:
        """A call that queues a kernel. Python's numbers are passed as 64 bits, and None as null."""
        kernel = self._kernel(module, name)
        blocks, threads, packed = (grid.blocks,), (grid.threads,), tuple(map(_argument, arguments))
        return Launch(self, lambda stream: kernel(blocks, threads, packed, stream=stream))

    def _kernel(self, module: Module, name: str) -> Any:
        if (module, name) not in self._kernels:
            self.activate()
            if module not in self._modules:  # CuPy compiles it once, and keeps it on disk
                self._modules[module] = self.cupy.RawModule(code=module.source())
            with COMPILATIONS.one():
                self._kernels[module, name] = self._modules[module].get_function(name)
        return self._kernels[module, name]


def _argument(value: object) -> object:
    if isinstance(value, int):
        return np.int64(value)
    return np.float64(value) if isinstance(value, float) else value
