"""The gradient of max pooling, which goes to the first of each window's largest elements."""

import math
from functools import partial

from distrt.ir.types import FLOAT32
from distrt.kernels.backend import Site
from distrt.kernels.cpu.conv.frames import Frame, add_back, copy_inside, images, planar
from distrt.kernels.cpu.conv.windows import (
    BOTTOM,
    LEFT,
    RIGHT,
    TOP,
    Taps,
    fill,
    suits_windows,
    tap_table,
)
from distrt.kernels.cpu.jit.compiler import Dense1, Dense2, Dense3, Dense4, Integers, f32, loop
from distrt.kernels.cpu.jit.threads import call_together, shares
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import load, load_first, splat, store, store_first, where_peak
from distrt.opset.pool import MaxPoolGrad


@partial(loop, variant=str(LANES))
def _route(
    dy: Dense3,
    y: Dense3,
    x: Dense3,
    dx: Dense3,
    spans: Taps,
    taps: Integers,
    down: int,
    top: int,
    left: int,
    unspent: Dense1,
    frames: Dense4,
    flats: Dense2,
) -> None:
    seen, totals, zero, width = flats[0], flats[1], splat(f32(0)), y.shape[2]
    for plane in range(x.shape[0]):
        copy_inside(x[plane], top, left, frames[0])
        fill(totals, f32(0))
        for at in range(0, unspent.size, LANES):
            count = unspent.size - at
            store_first(unspent, at, count, load_first(dy[plane], at, count))
        for t in range(taps.size):
            for i in range(spans[t, TOP], spans[t, BOTTOM]):
                for j in range(spans[t, LEFT], spans[t, RIGHT], LANES):
                    place, at, count = i * width + j, taps[t] + i * down + j, spans[t, RIGHT] - j
                    value, peak = load(seen, at), load_first(y[plane], place, count)
                    share = load_first(unspent, place, count)  # later lanes add zero
                    store(totals, at, load(totals, at) + where_peak(value, peak, share, zero))
                    store_first(unspent, place, count, where_peak(value, peak, zero, share))
        fill(dx[plane], f32(0))
        add_back(dx[plane], top, left, frames[1])


def max_pool_grad(op: MaxPoolGrad, site: Site) -> bool:
    if not suits_windows(op.window, site):
        return False
    batches = [images(site, array) for array in (*site.operands, *site.results)]
    _, y, x, _ = arrays = [array.reshape(-1, *array.shape[2:]) for array in batches]
    window, calls = planar(op.window), []
    frame = Frame.of(window, x.shape[1:])
    geometry = tap_table(window, x.shape[1:]), frame.taps, frame.down, frame.top, frame.left
    for part in shares(len(x), 2 * x.size + y.size * window.volume // 4):
        # Spare rows take the last vector, which reaches past the frame.
        height, *row = frame.shape
        frames = site.scratch((2, height + -(-LANES // math.prod(row)), *row), FLOAT32)
        room = site.scratch((y[0].size,), FLOAT32), frames, frames.reshape(2, -1)
        calls.append(partial(_route(), *(array[part] for array in arrays), *geometry, *room))
    call_together(site, calls)
    return True
