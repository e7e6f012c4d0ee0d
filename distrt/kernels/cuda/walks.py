"""Describe strided arrays to the kernels that visit every element, and copy with one of them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from distrt.ir.types import Array, Shape
from distrt.kernels.backend import Call
from distrt.kernels.cuda.device import CHUNK, FLOATS, Gpu, Grid, Module, ceil_div

_RANK, _ARRAYS = 6, 4
_WALK = np.dtype([("rank", "i8"), ("shape", "i8", _RANK), ("strides", "i8", (_ARRAYS, _RANK))])
_MOST_CHUNKS = 2**31  # kernels number them in 32 bits


def steps(array: Array, shape: Shape) -> Shape:
    """The strides, in elements, of `array` broadcast to `shape`."""
    pairs = zip(array.shape, array.strides, strict=True)
    own = tuple(0 if size == 1 else stride // array.itemsize for size, stride in pairs)
    return (0,) * (len(shape) - len(own)) + own


def memory_order(array: Array) -> Shape:
    """The axes, from the longest stride to the shortest."""
    return tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def pack(shape: Shape, strides: Sequence[Shape]) -> Array:
    """The `Walk` of source/common.cuh. CuPy passes an array of one record by value."""
    walk = np.zeros(1, _WALK)
    walk["rank"] = len(shape)
    walk["shape"][0, : len(shape)] = shape[::-1]
    for number, one in enumerate(strides):
        walk["strides"][0, number, : len(shape)] = one[::-1]
    return walk


def plan_walk(shape: Shape, strides: Sequence[Shape]) -> tuple[Grid, Array] | None:
    """A thread for each chunk, over as few axes as possible. None if a kernel cannot do it."""
    axes: list[tuple[int, Shape]] = []
    for size, *own in zip(shape, *strides, strict=True):
        if axes and axes[-1][1] == tuple(size * step for step in own):
            axes[-1] = (axes[-1][0] * size, tuple(own))
        elif size != 1:
            axes.append((size, tuple(own)))
    sizes, by_axis = zip(*(axes or [(1, (0,) * len(strides))]), strict=True)
    chunks = math.prod(sizes[:-1]) * ceil_div(sizes[-1], CHUNK)
    if len(sizes) > _RANK or not 0 < chunks <= _MOST_CHUNKS:
        return None
    return Grid.of_threads(chunks), pack(sizes, list(zip(*by_axis, strict=True)))


def walker(
    gpu: Gpu, module: Module, name: str, arrays: Sequence[Array | None], *more: object
) -> Call | None:
    """Launch a kernel that writes the first of `arrays`, to which the others broadcast."""
    assert arrays[0] is not None
    shape = arrays[0].shape
    strides = [(0,) * len(shape) if array is None else steps(array, shape) for array in arrays]
    planned = plan_walk(shape, strides)
    return gpu.launcher(module, name, *planned, *arrays, *more) if planned else None


def copier(gpu: Gpu, target: Array, source: Array) -> Call:
    """A call that copies `source`, of any strides and type, into `target`."""
    module = None
    if source.dtype == target.dtype:
        module = Module("copy", np.dtype(f"u{source.itemsize}"))
    elif source.dtype in FLOATS and target.dtype in FLOATS:
        module = Module("copy", source.dtype, target.dtype)
    launch = walker(gpu, module, "copy", [target, source], False) if module else None
    return launch or partial(copy_now, gpu, target, source)


def copy_now(gpu: Gpu, target: Array, source: Array, casting: str = "unsafe") -> None:
    gpu.activate()
    gpu.cupy.copyto(target, source, casting)
