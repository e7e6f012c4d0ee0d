"""The steps of a packed float32 product: copying an operand into panels, and multiplying by them.

A panel is `WIDTH` columns of the right operand, copied so that its rows lie end to end. A strip is
up to `HEIGHT` rows of the left one, read where they lie. The innermost steps are in LLVM IR.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.ir.types import Array
from distrt.kernels.cpu.gemm.prefetch import TURN, Stream, address, advanced, moved
from distrt.kernels.cpu.jit.compiler import inline, intrinsic
from distrt.kernels.cpu.jit.tiles import LANES, Matrix, add_product, transposed, zeros
from distrt.kernels.cpu.jit.vectors import (
    FLOAT,
    VECTOR,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    load,
    load_first,
    store,
)

HEIGHT, WIDTH = 8 if LANES == 16 else 6, 2 * LANES  # of a tile, whose sums stay in registers
SHORT_DEPTH = 96  # a tile of no more is over before its part of the result could be fetched

_PACKED_ROWS = 8  # at a time; with one, the stores to all the panels fight over a cache set
# Two wide tiles share three panels. They take fewer loads for each product, but need 32 registers.
_TRIO = 3 * WIDTH if LANES == 16 else 1 << 62
_LOW = 4  # rows, for what is left below the last whole tile
_INDEX = ir.IntType(64)


class _Tile(NamedTuple):
    """Addresses, and steps in bytes."""

    a: Any
    a_down: Any
    a_along: Any
    depth: Any
    panel: Any
    c: Any
    c_down: Any
    add: Any
    near: Any
    near_step: Any
    far: Any
    far_step: Any
    height: Any
    width: Any
    half: Any  # of another panel, which a wide tile takes too
    half_start: Any  # its first column, counted from the tile's


def _emit_tile(builder: Any, tile: _Tile, height: int, vectors: int) -> None:
    def at(address: Any, count: Any, step: Any, kind: Any = FLOAT) -> Any:
        start = builder.inttoptr(address, cgutils.voidptr_t)
        return builder.bitcast(builder.gep(start, [builder.mul(count, step)]), kind.as_pointer())

    def targets() -> list[Any]:
        return [builder.gep(at(tile.c, row, tile.c_down), [j]) for row in rows for j in starts]

    def add_products(k: Any) -> None:
        line = at(tile.panel, k, _INDEX(4 * WIDTH))
        parts = [emit_load(builder, builder.gep(line, [start])) for start in starts[:2]]
        if vectors == 3:
            parts.append(emit_load(builder, at(tile.half, k, _INDEX(4 * WIDTH))))
        column = builder.add(tile.a, builder.mul(k, tile.a_along))
        for i, row in enumerate(rows):
            factor = emit_splat(builder, builder.load(at(column, row, tile.a_down)))
            for part, total in zip(parts, totals[i * len(parts) :], strict=False):
                add_product(builder, total, factor, part)

    starts = [_INDEX(0), _INDEX(LANES), tile.half_start][:vectors]
    rows, count = list(map(_INDEX, range(height))), None
    if vectors == 1:  # a strip of fewer rows repeats its first
        rows = [builder.select(builder.icmp_signed("<", i, tile.height), i, rows[0]) for i in rows]
        count = tile.width
    with builder.if_then(builder.icmp_signed(">", tile.depth, _INDEX(SHORT_DEPTH))):
        for target in targets():
            emit_prefetch(builder, target)
    totals = zeros(builder, VECTOR, height * len(starts))
    turns = builder.udiv(tile.depth, _INDEX(TURN))
    with cgutils.for_range(builder, turns) as turn:
        emit_prefetch(builder, at(tile.near, turn.index, tile.near_step))
        emit_prefetch(builder, at(tile.far, turn.index, tile.far_step))
        for k in range(TURN):
            add_products(builder.add(builder.mul(turn.index, _INDEX(TURN)), _INDEX(k)))
    with cgutils.for_range(builder, tile.depth, builder.mul(turns, _INDEX(TURN))) as rest:
        add_products(rest.index)
    with builder.if_then(builder.trunc(tile.add, cgutils.bool_t)):
        for target, total in zip(targets(), totals, strict=True):  # before any row is stored
            old = emit_load(builder, target, count)
            builder.store(builder.fadd(builder.load(total), old), total)
    for target, total in zip(targets(), totals, strict=True):
        emit_store(builder, builder.load(total), target, count)
    builder.ret_void()


def _tile(height: int, vectors: int) -> Callable[..., Any]:
    """`tile(a, i, panel, c, j, add, near, far)` sets a tile of `c` at `[i, j]`, or adds to it.

    With two `vectors` it has `height` rows and `WIDTH` columns. With one it ends where `c` does.
    With three, `panel` also gives the address and first column of half a neighbouring panel.
    Meanwhile it prefetches along both streams.
    """

    def typed(
        typing: Any, a: Any, i: Any, panel: Any, c: Any, j: Any, add: Any, near: Any, far: Any
    ) -> Any:
        whole = types.int64
        return types.void(a, whole, panel, c, whole, whole, near, far), emit

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, c = (Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 3))
        _, i, panel, _, j, add, *streams = arguments
        panel, *half = cgutils.unpack_tuple(builder, panel) if vectors == 3 else [panel] * 3
        kind = ir.FunctionType(ir.VoidType(), [_INDEX] * len(_Tile._fields))
        name = f"tile_{height}_{vectors}"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")  # in the loops around it, registers would run out
            body = ir.IRBuilder(function.append_basic_block())
            _emit_tile(body, _Tile(*function.args), height, vectors)
        strip, target = a.pointer(i, _INDEX(0), FLOAT), c.pointer(i, j, FLOAT)
        values = [builder.ptrtoint(strip, _INDEX), *a.strides, a.shape[1], panel]
        values += [builder.ptrtoint(target, _INDEX), c.strides[0], add]
        values += [part for one in streams for part in cgutils.unpack_tuple(builder, one)[:2]]
        builder.call(function, [*values, *map(builder.sub, c.shape, (i, j)), *half])
        return context.get_dummy_value()

    return intrinsic(typed)


_edge_tile, _whole_tile, _wide_tile = (_tile(HEIGHT, vectors) for vectors in (1, 2, 3))
_low_tile = _tile(_LOW, 2)


@intrinsic
def _copy_square(typing: Any, source: Any, target: Any, i: Any, j: Any) -> Any:
    """Copy `LANES` rows and columns from `[i, j]`, from dense columns to dense rows."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, target = (Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 1))
        i, j = arguments[2:]
        vectors = [source.load(i, j, VECTOR, across=n) for n in range(LANES)]
        for down, vector in enumerate(transposed(builder, vectors)):
            builder.store(vector, target.pointer(i, j, VECTOR, down), align=4)
        return context.get_dummy_value()

    return types.void(source, target, types.int64, types.int64), emit


@inline
def copy_across(source: Array, target: Array) -> None:
    """Copy to the top left of a matrix with dense rows. It is fast from one with dense columns."""
    (height, width), rows, columns = source.shape, 0, 0
    if source.strides[0] == source.itemsize:
        rows, columns = height // LANES * LANES, width // LANES * LANES
        for j in range(0, columns, LANES):
            for i in range(0, rows, LANES):
                _copy_square(source, target, i, j)
    for i in range(rows if columns == width else 0, height):
        for j in range(columns if i < rows else 0, width):
            target[i, j] = source[i, j]


@inline
def pack(b: Array, panels: Array) -> None:
    """The rest of the last vector of each row becomes zeros."""
    depth, width = b.shape
    whole = width // LANES * LANES
    if b.strides[1] == b.itemsize:
        count, down, size = width // WIDTH, b.strides[0] // 4, panels.strides[0] // 4
        for first in range(0, depth, _PACKED_ROWS):
            for index in range(-(-whole // WIDTH)):
                for k in range(first, min(first + _PACKED_ROWS, depth)):
                    source, target = k * down + index * WIDTH, index * size + k * WIDTH
                    store(panels, target, load(b, source))
                    if index < count:
                        store(panels, target + LANES, load(b, source + LANES))
    else:
        for j in range(0, width, WIDTH):
            copy_across(b[:, j : j + WIDTH], panels[j // WIDTH])
    for k in range(depth if whole < width else 0):
        rest = panels[whole // WIDTH, k, whole % WIDTH :]
        source = b[k, whole:] if b.strides[1] == b.itemsize else rest
        store(rest, 0, load_first(source, 0, width - whole))


@inline
def tiles_across(width: int) -> int:
    return -(-width // WIDTH) - width // _TRIO


@inline
def multiply_panels(
    a: Array, panels: Array, c: Array, add: bool, near: Stream, pitch: int, far: Stream
) -> Stream:
    """Set `c` to `a` times the panels, or add that. Returns where `far` has got to.

    Each strip follows `near` anew, from `pitch` bytes further on than the strip before.
    """
    (rows, width), depth, size = c.shape, a.shape[1], panels.strides[0]
    i = 0
    while i < rows:
        ahead, panel, rest = near, address(panels), rows - i
        is_low = rest % HEIGHT > 0 and rest in (_LOW, 2 * _LOW) and width % WIDTH == 0
        wide = width // _TRIO * _TRIO if rest >= HEIGHT and not is_low else 0
        for j in range(0, wide, _TRIO):
            middle, last = panel + size, panel + 2 * size
            _wide_tile(a, i, (panel, middle, WIDTH), c, j, add, ahead, far)
            ahead, far = advanced(ahead, depth), advanced(far, depth)
            _wide_tile(a, i, (last, middle + 4 * LANES, -LANES), c, j + 2 * WIDTH, add, ahead, far)
            ahead, far, panel = advanced(ahead, depth), advanced(far, depth), last + size
        for j in range(wide, width, WIDTH):
            if is_low:
                _low_tile(a, i, panel, c, j, add, ahead, far)
            elif rest >= HEIGHT and j + WIDTH <= width:
                _whole_tile(a, i, panel, c, j, add, ahead, far)
            else:
                for start in range(0, min(WIDTH, width - j), LANES):
                    _edge_tile(a, i, panel + start * c.itemsize, c, j + start, add, ahead, far)
            ahead, far = advanced(ahead, depth), advanced(far, depth)
            panel += size
        i, near = i + (_LOW if is_low else HEIGHT), moved(near, pitch)
    return far
