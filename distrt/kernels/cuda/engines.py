"""Choose cuDNN's engine for each convolution, and trust none before it has passed a trial."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.backend import aligned
from distrt.kernels.cuda import cudnn
from distrt.kernels.cuda.cudnn import Convolution, Cudnn, CudnnError, Engine, Kind
from distrt.kernels.cuda.device import BLOCK, Gpu, Grid, Launch, Module
from distrt.kernels.cuda.graphs import Replay
from distrt.kernels.cuda.windows import packed_window, with_steps

logger = logging.getLogger(__name__)

# For each operation, the place of its result among input, weight and output, and its `Side` in
# source/trials.cu.
RESULTS = {
    Kind.OPERATION_CONVOLUTION_BACKWARD_DATA: 0,
    Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER: 1,
    Kind.OPERATION_CONVOLUTION_FORWARD: 2,
}
_WORKSPACE_ALIGNMENT = 256  # as cudaMalloc gives
_MOST_TRIALS, _REMEMBERED = 8, 1024
_SAMPLES, _FEWEST_SAMPLES, _MOST_TERMS, _LONG_SUM = 4096, 256, 2**28, 2**13
_BYTE = np.dtype(np.uint8)


def workspace_bytes(engine: Engine) -> int:
    return engine.workspace_bytes + _WORKSPACE_ALIGNMENT


def most_workspace(array_bytes: int) -> int:
    """What an engine may have: room to rearrange and pad its three arrays, and for partial sums."""
    return array_bytes * 5 // 4 + 2**21


def launcher(gpu: Gpu, engine: Engine, arrays: Sequence[Array], workspace: Array) -> Launch:
    """A call that runs `engine` on the input, weight and output."""
    start = workspace.data.ptr + -workspace.data.ptr % _WORKSPACE_ALIGNMENT
    queue = engine.at([array.data.ptr for array in arrays], start)

    def convolve(stream: Any, _owners: object = (arrays, workspace)) -> None:
        queue(stream.ptr)

    return Launch(gpu, convolve)


class Engines:
    """The choice depends only on the convolution, the card and the library, and never on a timing
    or on free memory. A worker that replaces this one therefore computes the same bits.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._chosen: dict[Convolution, Engine | None] = {}

    def choose(self, convolution: Convolution) -> Engine | None:
        self._gpu.activate()
        if self._cudnn is None or packed_window(convolution.window, convolution.shapes[0]) is None:
            return None
        if convolution not in self._chosen:
            if len(self._chosen) == _REMEMBERED:
                del self._chosen[next(iter(self._chosen))]
            self._chosen[convolution] = self._first_that_passes(self._cudnn, convolution)
            # The trial's arrays are in no plan, so their memory goes back at once.
            self._gpu.cupy.get_default_memory_pool().free_all_blocks()
        return self._chosen[convolution]

    @cached_property
    def _cudnn(self) -> Cudnn | None:
        library = cudnn.load()
        try:
            return None if library is None else Cudnn(library)
        except CudnnError as error:
            logger.warning("convolutions will be slow, since cuDNN does not start (%s)", error)
            return None

    def _first_that_passes(self, handle: Cudnn, convolution: Convolution) -> Engine | None:
        nbytes = sum(map(math.prod, convolution.shapes)) * convolution.dtype.itemsize
        most, why = most_workspace(nbytes), "it has no exact and repeatable engine"
        fitting = (one for one in handle.engines(convolution) if workspace_bytes(one) <= most)
        try:
            for engine in itertools.islice(fitting, _MOST_TRIALS):
                if self._passes(convolution, engine):
                    return engine
                why = "its engines failed their trials"
        except CudnnError as error:
            why = str(error)
        x, weight, _ = map(list, convolution.shapes)
        logger.warning("cuDNN is not used to convolve %s with %s: %s", x, weight, why)
        return None

    def _passes(self, convolution: Convolution, engine: Engine) -> bool:
        """Run it at its full size, as a step will: once directly, and then from a CUDA graph."""
        gpu, arrays = self._gpu, self._made_up(convolution)
        workspace = gpu.empty((workspace_bytes(engine),), _BYTE)
        differs = gpu.empty((1,), np.dtype(np.int32))
        gpu.clearer(differs)()
        compare = self._comparer(convolution, arrays, differs)
        try:
            run = Replay([launcher(gpu, engine, arrays, workspace)])
            for _ in range(2):
                for array in (arrays[RESULTS[convolution.kind]], workspace):
                    gpu.clearer(array, 0xFF)()  # NaN, which shows what is read or left unwritten
                run()
                compare()
        except CudnnError:
            return False
        except gpu.runtime.CUDARuntimeError as error:
            if "Capture" not in str(error):
                raise
            return False
        return not differs.item()

    def _made_up(self, convolution: Convolution) -> list[Array]:
        """The operands look at one array of random numbers, from different starts."""
        gpu, dtype, result = self._gpu, convolution.dtype, RESULTS[convolution.kind]
        sizes, gap = list(map(math.prod, convolution.shapes)), aligned(1)
        own = gpu.empty((sizes.pop(result),), dtype)
        numbers = gpu.empty((max(sizes) + 2 * gap,), dtype)
        grid = Grid.of_threads(numbers.size)
        gpu.launcher(Module("trials", dtype), "fill", grid, numbers, numbers.size)()
        arrays = []
        for place, view in enumerate(convolution.views):
            base, start = (own, 0) if place == result else (numbers, place * gap)
            strides = tuple(stride * dtype.itemsize for stride in view.strides)
            arrays.append(gpu.view(base, start, dtype, view.shape, strides))
        return arrays

    def _comparer(self, convolution: Convolution, arrays: list[Array], differs: Array) -> Launch:
        (x, weight, y), side = arrays, RESULTS[convolution.kind]
        size = arrays[side].size
        terms = max(1, y.size * (weight.size // len(weight)) // size)  # for one element
        samples = min(size, _SAMPLES, max(_FEWEST_SAMPLES, _MOST_TERMS // terms))
        by_blocks = terms >= _LONG_SUM
        grid = Grid(samples, BLOCK) if by_blocks else Grid.of_threads(samples)
        described = differs, packed_window(convolution.window, x.shape), *with_steps(*arrays)
        numbers = side, len(weight), x.shape[1] // weight.shape[1], size, samples, by_blocks
        return self._gpu.launcher(Module("trials", x.dtype), "compare", grid, *described, *numbers)
