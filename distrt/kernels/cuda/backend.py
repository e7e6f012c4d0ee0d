"""A GPU as a worker's device."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from distrt.ir.arrays import ArrayModule
from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import FLOAT64, HALVES, Array, DType
from distrt.kernels.backend import Call, Kernel, Site, bind
from distrt.kernels.blocks import binding as blocks
from distrt.kernels.cuda import (
    channels,
    class_shares,
    convolutions,
    generation,
    graphs,
    grouped,
    packed,
    pointwise,
    pools,
    products,
    rows,
    sums,
)
from distrt.kernels.cuda.arrays import CudaArrays
from distrt.kernels.cuda.device import BLOCK, CHUNK, Gpu, Grid, Module, ceil_div, device_count
from distrt.kernels.cuda.transfers import Downloads, Uploads
from distrt.opset.channels import ChannelsLast, to_first
from distrt.opset.elementwise import Cast, Identity
from distrt.opset.grouped import GroupedOuter
from distrt.opset.index import TakeGrad
from distrt.opset.linalg import MatMul
from distrt.opset.norms import LayerNormWeightGrad
from distrt.opset.reduce import Sum
from distrt.opset.updates import SgdRule, UpdateRule
from distrt.opset.widened import Widened

__all__ = ["CudaBackend", "device_count"]

_NORM_BLOCKS = 1024


def _widened(op: Widened, site: Site) -> bool:
    """The kernels that sum write whichever type their result has."""
    is_half = site.operands[0].dtype in HALVES
    return is_half and site.backend.kernels[type(op.op)](op.op, site)


def _channels_last(op: ChannelsLast, site: Site) -> bool:
    """The kernels of convolutions and pools write a result of any strides."""
    inner = replace(site, results=[y.transpose(to_first(y.ndim)) for y in site.results])
    bind(op.op, inner)
    site.used = inner.used
    return True


class Background(Protocol):
    """Something, such as a link, whose work goes on beside the computing."""

    def finish(self) -> None:
        """Wait for that work, and raise its error."""


class CudaBackend:
    """Queues every call. Only `download`, `squared_norm` and `finish` wait for the device."""

    def __init__(self, index: int) -> None:
        self.gpu = Gpu(index)
        self._arrays = CudaArrays(self.gpu)
        self.xp: ArrayModule = self._arrays
        self.kernels: Mapping[type[Op], Kernel] = (
            pointwise.KERNELS
            | products.KERNELS
            | grouped.KERNELS
            | packed.KERNELS
            | generation.KERNELS
            | rows.KERNELS
            | class_shares.KERNELS
            | sums.KERNELS
            | convolutions.KERNELS
            | pools.KERNELS
            | channels.KERNELS
            | blocks.KERNELS
            | {Widened: _widened, ChannelsLast: _channels_last}
        )
        self.accumulating: frozenset[type[Op]] = frozenset(
            {MatMul, GroupedOuter, Sum, TakeGrad, LayerNormWeightGrad, Cast, Identity, Widened}
        )
        self.uploads, self.downloads = Uploads(self.gpu), Downloads(self.gpu)
        self.background = weakref.WeakSet[Background]()
        self._peak_bytes = 0

    def allocate(self, nbytes: int) -> Array:
        return self.gpu.empty((nbytes,), np.dtype(np.uint8))

    def window(self, buffer: Array, start: int, dtype: DType, view: View) -> Array:
        if 0 in view.shape:
            return self.gpu.empty(view.shape, dtype)
        offset = start + view.offset * dtype.itemsize
        strides = tuple(stride * dtype.itemsize for stride in view.strides)
        return self.gpu.view(buffer, offset, dtype, view.shape, strides)

    def joined(self, calls: Sequence[Call]) -> list[Call]:
        return graphs.joined(calls)

    def clear(self, array: Array) -> None:
        self.gpu.clearer(array)()

    def upload(self, target: Array, source: Array) -> None:
        self.uploads.copy(target, source)

    def download(self, array: Array) -> Array:
        return self.downloads.fetch(array)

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
        if not weight.size:
            return
        if isinstance(rule, SgdRule):
            name, state = "sgd", [moments[0] if moments else None, int(rule.nesterov)]
        else:
            name, state = "adam", list(moments)
        numbers = rule.coefficients(lr, step)
        module, grid = (
            Module("updates", weight.dtype),
            Grid.of_threads(ceil_div(weight.size, CHUNK)),
        )
        arguments = weight, grad, *state, weight.size, *map(float, (scale, *numbers))
        self.gpu.launcher(module, name, grid, *arguments)()

    def squared_norm(self, flat: Array) -> float:
        if not flat.size:
            return 0.0
        grid = Grid(min(_NORM_BLOCKS, ceil_div(flat.size, BLOCK * CHUNK)), BLOCK)
        partial, module = self.gpu.empty((grid.blocks,), FLOAT64), Module("updates", flat.dtype)
        self.gpu.launcher(module, "sum_squares", grid, partial, flat, flat.size)()
        return float(self.download(partial).sum())

    def describe(self) -> tuple[str, int]:
        self.gpu.activate()
        return str(self.gpu.properties["name"]), int(self.gpu.runtime.memGetInfo()[1])

    def forget_peak(self) -> None:
        self.gpu.activate()
        self.gpu.cupy.get_default_memory_pool().free_all_blocks()
        self._peak_bytes = 0

    def peak_bytes(self) -> int:
        self.gpu.activate()
        pooled: int = self.gpu.cupy.get_default_memory_pool().total_bytes()  # it seldom shrinks
        self._peak_bytes = max(self._peak_bytes, pooled + self.gpu.reserved_bytes)
        return self._peak_bytes

    def finish(self) -> None:
        # Links come first. They know whom they wait for, and a broken one leaves nonsense for
        # checks to fail on.
        try:
            with contextlib.ExitStack() as stack:
                for work in self.background:
                    stack.callback(work.finish)
        finally:
            (number,) = self.download(self._arrays.failure).tolist()
            if number:
                self.clear(self._arrays.failure)
        if number:
            raise self._arrays.error(number)
