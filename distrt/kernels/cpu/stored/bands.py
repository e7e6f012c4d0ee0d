"""The product of a few rows with a transposed matrix, which is read a band of its rows at a time.

The band is transposed as words of 32 bits, and the weights are taken out of those as they are
multiplied. That is far less work than transposing the weights.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.ir.types import Array
from distrt.kernels.cpu.gemm.prefetch import address
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, compiles_for, inline, intrinsic, loop
from distrt.kernels.cpu.jit.tiles import LANES, Matrix, add_product, shuffle, zeros
from distrt.kernels.cpu.jit.vectors import (
    FLOAT,
    INT,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    prefetch,
    splat,
    store,
)
from distrt.kernels.cpu.stored.reading import (
    BITS,
    Form,
    Stored,
    emit_fields,
    emit_read,
    emit_scaled,
)

BAND = 4 * LANES  # rows of the matrix, and so the columns of every scratch array
_SQUARE, _ZIPPED = 8, (0, 8, 1, 9, 4, 12, 5, 13)
_LINE = 64  # bytes
_INDEX, _WORDS = ir.IntType(64), ir.VectorType(INT, LANES)


def in_a_word(form: Form) -> int:
    """Weights that are transposed as one. No cheap instruction takes float16 out of a word."""
    return 1 if form.values == "float16" else 32 // BITS[form.values]


def _at(builder: Any, room: Matrix, row: Any, column: Any, down: int = 0, across: int = 0) -> Any:
    """A place in scratch. Since its strides are constant, it takes no register of its own."""
    place = builder.add(builder.mul(row, _INDEX(BAND)), column)
    start = builder.gep(room.pointer(_INDEX(0), _INDEX(0), FLOAT), [place])
    return builder.gep(start, [_INDEX(down * BAND + across)])


def _emit_turned(builder: Any, rows: list[Any]) -> list[Any]:
    """The four columns of eight rows of four. Only the first step crosses halves of a register."""
    vectors = [shuffle(builder, rows[n], rows[n + 4], [*range(8)]) for n in range(4)]
    for _ in range(2):
        vectors = [
            shuffle(builder, vectors[n], vectors[n + 2], [lane + start for lane in _ZIPPED])
            for n in range(2)
            for start in (0, 2)
        ]
    return vectors


def _square_turner(kind: str, side: int) -> Callable[..., Any]:
    """`turn(matrix, row, column, room, i, j)` transposes a square of 1 or `_SQUARE`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, room = (Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 3))
        _, row, column, _, i, j = arguments
        rows = [builder.add(row, _INDEX(n)) for n in range(side)]
        for first in range(0, side, 4):
            start = builder.add(column, _INDEX(first))
            read = [emit_read(builder, kind, source, at, start, min(side, 4)) for at in rows]
            for down, vector in enumerate(_emit_turned(builder, read) if side > 1 else read, first):
                place = builder.bitcast(_at(builder, room, i, j, down), vector.type.as_pointer())
                builder.store(vector, place, align=4)
        return context.get_dummy_value()

    def turn(typing: Any, a: Any, row: Any, column: Any, b: Any, i: Any, j: Any) -> Any:
        return types.void(a, types.int64, types.int64, b, types.int64, types.int64), emit

    return intrinsic(turn)


@cache
def _turner(kind: str, lines: int) -> Callable[..., Any]:
    """`turn(matrix, top, left, room, width, ahead)` fills `room` with a transposed block.

    With each square it prefetches `lines` more of the matrix, from its byte `ahead` on.
    """
    turn_one, turn_square = _square_turner(kind, 1), _square_turner(kind, _SQUARE)

    @inline
    def turn(matrix: Array, top: int, left: int, room: Array, width: int, ahead: int) -> None:
        height = len(room)
        if min(height, width) < _SQUARE:
            for i in range(height):
                for j in range(width):
                    turn_one(matrix, top + j, left + i, room, i, j)
            return
        for across in range(0, width, _SQUARE):
            for down in range(0, height, _SQUARE):
                i, j = min(down, height - _SQUARE), min(across, width - _SQUARE)  # may overlap
                turn_square(matrix, top + j, left + i, room, i, j)
                for _ in range(lines):
                    prefetch(matrix, ahead)
                    ahead += _LINE

    return turn


def _after(builder: Any, value: Any, earlier: Any) -> Any:
    """`value`, as if it needed `earlier`. LLVM would else unpack more than the registers hold."""
    if not compiles_for("avx512f" if LANES == 16 else "avx2"):
        return value
    kind = ir.FunctionType(value.type, [value.type, earlier.type])
    return builder.asm(kind, "", "=v,0,v", [value, earlier], side_effect=False)


def _tile(form: Form, height: int, vectors: int) -> Callable[..., Any]:
    """`tile(x, i, first, words, scales, zeros, sums, j, ahead)` adds to `sums` at `[i, j]`.

    It adds the product of `x[:, first:]` with `words`. Meanwhile it prefetches half as many bytes
    as the weights take, from the address `ahead` on.
    """
    count, bits = in_a_word(form), BITS[form.values]
    step, columns = BAND * count * bits // 16, range(0, vectors * LANES, LANES)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, words, *factors, sums = (
            Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 3, 4, 5, 6)
        )
        (i, first), (j, ahead) = arguments[1:3], arguments[7:]
        totals = [zeros(builder, ir.VectorType(FLOAT, LANES), vectors) for _ in range(height)]
        lines = [x.pointer(i, _INDEX(0), FLOAT, down) for down in range(height)]

        def load(room: Matrix, row: Any) -> list[Any]:
            return [emit_load(builder, _at(builder, room, row, j, across=n)) for n in columns]

        def add_products(k: Any, weights: list[Any]) -> None:
            for line, row in zip(lines, totals, strict=True):
                factor = emit_splat(builder, builder.load(builder.gep(line, [k])))
                for total, some in zip(row, weights, strict=True):
                    add_product(builder, total, factor, some)

        def weights(packed: Any, field: int, scales: Any, offsets: Any) -> Any:
            codes = builder.bitcast(packed, _WORDS)
            codes = emit_fields(builder, codes, form.values, _WORDS(field * bits))
            return emit_scaled(builder, form, codes, scales, offsets)

        with cgutils.for_range(builder, words.shape[0]) as word:
            k = builder.add(first, builder.mul(word.index, _INDEX(count)))
            far = builder.add(ahead, builder.mul(word.index, _INDEX(step)))
            far = builder.inttoptr(far, cgutils.voidptr_t)
            for offset in range(0, step, _LINE):
                emit_prefetch(builder, builder.gep(far, [_INDEX(offset)]))
            packed, block = load(words, word.index), builder.udiv(k, _INDEX(form.block or 1))
            scales, offsets = (load(one, block) if form.block else packed for one in factors)
            for field in range(count):
                if field and form.block:
                    pairs = zip(packed, map(builder.load, totals[-1]), strict=True)
                    packed = [_after(builder, *pair) for pair in pairs]
                found = map(weights, packed, [field] * vectors, scales, offsets)
                add_products(builder.add(k, _INDEX(field)), list(found) if count > 1 else packed)
        for down, row in enumerate(totals):
            for across, total in zip(columns, row, strict=True):
                place = _at(builder, sums, i, j, down, across)
                added = builder.fadd(emit_load(builder, place), builder.load(total))
                emit_store(builder, added, place)
        return context.get_dummy_value()

    def tile(
        typing: Any, x: Any, i: Any, k: Any, w: Any, s: Any, z: Any, sums: Any, j: Any, ahead: Any
    ) -> Any:
        whole = types.int64
        return types.void(x, whole, whole, w, s, z, sums, whole, whole), emit

    return intrinsic(tile)


@cache
def by_bands(form: Form) -> Callable[..., Any]:
    """The loop, for a matrix whose rows and blocks hold whole words."""
    count, bits, arrays = in_a_word(form), BITS[form.values], (form.block > 0) + form.has_zeros
    turn_words = _turner("float32", 2) if count > 1 else _turner(form.values, 1)
    turn_factors = _turner(form.factors, BITS[form.factors] // 8)
    four_rows, two_rows, one_row = _tile(form, 4, 2), _tile(form, 2, 2), _tile(form, 1, 4)

    def _by_bands(
        x: Dense2,
        stored: Stored,
        y: Dense2,
        start: int,
        end: int,
        room: Dense2,
        factors: Dense3,
        sums: Dense2,
    ) -> None:
        (rows, total), depth, codes = x.shape, len(room) * count, stored[0]
        scales, offsets = factors[0], factors[1]
        for top in range(start, end, BAND):
            width = min(BAND, end - top)
            for n in range(arrays):
                source = stored[2] if n else stored[1]
                turn_factors(source, top, 0, factors[n], width, (top + BAND) * source.strides[0])
            for place in range(0, rows * BAND, LANES):
                store(sums, place, splat(-0.0))  # which changes no number that is added to it
            for first in range(0, total, depth):
                # Memory stays busy only if both the steps fetch a half of the next band's part.
                words = room[: min(depth, total - first) // count]
                ahead = (top + BAND) * codes.strides[0] + first * BAND * bits // 8
                turn_words(codes, top, first // count, words, width, ahead)
                ahead += address(codes) + len(words) * count * BAND * bits // 16
                for j in range(0, BAND, 2 * LANES):
                    for i in range(0, rows - 3, 4):
                        four_rows(x, i, first, words, scales, offsets, sums, j, ahead)
                    if rows & 2:
                        two_rows(x, rows & -4, first, words, scales, offsets, sums, j, ahead)
                if rows & 1:
                    one_row(x, rows - 1, first, words, scales, offsets, sums, 0, ahead)
            for i in range(rows):
                target, found = y[i, top : top + width], sums[i]
                for j in range(width):
                    target[j] = found[j]

    return loop(_by_bands, str(form))()
