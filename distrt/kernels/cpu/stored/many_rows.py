"""The product for many rows: a block of the matrix at a time is widened into panels."""

from functools import partial

from distrt.kernels.cpu.gemm.panels import HEIGHT, WIDTH, multiply_panels, pack, tiles_across
from distrt.kernels.cpu.gemm.prefetch import through
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, call_loop, loop
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.stored.reading import Stored


@partial(loop, variant=str(LANES))
def through_panels(
    x: Dense2,
    stored: Stored,
    y: Dense2,
    start: int,
    end: int,
    widen: int,
    bits: int,
    transpose: bool,
    panels: Dense3,
    tile: Dense2,
) -> None:
    """`tile` has `WIDTH` rows, as long as a block's longer side."""
    total, block_width, block_depth = x.shape[1], len(panels) * WIDTH, panels.shape[1]
    for left in range(start, end, block_width):
        for first in range(0, total, block_depth):
            width, depth = min(block_width, end - left), min(block_depth, total - first)
            top, side = (left, first) if transpose else (first, left)
            height, length = (width, depth) if transpose else (depth, width)
            for i in range(0, height, WIDTH):
                part = tile[: min(WIDTH, height - i), :length]
                call_loop(widen, (stored, top + i, side, part))
                target = panels[i // WIDTH :, :] if transpose else panels[:, i:]
                pack(part.T if transpose else part, target)
            k, j = (0, left + width) if first + depth == total else (first + depth, left)
            top, byte = (j, k * bits // 8) if transpose else (k, j * bits // 8)
            following = stored[0][top : top + height, byte : byte + length * bits // 8]
            a, across = x[:, first : first + depth], tiles_across(width)
            far = through(following, across * -(-len(x) // HEIGHT), depth, panels)
            near = through(a[HEIGHT : 2 * HEIGHT], across, depth, panels)
            c, pitch = y[:, left : left + width], HEIGHT * x.strides[0]
            multiply_panels(a, panels, c, first > 0, near, pitch, far)
