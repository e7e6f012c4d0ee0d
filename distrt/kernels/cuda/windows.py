"""Describe a sliding window and its arrays to kernels, as source/windows.cuh has them."""

import numpy as np

from distrt.ir.types import Array, DType, Shape
from distrt.kernels.backend import Site
from distrt.kernels.cuda.walks import steps
from distrt.opset.channels import to_first, to_last
from distrt.opset.window import Window

_AXES = 3
_LARGEST = 2**30  # kernels add two such numbers in 32 bits
_WINDOW, _STEPS = np.dtype([("numbers", "i4", 2 + 6 * _AXES)]), np.dtype([("all", "i8", 2 + _AXES)])


def packed_window(window: Window, x: Shape) -> Array | None:
    """The window over an input of shape `x`, or None if the kernels cannot count that far."""
    before = [pair[0] for pair in window.padding]
    reach = (abs(number) for pair in window.padding for number in pair)
    if window.rank > _AXES or max(*window.stride, *window.dilation, sum(x) + sum(reach)) > _LARGEST:
        return None
    numbers = list(x[:2])
    for point in x[2:], window.places(x[2:]), window.kernel, window.stride, before, window.dilation:
        numbers += [0 if point is before else 1] * (_AXES - window.rank) + list(point)
    return np.array([(numbers,)], _WINDOW)


def with_steps(*arrays: Array | None) -> list[Array | None]:
    """Each array, followed by its strides."""
    arguments = []
    for array in arrays:
        own = (0, 0) if array is None else steps(array, array.shape)
        padded = [*own[:2], *[0] * (2 + _AXES - len(own)), *own[2:]]
        arguments += [array, np.array([(padded,)], _STEPS)]
    return arguments


def scratch_image(site: Site, shape: Shape, dtype: DType) -> Array:
    """A scratch array of `[batch, channels, *sizes]`, whose channels lie last in memory."""
    last = tuple(shape[axis] for axis in to_last(len(shape)))
    return site.scratch(last, dtype).transpose(to_first(len(shape)))
