"""A float32 product on one thread, for the shapes of micro-batches.

It packs the right operand a block at a time, and reads the left one where it lies. What it needs
next is fetched while it multiplies. With few rows to share the packing of a weight, it computes the
transposed product, so that the rows are packed and the weight is read once, in place.
"""

from functools import partial
from typing import Annotated, TypeAlias

from numba import types

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.gemm.panels import (
    HEIGHT,
    SHORT_DEPTH,
    WIDTH,
    copy_across,
    multiply_panels,
    pack,
    tiles_across,
)
from distrt.kernels.cpu.gemm.prefetch import fetch, idle, through
from distrt.kernels.cpu.jit.compiler import Dense3, inline, loop
from distrt.kernels.cpu.jit.tiles import LANES

THIN_ROWS = 96
_BLOCK = 1 << 16  # elements, of which two or three lots stay in a core's own cache
_DEPTH, _LEAST_DEPTH = 256, 32
_COPIED_DEPTH = 4096 // WIDTH  # so that copied rows stay in the first cache beside a panel
_GROUP = 16  # rows of a transposed left operand that are copied together: a cache line of each
# A transposed product with this many idle lanes gains nothing over packing a weight. Narrow tiles
# never gain on one with dense rows, since they miss the first cache at every step.
_ROW_PACKING, _COLUMN_PACKING = 6 if LANES == 16 else 0, 13

_Matrix: TypeAlias = Annotated[Array, types.float32[:, :]]
_tiled_loop = partial(loop, variant=str(LANES))


@inline
def _multiply_block(
    a: Array, panels: Array, c: Array, add: bool, following: Array, group: Array
) -> None:
    """Meanwhile it fetches the `following` block, and what the next strip will miss most."""
    (rows, depth), across = a.shape, tiles_across(c.shape[1])
    far = through(following, across * -(-rows // HEIGHT), depth, panels)
    height = _GROUP if group.size else rows
    for i in range(0, rows, height):
        strips, near, pitch = a[i : i + height], idle(panels), 0
        if depth <= SHORT_DEPTH and c.shape[1] > THIN_ROWS:
            near = through(c[i + HEIGHT : i + 2 * HEIGHT], across, depth, panels)
            pitch = HEIGHT * c.strides[0]
        elif group.size:
            near = through(a[i + _GROUP : i + 2 * _GROUP], across, depth, panels)
        elif a.strides[1] == a.itemsize:
            near = through(a[HEIGHT : 2 * HEIGHT], across, depth, panels)
            pitch = HEIGHT * a.strides[0]
        if group.size:
            pack(strips.T, group)
            strips = group[0, :depth, : len(strips)].T
        far = multiply_panels(strips, panels, c[i : i + height], add, near, pitch, far)


@_tiled_loop
def _product(
    a: _Matrix, b: _Matrix, accumulate: bool, c: _Matrix, panels: Dense3, group: Dense3
) -> None:
    """With room in `group`, rows of `a` are copied there before they are multiplied."""
    (depth, width), block_width, block_depth = b.shape, panels.shape[0] * WIDTH, panels.shape[1]
    walks_columns = a.strides[1] != a.itemsize and not group.size
    if walks_columns:
        fetch(a[:, :block_depth].T, panels[0, 0])
    for left in range(0, width, block_width):
        for first in range(0, depth, block_depth):
            right, last = left + block_width, first + block_depth
            pack(b[first:last, left:right], panels)
            if last >= depth:
                following = b[:block_depth, right : right + block_width]
            elif walks_columns:
                following = a[:, last : last + block_depth]
            else:
                following = b[last : last + block_depth, left:right]
            add = accumulate or first > 0
            _multiply_block(a[:, first:last], panels, c[:, left:right], add, following, group)


@_tiled_loop
def _copy(source: _Matrix, target: _Matrix) -> None:
    copy_across(source, target)


def bind_packed(site: Site, a: Array, b: Array, c: Array, accumulate: bool) -> None:
    """For float32 matrices that are not empty. The rows of `c` are dense."""
    rows, width = c.shape
    packing = _ROW_PACKING if b.strides[1] == b.itemsize else _COLUMN_PACKING
    if rows <= THIN_ROWS < width and b.size > _BLOCK and -rows % LANES < packing:
        _bind_transposed(site, a, b, c, accumulate)
    else:
        _bind_straight(site, a, b, c, accumulate)


def _bind_straight(site: Site, a: Array, b: Array, c: Array, accumulate: bool) -> None:
    # A tile fetches from one run of the next block, so fewer tiles need longer runs.
    if len(a) >= HEIGHT * WIDTH:
        most = _DEPTH
    elif b.strides[1] == b.itemsize:
        most = min(_DEPTH, max(_LEAST_DEPTH, _BLOCK // b.shape[1]))
    else:
        most = _BLOCK // WIDTH
    is_copied = a.strides[1] != a.itemsize  # or its elements would fight over cache sets
    depth = _even_share(len(b), min(most, _COPIED_DEPTH) if is_copied else most)
    count = _even_share(-(-b.shape[1] // WIDTH), _BLOCK // (depth * WIDTH))
    scratch = [site.scratch((n, depth, WIDTH), FLOAT32) for n in (count, int(is_copied))]
    site.call(_product(), a, b, accumulate, c, *scratch)


def _bind_transposed(site: Site, a: Array, b: Array, c: Array, accumulate: bool) -> None:
    (rows, width), count = c.shape, -(-len(c) // WIDTH)
    block_width = _even_share(-(-width // HEIGHT), _BLOCK // (_LEAST_DEPTH * HEIGHT)) * HEIGHT
    if b.strides[1] == b.itemsize:  # a block of `b` is read across its rows, so it must be cached
        depth = _even_share(len(b), min(_DEPTH, _BLOCK // block_width))
    else:
        depth = _even_share(len(b), 2 * _BLOCK // (count * WIDTH))
    panels = site.scratch((count, depth, WIDTH), FLOAT32)
    sums = site.scratch((block_width, rows + -rows % LANES), FLOAT32)  # whole vectors are faster
    for left in range(0, width, block_width):
        weight, target = (x[:, left : left + block_width] for x in (b, c))
        turned = sums[: target.shape[1]]
        if accumulate:
            site.call(_copy(), target.T, turned)
        site.call(_product(), weight.T, a.T, accumulate, turned, panels, panels[:0])
        site.call(_copy(), turned[:, :rows].T, target)


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of at `most`."""
    return -(-total // -(-total // most))
