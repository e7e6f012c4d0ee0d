"""Convolution as matrix products over unfolded patches, a piece of the batch at a time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distrt.ir.types import FLOAT32, Array, Shape
from distrt.kernels.backend import Site
from distrt.kernels.cpu import depthwise
from distrt.kernels.cpu.compiler import Dense3, Dense4, f32, loop
from distrt.kernels.cpu.matmul import bind_product
from distrt.kernels.cpu.windows import (
    Taps,
    add_tap,
    planes,
    read_tap,
    suits_windows,
    tap_table,
)
from distrt.opset.conv import Conv, ConvInputGrad, ConvWeightGrad

_PIECE_ELEMENTS = 2**18  # the patches of a piece should still be cached when BLAS reads them
_LEAST_PLACES = 512  # but a piece must be wide enough to repay packing the weight


@loop
def _unfold(x: Dense3, taps: Taps, first_row: int, patches: Dense4) -> None:
    for c in range(x.shape[1]):
        for t in range(taps.shape[0]):
            for n in range(x.shape[0]):
                read_tap(x[n, c], taps[t], first_row, f32(0), patches[c, t, n])


@loop
def _fold(x: Dense3, taps: Taps, first_row: int, patches: Dense4) -> None:
    for c in range(x.shape[1]):
        for t in range(taps.shape[0]):
            for n in range(x.shape[0]):
                add_tap(x[n, c], taps[t], first_row, patches[c, t, n])


@dataclass(frozen=True)
class _Piece:
    """Several whole images, or some rows of one. It serves the input and its gradient alike."""

    site: Site
    x: Array  # [images, in, plane]
    y: Array  # [out, images, places]
    taps: Array
    first_row: int
    patches: Array  # [in, volume, images, places]: scratch, or `x` itself
    outputs: Array  # [out, images, places]: scratch, or `y` itself

    def matrices(self, groups: int) -> tuple[Array, Array]:
        """The patches and the outputs, each as `[groups, rows, images * places]`."""
        shape = (groups, -1, math.prod(self.y.shape[1:]))
        return self.patches.reshape(shape, copy=False), self.outputs.reshape(shape, copy=False)

    def unfold(self) -> None:
        if not np.may_share_memory(self.patches, self.x):
            self.site.call(_unfold(), self.x, self.taps, self.first_row, self.patches)

    def fold(self) -> None:
        if not np.may_share_memory(self.patches, self.x):
            if not self.first_row:
                self.site.call(self.x.fill, 0)
            self.site.call(_fold(), self.x, self.taps, self.first_row, self.patches)

    def copy(self, target: Array, source: Array) -> None:
        if target is not source:
            self.site.call(np.copyto, target, source)


def _even_step(size: int, most: int) -> int:
    """The step, of at least 1 and at most `most`, that cuts `size` into the most equal parts."""
    return math.ceil(size / math.ceil(size / max(most, 1)))


def _pieces(site: Site, conv: Conv, x: Array, y: Array) -> Iterator[_Piece]:
    (batch, channels), window = x.shape[:2], conv.window
    height, width = (1, *y.shape[2:])[-2:]
    places = max(_PIECE_ELEMENTS // (channels * window.volume), _LEAST_PLACES)
    if window.is_pointwise:  # an image is its own patches, so only small ones are worth joining
        places = max(_LEAST_PLACES, height * width)
    images, rows = (
        _even_step(batch, places // (height * width)),
        _even_step(height, places // width),
    )
    taps, x, y = tap_table(window, x.shape[2:]), planes(site, x), planes(site, y)
    patch_room = site.scratch((channels * window.volume * images * rows * width,), FLOAT32)
    output_room = site.scratch((y.shape[1] * images * rows * width,), FLOAT32)
    for image, row in itertools.product(range(0, batch, images), range(0, height, rows)):
        inputs = x[image : image + images]
        part = y[image : image + images, :, row * width : (row + rows) * width].swapaxes(0, 1)
        shape, alone = (channels, window.volume, *part.shape[1:]), len(inputs) == 1
        patches = _carve(inputs if alone and window.is_pointwise else patch_room, shape)
        outputs = part if alone else _carve(output_room, part.shape)
        yield _Piece(site, inputs, part, taps, row, patches, outputs)


def _carve(room: Array, shape: Shape) -> Array:
    return room.reshape(-1)[: math.prod(shape)].reshape(shape)


def _is_depthwise(conv: Conv, x: Array, y: Array) -> bool:
    return bool(conv.groups == x.shape[1] == y.shape[1])


def conv(op: Conv, site: Site) -> bool:
    if not suits_windows(op.window, site):
        return False
    (x, weight), (y,) = site.operands, site.results
    if _is_depthwise(op, x, y):
        depthwise.convolve(site, op.window, x, weight, y)
        return True
    filters = op.filters(site.dense(weight))
    for piece in _pieces(site, op, x, y):
        patches, outputs = piece.matrices(op.groups)
        piece.unfold()
        bind_product(site, filters, patches, outputs)
        piece.copy(piece.y, piece.outputs)
    return True


def conv_input_grad(op: ConvInputGrad, site: Site) -> bool:
    if not suits_windows(op.conv.window, site):
        return False
    (dy, weight), (dx,) = site.operands, site.results
    if _is_depthwise(op.conv, dx, dy):
        depthwise.convolve_back(site, op.conv.window, dx, weight, dy)
        return True
    filters = op.conv.filters(site.dense(weight)).swapaxes(1, 2)
    for piece in _pieces(site, op.conv, dx, dy):
        patches, outputs = piece.matrices(op.conv.groups)
        piece.copy(piece.outputs, piece.y)
        bind_product(site, filters, outputs, patches)
        piece.fold()
    return True


def conv_weight_grad(op: ConvWeightGrad, site: Site) -> bool:
    if not suits_windows(op.conv.window, site):
        return False
    (dy, x), (total,) = site.operands, site.results
    if _is_depthwise(op.conv, x, dy):
        depthwise.weight_grad(site, op.conv.window, x, total, dy)
        return True
    for number, piece in enumerate(_pieces(site, op.conv, x, dy)):
        patches, outputs = piece.matrices(op.conv.groups)
        piece.unfold()
        piece.copy(piece.outputs, piece.y)
        accumulate = site.accumulate or number > 0
        bind_product(site, outputs, patches.swapaxes(1, 2), op.conv.filters(total), accumulate)
    return True
