"""Where the elements of a view lie in the buffer that it looks at."""

from __future__ import annotations

from dataclasses import dataclass

from distrt.ir.types import Shape


@dataclass(frozen=True, slots=True)
class View:
    """A shape, with strides and an offset that are counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, offset: int = 0) -> View:
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= max(size, 1)
        return View(shape, tuple(reversed(strides)), offset)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in `shape`, or None if that takes a copy."""
        if 0 in shape:
            return View.dense(shape)
        runs: list[list[int]] = []  # size and stride of evenly spaced stretches, fastest first
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1][0] *= size
            elif size != 1:
                runs.append([size, stride])
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop(0)
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(shape, tuple(reversed(strides)), self.offset)
