"""A float32 product on one thread, for the shapes of micro-batches.

It packs the right operand a block at a time, and reads the left one where it lies. With few rows
the weight comes from main memory, so the next block is fetched while this one is multiplied.
"""

from functools import partial
from typing import Annotated, TypeAlias

from numba import types

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.compiler import Dense3, f32, inline, loop
from distrt.kernels.cpu.panels import WIDTH, copy_square, panel_tile, row_copier
from distrt.kernels.cpu.tiles import LANES

THIN_ROWS = 96
_BLOCK = 1 << 16  # elements of the right operand, which stay in a core's own cache
_DEPTH, _LEAST_DEPTH, _MOST_DEPTH = 256, 32, 1024
_HEIGHT, _STRIP = 6, 8

_Matrix: TypeAlias = Annotated[Array, types.float32[:, :]]
_tile_6, _tile_4, _tile_1 = map(panel_tile, (6, 4, 1))
_copy_panel_row, _copy_strip_row = row_copier(WIDTH), row_copier(_STRIP)


@inline
def _pack(b: Array, panels: Array) -> None:
    """Columns past the end of `b` become zeros."""
    depth, width = b.shape
    rows, columns = 0, width // WIDTH * WIDTH
    if b.strides[1] == 4:
        rows = depth
        for k in range(depth):
            for j in range(0, columns, WIDTH):
                _copy_panel_row(b, k, j, panels[j // WIDTH], k, 0)
    elif b.strides[0] == 4:
        rows, columns = depth // LANES * LANES, width // LANES * LANES
        for j in range(0, columns, LANES):
            for k in range(0, rows, LANES):
                copy_square(b, k, j, panels[j // WIDTH], k, j % WIDTH)
    padded = -(-width // WIDTH) * WIDTH
    for k in range(rows if columns == padded else 0, depth):
        for j in range(columns if k < rows else 0, padded):
            panels[j // WIDTH, k, j % WIDTH] = b[k, j] if j < width else 0


@inline
def _sweep(
    a: Array, height: int, panels: Array, c: Array, edge: Array, add: bool, ahead: int, step: int
) -> None:
    """One strip of `a` times every panel."""
    depth, width = a.shape[1], c.shape[1]
    for j in range(0, width, WIDTH):
        panel, is_whole = panels[j // WIDTH, :depth], j + WIDTH <= width
        target, at, adds = (c, j, add) if is_whole else (edge, 0, False)
        if height == 6:
            _tile_6(a, 0, panel, target, 0, at, adds, ahead, step)
        elif height == 4:
            _tile_4(a, 0, panel, target, 0, at, adds, ahead, step)
        else:
            _tile_1(a, 0, panel, target, 0, at, adds, ahead, step)
        ahead += depth * step
        for row in range(0 if is_whole else height):
            for column in range(j, width):
                c[row, column] = edge[row, column - j] + (c[row, column] if add else f32(0))


@partial(loop, variant=str(LANES))
def _product(
    a: _Matrix,
    b: _Matrix,
    accumulate: bool,
    c: _Matrix,
    panels: Dense3,
    strip: _Matrix,
    edge: _Matrix,
    is_streamed: bool,
) -> None:
    (rows, depth), width = a.shape, b.shape[1]
    block_width, block_depth = panels.shape[0] * WIDTH, panels.shape[1]
    for left in range(0, width, block_width):
        for first in range(0, depth, block_depth):
            block = b[first : first + block_depth, left : left + block_width]
            _pack(block, panels)
            last, right = first + block.shape[0], left + block.shape[1]
            turns = -(-block.shape[1] // WIDTH) * block.shape[0]  # of the tiles' loop, in a sweep
            ahead, step = panels.ctypes.data, 0
            if is_streamed:
                ahead = block.ctypes.data + 4 * block.size
                step = min(64, -(-4 * block.size // (turns * -(-rows // _HEIGHT))))
            i = 0
            while i < rows:
                rest = rows - i
                height = 6 if rest >= 6 and rest != 8 else 4 if rest >= 4 else 1
                part = a[i : i + height, first:last]
                if a.strides[0] == 4 and a.strides[1] > 4 * _STRIP and rest >= _STRIP:
                    for k in range(last - first):  # or its elements would fight over cache sets
                        _copy_strip_row(a.T, first + k, i, strip, k, 0)
                    part = strip[: last - first].T
                target = c[i : i + height, left:right]
                _sweep(
                    part, height, panels, target, edge, accumulate or first > 0, int(ahead), step
                )
                i, ahead = i + height, ahead + turns * step


def bind_packed(site: Site, a: Array, b: Array, c: Array, accumulate: bool) -> None:
    """For float32 matrices that are not empty. The rows of `c` are dense."""
    depth, width = b.shape
    count, block_depth, is_streamed = -(-width // WIDTH), min(depth, _DEPTH), False
    if len(a) <= THIN_ROWS and b.size > _BLOCK:  # blocks that follow one another in memory
        if b.flags.c_contiguous and width * _LEAST_DEPTH <= 2 * _BLOCK:
            block_depth, is_streamed = min(depth, max(_LEAST_DEPTH, _BLOCK // width)), True
        elif b.flags.f_contiguous and depth <= 2 * _MOST_DEPTH:
            block_depth, is_streamed = depth, True
    if not (is_streamed and b.flags.c_contiguous):
        count = min(count, max(1, _BLOCK * (2 - is_streamed) // (block_depth * WIDTH)))
    shapes = (count, block_depth, WIDTH), (block_depth, _STRIP), (_HEIGHT, WIDTH)
    scratch = [site.scratch(shape, FLOAT32) for shape in shapes]
    site.call(_product(), a, b, accumulate, c, *scratch, is_streamed)
