"""Products of matrices whose rows and columns lie wherever tables of offsets say.

A convolution is such a product, and so needs no unfolded copy of its input. The scheme is the
scatter-matrix layout of Matthews (2018), "High-performance tensor contraction without
transposition".
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from distrt.ir.types import FLOAT32, INT64, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.conv.frames import offsets
from distrt.kernels.cpu.jit import vectors
from distrt.kernels.cpu.jit.compiler import (
    Dense1,
    Dense4,
    Integers,
    direct,
    inline,
    intrinsic,
    loop,
)
from distrt.kernels.cpu.jit.threads import (
    PRODUCTS_PER_ELEMENT,
    call_in_ranges,
    call_in_turns,
    shares,
    shrinking,
)
from distrt.kernels.cpu.jit.tiles import LANES, zeros
from distrt.kernels.cpu.jit.vectors import load_first, prefetch, store_first

# A tile's sums fit in registers. A wide one takes fewer loads for each product.
_HEIGHT, _WIDTH = (8, 3 * LANES) if LANES == 16 else (6, 2 * LANES)
_NARROW = 2 * LANES
_MOST_DEPTH = 1152  # of a panel, which must stay in a core's own cache
_GATHERED_DEPTH = 64  # at a time, so that both sides of the copy move along a few streams


class Scattered(NamedTuple):
    """Element `[i, j]` of group `g` is `flat[g * step + rows[i] + columns[j]]`."""

    flat: Array
    rows: Array
    columns: Array
    step: int

    def transposed(self) -> "Scattered":
        return self._replace(rows=self.columns, columns=self.rows)


def _tile(width: int) -> Callable[..., Any]:
    """Multiplies the first `rows` of `a` by the panel, into `width` neighbours in each c_row."""
    across = range(0, width, LANES)

    def typed(
        typing: Any, a: Any, rows: Any, depths: Any, panel: Any, c: Any, c_rows: Any, add: Any
    ) -> Any:
        return types.void(a, rows, depths, panel, c, c_rows, types.boolean), emit

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, rows, depths, panel, c, c_rows = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:6], arguments, strict=False)
        )

        def at(pointer: Any, position: Any) -> Any:
            is_number = isinstance(position, int)
            return builder.gep(pointer, [cgutils.intp_t(position) if is_number else position])

        def starts(array: Any, table: Any) -> list[Any]:
            return [at(array.data, builder.load(at(table.data, i))) for i in range(_HEIGHT)]

        sources = starts(a, rows)
        totals = zeros(builder, vectors.VECTOR, _HEIGHT * len(across))
        with cgutils.for_range(builder, depths.nitems) as k:
            offset = builder.load(at(depths.data, k.index))
            line = at(panel.data, builder.mul(k.index, cgutils.intp_t(_WIDTH)))
            parts = [vectors.emit_load(builder, at(line, j)) for j in across]
            for i, source in enumerate(sources):
                factor = vectors.emit_splat(builder, builder.load(at(source, offset)))
                for part, total in zip(parts, totals[len(across) * i :], strict=False):
                    held = builder.load(total)
                    builder.store(vectors.emit_multiply_add(builder, factor, part, held), total)
        targets = [at(start, j) for start in starts(c, c_rows) for j in across]
        with builder.if_then(arguments[6]):  # all loads come first, since a row may be repeated
            for target, total in zip(targets, totals, strict=True):
                old = vectors.emit_load(builder, target)
                builder.store(builder.fadd(builder.load(total), old), total)
        for target, total in zip(targets, totals, strict=True):
            vectors.emit_store(builder, builder.load(total), target)
            vectors.emit_prefetch(builder, at(target, 2 * _WIDTH))
        return context.get_dummy_value()

    return intrinsic(typed)


_wide_tile, _narrow_tile = _tile(_WIDTH), _tile(_NARROW)


@inline
def _next_width(rest: int) -> int:
    """Narrow tiles take the last columns where wide ones would leave more lanes idle."""
    return _NARROW if rest <= _NARROW or _WIDTH < rest <= 2 * _NARROW else _WIDTH


@inline
def _pack(b: Array, depths: Array, columns: Array, panel: Array) -> None:
    """Copy some columns of `b`, a run of neighbours at a time."""
    j = 0
    while j < columns.size:
        start, count = columns[j], 1
        while count < min(LANES, columns.size - j) and columns[j + count] == start + count:
            count += 1
        if count == 1:
            for k in range(depths.size):
                panel[np.uint64(k * _WIDTH + j)] = b[np.uint64(depths[k] + start)]
        else:
            room = _WIDTH - j  # later runs overwrite the lanes beyond this one
            for k in range(depths.size):
                store_first(panel, k * _WIDTH + j, room, load_first(b, depths[k] + start, count))
                prefetch(b, depths[k] + start + 2 * _WIDTH)
        j += count


@inline
def _scatter(tile: Array, rows: Array, columns: Array, add: bool, c: Array) -> None:
    if rows[-1] - rows[0] == rows.size - 1:  # a transposed result, whose columns lie far apart
        for j in range(columns.size):
            source, target = tile[j:], c[rows[0] + columns[j] :]
            prefetch(target, 2 * _HEIGHT)
            for i in range(rows.size):
                target[i] = target[i] + source[i * _WIDTH] if add else source[i * _WIDTH]
        return
    for i in range(rows.size):
        source, target = tile[i * _WIDTH :], c[rows[i] :]
        for j in range(columns.size):
            position = np.uint64(columns[j])
            target[position] = target[position] + source[j] if add else source[j]


@partial(loop, variant=str(LANES))
def _contract(
    a: Dense1,
    a_rows: Integers,
    a_depths: Integers,
    b: Dense1,
    b_depths: Integers,
    b_columns: Integers,
    c: Dense1,
    c_rows: Integers,
    c_columns: Integers,
    steps: Integers,
    groups: int,
    height: int,
    band: int,
    accumulate: bool,
    tile_rows: Integers,
    room: Dense1,
) -> None:
    tile, panel = room[: _HEIGHT * _WIDTH], room[_HEIGHT * _WIDTH :]
    for g in range(groups):
        left, right, result = a[g * steps[0] :], b[g * steps[1] :], c[g * steps[2] :]
        for k in range(0, a_depths.size, band):
            depths, add = a_depths[k : k + band], accumulate or k > 0
            j = 0
            while j < b_columns.size:
                width = _next_width(b_columns.size - j)
                _pack(right, b_depths[k : k + band], b_columns[j : j + width], panel)
                columns, j = c_columns[j : j + width], j + width
                is_run = columns.size == width and columns[-1] - columns[0] == width - 1
                target = result[columns[0] :] if is_run else tile
                for i in range(0, height, _HEIGHT):
                    rows = c_rows[i:] if is_run else tile_rows
                    if width == _NARROW:
                        _narrow_tile(left, a_rows[i:], depths, panel, target, rows, add and is_run)
                    else:
                        _wide_tile(left, a_rows[i:], depths, panel, target, rows, add and is_run)
                    if not is_run:
                        _scatter(tile, c_rows[i : min(i + _HEIGHT, height)], columns, add, result)


@partial(loop, variant=str(LANES))
def _gather(
    a: Dense1, rows: Integers, depths: Integers, step: int, strips: Dense4, first: int, last: int
) -> None:
    for g in range(len(strips)):
        for start in range(first, last, _GATHERED_DEPTH):
            for strip in range(strips.shape[1]):
                for k in range(start, min(start + _GATHERED_DEPTH, last)):
                    source, target = a[g * step + depths[k] :], strips[g, strip, k]
                    for i in range(_HEIGHT):
                        target[i] = source[np.uint64(rows[strip * _HEIGHT + i])]


def in_strips(site: Site, a: Scattered, groups: int) -> Scattered:
    """A scratch copy of a left operand, in the order in which tiles read it."""
    height, depth = a.rows.size, a.columns.size
    strips = site.scratch((groups, -(-height // _HEIGHT), depth, _HEIGHT), FLOAT32)
    tables = a.flat, _whole_tiles(a.rows), a.columns, a.step
    call_in_ranges(site, depth, strips.size, _gather(), *tables, strips)
    rows = offsets((strips.shape[1], depth * _HEIGHT), (_HEIGHT, 1))[:height]
    return Scattered(strips.reshape(-1), rows, offsets((depth, _HEIGHT)), strips[0].size)


def contract(
    site: Site, a: Scattered, b: Scattered, c: Scattered, groups: int, accumulate: bool = False
) -> None:
    """Set each group of `c` to `a @ b`, or add that. None is empty, and the tables of `c` rise."""
    (height, depth), width = (a.rows.size, a.columns.size), b.columns.size
    band = -(-depth // -(-depth // _MOST_DEPTH))
    work = groups * (height * depth * width // PRODUCTS_PER_ELEMENT + (height + depth) * width)
    steps, tile_rows = np.array([a.step, b.step, c.step], INT64), np.arange(_HEIGHT) * _WIDTH
    threads, blocks = _blocks(height, width, work)
    rooms = [site.scratch(((_HEIGHT + band) * _WIDTH,), FLOAT32) for _ in range(threads)]
    pieces = []
    for rows, columns in blocks:
        a_rows, c_rows = (_whole_tiles(x.rows[rows]) for x in (a, c))
        tables = [a.flat, a_rows, a.columns, b.flat, b.rows, b.columns[columns]]
        tables += [c.flat, c_rows, c.columns[columns], steps]
        sizes = groups, a.rows[rows].size, band
        pieces.append(partial(_contract(), *tables, *sizes, accumulate, tile_rows))
    call_in_turns(site, [[[direct(partial(one, room))] for one in pieces] for room in rooms])


def _whole_tiles(rows: Array) -> Array:
    return np.append(rows, [rows[-1]] * (_HEIGHT - 1))


def _blocks(height: int, width: int, work: int) -> tuple[int, list[tuple[slice, slice]]]:
    """The threads, and each piece's rows and columns. Pieces that share columns each pack them."""
    panels = -(-width // _NARROW)
    threads, down = len(shares(panels, work)), shares(-(-height // _HEIGHT), work)
    is_even = panels % threads == 0 or panels > 8 * threads or width > 2 * height
    if threads > 1 and threads >= len(down) and is_even:
        return threads, [(slice(None), part) for part in shrinking(width, threads, _NARROW)]
    return len(down), [(slice(s.start * _HEIGHT, s.stop * _HEIGHT), slice(None)) for s in down]
