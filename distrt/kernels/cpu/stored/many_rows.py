"""The product of many rows with a matrix, which is widened into panels a block at a time."""

from functools import partial

from distrt.kernels.cpu.gemm.panels import HEIGHT, WIDTH, multiply_panels, pack, tiles_across
from distrt.kernels.cpu.gemm.prefetch import through
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, Integers, call_loop, loop
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.stored.reading import Stored
from distrt.kernels.cpu.stored.streaming import Plan


@partial(loop, variant=str(LANES))
def through_panels(
    x: Dense2,
    stored: Stored,
    y: Dense2,
    start: int,
    end: int,
    plan: Plan,
    panels: Dense3,
    tile: Dense2,
    cursor: Integers,
) -> None:
    """`tile` has `WIDTH` rows, as long as a block is wide. This loop needs no `cursor`."""
    widen, bits = plan[0], plan[3]
    total, block_width, block_depth = x.shape[1], len(panels) * WIDTH, panels.shape[1]
    for left in range(start, end, block_width):
        for first in range(0, total, block_depth):
            width, depth = min(block_width, end - left), min(block_depth, total - first)
            for i in range(0, depth, WIDTH):
                part = tile[: min(WIDTH, depth - i), :width]
                call_loop(widen, (stored, first + i, left, part))
                pack(part, panels[:, i:])
            k, j = (0, left + width) if first + depth == total else (first + depth, left)
            following = stored[0][k : k + depth, j * bits // 8 : (j + width) * bits // 8]
            a, across = x[:, first : first + depth], tiles_across(width)
            far = through(following, across * -(-len(x) // HEIGHT), depth, panels)
            near = through(a[HEIGHT : 2 * HEIGHT], across, depth, panels)
            c, pitch = y[:, left : left + width], HEIGHT * x.strides[0]
            multiply_panels(a, panels, c, first > 0, near, pitch, far)
