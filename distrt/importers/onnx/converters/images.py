"""Convolution, pooling and sampling."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distrt.errors import UnsupportedOpError
from distrt.importers.constants import Static, choice, ints, positions
from distrt.importers.decompositions import images
from distrt.importers.decompositions.ranks import vector_norm
from distrt.importers.limits import MAX_TABLE_ELEMENTS, check_shape
from distrt.importers.onnx.dtypes import widened
from distrt.importers.source import Row
from distrt.ir.types import Array, Shape
from distrt.ops.convolution import avg_pool, conv, conv_transpose, max_pool
from distrt.ops.padding import pad
from distrt.ops.scatter import put_along_axis
from distrt.tracing.expr import Expr
from distrt.tracing.indexing import take, take_along_axis

Sizes = Sequence[int]
Pairs = list[tuple[int, int]]

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class _Sliding:
    """The attributes that all sliding windows have, with one entry for each spatial axis."""

    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    pads: Pairs

    @staticmethod
    def of(
        sizes: Shape, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
    ) -> "_Sliding":
        rank = len(sizes)
        ones, flat = [1] * rank, pads or [0] * (2 * rank)
        for numbers in (kernel, strides, dilations, pads):
            check_shape([max(numbers, default=0)], MAX_TABLE_ELEMENTS)
        pairs = list(zip(flat[:rank], flat[rank:], strict=True))
        window = _Sliding(kernel, strides or ones, dilations or ones, pairs)
        if choice("auto_pad", auto_pad, *_AUTO_PADS) == "NOTSET":
            return window
        axes = zip(sizes, window.strides, window.extents, strict=True)
        totals = [max(extent - 1 - (size - 1) % step, 0) for size, step, extent in axes]
        pairs[:] = [_halves(total * (auto_pad != "VALID"), auto_pad) for total in totals]
        return window

    @property
    def extents(self) -> list[int]:
        return [(k - 1) * gap + 1 for k, gap in zip(self.kernel, self.dilations, strict=True)]

    def spread(self, sizes: Shape) -> list[int]:
        """The sizes, padding included, over which the window would take this many places."""
        axes = zip(sizes, self.strides, self.extents, strict=True)
        return [(size - 1) * step + extent for size, step, extent in axes]

    def largest(self, x: Expr, ceil_mode: int) -> Expr:
        return max_pool(x, self.kernel, self.strides, self.pads, self.dilations, bool(ceil_mode))

    def overhangs(self, x: Expr) -> bool:
        return self.largest(x, ceil_mode=1).shape != self.largest(x, ceil_mode=0).shape

    def cells(self, sizes: Shape, places: Shape) -> Array:
        """`[kernel, places]` of positions in the flattened image, with -1 in the padding."""
        axes = zip(sizes, self.spread(places), self.pads, strict=True)
        widths = [(before, whole - size - before) for size, whole, (before, _) in axes]
        check_shape(self.spread(places), MAX_TABLE_ELEMENTS)
        image = np.pad(positions(math.prod(sizes)).reshape(sizes) + 1, np.maximum(widths, 0)) - 1
        image = image[tuple(map(slice, self.spread(places)))]
        table = images.patch_positions(image.shape, self.kernel, self.strides, self.dilations)
        return image.ravel()[table]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def convolve(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),  # the weight tells it
    pads: Sizes = (),
    strides: Sizes = (),
) -> Expr:
    window = _Sliding.of(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    return conv(x, weight, bias, window.strides, window.pads, window.dilations, group)


def _conv_transpose(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Expr:
    sizes = x.shape[2:]
    window = _Sliding.of(sizes, weight.shape[2:], strides, dilations, pads, auto_pad)
    pairs, extra = window.pads, np.array(output_padding or [0] * len(sizes))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(sizes) :] or np.multiply(sizes, window.strides)
        totals = extra + window.spread(sizes) - wanted
        pairs = [_halves(max(total, 0), auto_pad) for total in totals.tolist()]
        extra = extra + np.maximum(-totals, 0)
    return conv_transpose(
        x, weight, bias, window.strides, pairs, extra.tolist(), window.dilations, group
    )


def _max_pool(
    x: Expr,
    *,
    kernel_shape: Sizes,
    outputs: Sequence[bool],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> Expr | tuple[Expr, Expr]:
    lead, sizes = x.shape[:2], x.shape[2:]
    window = _Sliding.of(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    y = window.largest(x, ceil_mode)
    if not any(outputs[1:]):
        return y
    cells, area = window.cells(sizes, y.shape[2:]), math.prod(sizes)
    wins = (_patches(x, cells) == y.reshape(*lead, 1, cells.shape[1])) & (cells >= 0)
    if storage_order:
        cells = positions(area).reshape(sizes[::-1]).T.ravel()[cells]
    within = take_along_axis(cells[None, None], wins.argmax(2, keepdims=True), 2)
    starts = positions(math.prod(lead)).reshape(*lead, 1, 1) * area
    return y, (within + starts).reshape(y.shape)


def _patches(x: Expr, cells: Array) -> Expr:
    flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return take(pad(flat, [(0, 0), (0, 0), (0, 1)]), cells, 2)


def average_pool(
    x: Expr,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Expr:
    window = _Sliding.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    check_shape(np.add(x.shape[2:], np.sum(window.pads, 1)).tolist(), MAX_TABLE_ELEMENTS)
    is_dilated = max(window.dilations) > 1
    if is_dilated and count_include_pad and ceil_mode and window.overhangs(x):
        raise UnsupportedOpError(
            "runtimes disagree on what count_include_pad counts in a dilated window that "
            "ceil_mode lets hang over the end"
        )
    modes = bool(ceil_mode), bool(count_include_pad)
    return avg_pool(x, window.kernel, window.strides, window.pads, *modes, window.dilations)


def _lp_pool(
    x: Expr,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    p: int = 2,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Expr:
    window = _Sliding.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    shape = window.largest(x, ceil_mode).shape
    patches = _patches(widened(x), window.cells(x.shape[2:], shape[2:]))
    return vector_norm(patches, p, 2, False).astype(x.dtype).reshape(shape)


def _global_lp_pool(x: Expr, *, p: int = 2) -> Expr:
    return vector_norm(widened(x), p, range(2, x.ndim), True).astype(x.dtype)


def _max_unpool(
    x: Expr,
    indices: Expr,
    output_shape: Static = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Expr:
    window = _Sliding.of(x.shape[2:], kernel_shape, strides, (), pads, "NOTSET")
    sizes = np.subtract(window.spread(x.shape[2:]), np.sum(window.pads, 1)).tolist()
    shape = ints(output_shape) or [*x.shape[:2], *sizes]
    check_shape(shape, MAX_TABLE_ELEMENTS)
    blank = x.scalar(0).broadcast_to([math.prod(shape)])
    return put_along_axis(blank, indices.reshape(-1), x.reshape(-1), 0).reshape(shape)


def _columns_to_image(
    x: Expr,
    image_shape: Static,
    block_shape: Static,
    *,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Expr:
    sizes = tuple(ints(image_shape))
    window = _Sliding.of(sizes, ints(block_shape), strides, dilations, pads, "NOTSET")
    return images.fold(x, sizes, window.kernel, window.strides, window.pads, window.dilations)


def _depth_to_space(x: Expr, *, blocksize: int, mode: str = "DCR") -> Expr:
    if choice("mode", mode, "DCR", "CRD") == "DCR":
        x = images.channel_shuffle(x, blocksize**2)
    return images.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Expr, *, blocksize: int, mode: str = "DCR") -> Expr:
    y = images.pixel_unshuffle(x, blocksize)
    return (
        y if choice("mode", mode, "DCR", "CRD") == "CRD" else images.channel_shuffle(y, x.shape[1])
    )


def _grid_sample(
    x: Expr,
    grid: Expr,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Expr:
    blend = (
        "nearest"
        if choice("mode", mode, "linear", "bilinear", "nearest") == "nearest"
        else "bilinear"
    )
    return images.grid_sample(x, grid, blend, padding_mode, bool(align_corners)).astype(x.dtype)


ROWS: Mapping[str, Row] = {
    "Conv": convolve,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": average_pool,
    "LpPool": _lp_pool,
    "MaxUnpool": _max_unpool,
    "GlobalMaxPool": lambda x: x.max(range(2, x.ndim), keepdims=True),
    "GlobalAveragePool": lambda x: x.mean(range(2, x.ndim), keepdims=True),
    "GlobalLpPool": _global_lp_pool,
    "Col2Im": _columns_to_image,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "GridSample": _grid_sample,
    "AffineGrid": lambda theta, size, align_corners=0: images.affine_grid(
        theta, ints(size)[2:], bool(align_corners)
    ),
}
