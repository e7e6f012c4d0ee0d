"""Convolution and its gradients, as products that read the padded images in place."""

import itertools
from collections.abc import Iterator

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.conv import depthwise
from distrt.kernels.cpu.conv.contraction import Scattered, contract, in_strips
from distrt.kernels.cpu.conv.frames import Frame, framed, images, offsets, planar
from distrt.kernels.cpu.conv.windows import suits_windows
from distrt.kernels.cpu.parts import add_parts
from distrt.opset.conv import Conv, ConvInputGrad, ConvWeightGrad
from distrt.opset.summing import parts_of
from distrt.opset.window import Window

_MOST_PLACES = 2**18  # in one part of a weight's gradient, which itself adds block by block


def _by_channel(x: Array, groups: int, taps: Array, places: Array) -> Scattered:
    """A dense `[batch, channels, ...]` as `[channels * taps, batch * places]` for each group."""
    (batch, channels), plane = x.shape[:2], x[0, 0].size
    rows = offsets((channels // groups, plane), taps)
    columns = offsets((batch, channels * plane), places)
    return Scattered(x.reshape(-1), rows, columns, channels // groups * plane)


def _patches(site: Site, conv: Conv, x: Array) -> Scattered:
    window, x = planar(conv.window), images(site, x)
    frame, (height, width) = Frame.of(window, x.shape[2:]), window.places(x.shape[2:])
    places = offsets((height, frame.down), (width, 1))
    return _by_channel(framed(site, x, frame), conv.groups, frame.taps, places)


def _outputs(site: Site, conv: Conv, y: Array) -> Scattered:
    return _by_channel(site.dense(y), conv.groups, offsets(), np.arange(y[0, 0].size))


def _filters(site: Site, conv: Conv, weight: Array) -> Scattered:
    count, depth = len(weight) // conv.groups, weight[0].size
    flat = site.dense(weight).reshape(-1)
    return Scattered(flat, offsets((count, depth)), np.arange(depth), count * depth)


def _is_depthwise(conv: Conv, x: Array, y: Array) -> bool:
    return bool(conv.groups == x.shape[1] == y.shape[1])


def conv(op: Conv, site: Site) -> bool:
    if not suits_windows(op.window, site):
        return False
    (x, weight), (y,) = site.operands, site.results
    if _is_depthwise(op, x, y):
        depthwise.convolve(site, op.window, x, weight, y)
    else:
        matrices = _filters(site, op, weight), _patches(site, op, x), _outputs(site, op, y)
        contract(site, *matrices, op.groups)
    return True


def conv_weight_grad(op: ConvWeightGrad, site: Site) -> bool:
    conv = op.conv
    if not suits_windows(conv.window, site):
        return False
    (dy, x), (total,) = site.operands, site.results
    if _is_depthwise(conv, x, dy):
        depthwise.weight_grad(site, conv.window, x, total, dy)
    else:
        # Transposed, the product packs `dy`, which is smaller than the patches.
        patches, outputs = _patches(site, conv, x), _outputs(site, conv, dy).transposed()
        filters = _filters(site, conv, total).transposed()

        def bind_part(part: slice, add: bool) -> None:
            seen = patches._replace(columns=patches.columns[part])
            incoming = outputs._replace(rows=outputs.rows[part])
            contract(site, seen, incoming, filters, conv.groups, add)

        parts = parts_of(outputs.rows.size, _MOST_PLACES, total.dtype)
        add_parts(site, total, site.accumulate, parts, bind_part)
    return True


def conv_input_grad(op: ConvInputGrad, site: Site) -> bool:
    if not suits_windows(op.conv.window, site):
        return False
    (dy, weight), (dx,) = site.operands, site.results
    if _is_depthwise(op.conv, dx, dy):
        depthwise.convolve_back(site, op.conv.window, dx, weight, dy)
    else:
        _convolve_back(site, op.conv, images(site, dx), site.dense(weight), images(site, dy))
    return True


def _phases(window: Window, axis: int, size: int) -> Iterator[tuple[Array, Array, Array]]:
    """The positions of an axis that the same taps reach, those taps, and for each of them the
    place from which it reaches the first position."""
    stride, reach = window.stride[axis], np.arange(window.kernel[axis]) * window.dilation[axis]
    for first in range(min(stride, size)):
        places, misses = np.divmod(first + window.padding[axis][0] - reach, stride)
        if (taps := np.flatnonzero(misses == 0)).size:
            yield np.arange(first, size, stride), taps, places[taps]


def _convolve_back(site: Site, conv: Conv, dx: Array, weight: Array, dy: Array) -> None:
    """Each phase of `dx` is a convolution of `dy`, with stride one, by some of the taps.

    As in the forward pass, a weight that is not finite therefore spoils the edges too.
    """
    window, groups = planar(conv.window), conv.groups
    down, across = (list(_phases(window, axis, dx.shape[2 + axis])) for axis in (0, 1))
    if len(down) * len(across) < window.stride[0] * window.stride[1]:
        site.call(dx.fill, 0)
    if not down or not across:
        return
    top, left = (-min(int(places.min()) for *_, places in axis) for axis in (down, across))
    height = top + max(int(places.max()) + len(rows) for rows, _, places in down)
    width = left + max(int(places.max()) + len(columns) for columns, _, places in across)
    frames = framed(site, dy, Frame((height, 1, width), top, left, offsets(), width))
    filters = _filters(site, conv, weight)
    channels = offsets((weight.shape[1], window.volume))
    for (rows, row_taps, above), (columns, column_taps, before) in itertools.product(down, across):
        depths = offsets(filters.rows, row_taps * window.kernel[1], column_taps)
        taps = offsets((above + top) * width, before + left)
        places = offsets((len(rows), width), (len(columns), 1))
        contract(
            site,
            # In place, each filter gives a tile a few elements, and no CPU fetches those ahead.
            in_strips(site, filters._replace(rows=channels, columns=depths), groups),
            _by_channel(frames, groups, taps, places),
            _by_channel(dx, groups, offsets(), offsets(rows * dx.shape[3], columns)),
            groups,
        )
