"""The product of a few rows with a matrix that is not transposed, which is read row by row."""

from functools import partial

from distrt.kernels.cpu.jit.compiler import Dense2, call_loop, loop
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import load, multiply_add, prefetch, splat, store
from distrt.kernels.cpu.stored.reading import Stored

SWEPT = 4  # rows of the matrix that are widened together
_AHEAD = 4 * SWEPT  # rows
_LINE = 64  # bytes


@partial(loop, variant=str(LANES))
def by_sweeps(
    x: Dense2,
    stored: Stored,
    y: Dense2,
    start: int,
    end: int,
    widen: int,
    bits: int,
    depth: int,
    tile: Dense2,
    sums: Dense2,
) -> None:
    """The matrix has a multiple of `SWEPT` rows. `sums` holds those of one part of the depth."""
    (rows, total), codes, length = x.shape, stored[0], tile.shape[1]
    for first in range(0, total, depth):
        for left in range(start, end, length):
            width = min(length, end - left)
            sums[:] = 0
            for k in range(first, min(first + depth, total), SWEPT):
                for row in range(k + _AHEAD, k + _AHEAD + SWEPT):
                    for byte in range(left * bits // 8, (left + width) * bits // 8, _LINE):
                        prefetch(codes, row * codes.strides[0] + byte)
                call_loop(widen, (stored, k, left, tile[:, :width]))
                for i in range(rows):
                    some = x[i, k:]
                    factors = splat(some[0]), splat(some[1]), splat(some[2]), splat(some[3])
                    for j in range(0, width, LANES):
                        part = load(sums, i * length + j)
                        for n in range(SWEPT):
                            part = multiply_add(factors[n], load(tile, n * length + j), part)
                        store(sums, i * length + j, part)
            for i in range(rows):
                target, found = y[i, left : left + width], sums[i]
                for j in range(width):
                    target[j] = target[j] + found[j] if first else found[j]
