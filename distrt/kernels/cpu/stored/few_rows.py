"""The products for a few rows, which read the matrix once, in the order in which it lies."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.kernels.cpu.gemm.prefetch import address
from distrt.kernels.cpu.jit.compiler import Dense2, Dense3, call_loop, f32, intrinsic, loop
from distrt.kernels.cpu.jit.tiles import LANES, Matrix, add_product, prefetch, zeros
from distrt.kernels.cpu.jit.vectors import (
    FLOAT,
    INT,
    VECTOR,
    emit_splat,
    load,
    multiply_add,
    splat,
    store,
)
from distrt.kernels.cpu.jit.vectors import prefetch as prefetch_element
from distrt.kernels.cpu.stored.reading import BITS, Form, Stored, emit_fields, turner

BAND = 4 * LANES  # rows of a transposed matrix that are multiplied together
SWEPT = 4  # rows of any other
_LINE = 64  # bytes
_AHEAD = 4 * SWEPT  # rows


def in_a_word(form: Form) -> int:
    """Weights that are transposed as one. No cheap instruction takes float16 out of a word."""
    return 1 if form.values == "float16" else 32 // BITS[form.values]


def _tile(form: Form, height: int, vectors: int) -> Callable[..., Any]:
    """`tile(x, i, first, words, factors, sums, j, ahead)` adds to a tile of `sums` at `[i, j]`.

    It adds the product of `x[:, first:]` with `words`, and meanwhile prefetches from `ahead` on.
    """
    count, bits = in_a_word(form), BITS[form.values]
    step = BAND * count * bits // 8

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, words, scales, offsets, sums = (
            Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 3, 4, 5, 6)
        )
        (i, first), (j, ahead), whole = arguments[1:3], arguments[7:], arguments[1].type
        totals = [zeros(builder, VECTOR, vectors) for _ in range(height)]

        def weights(word: Any, k: Any, field: int, across: int) -> Any:
            if count == 1:
                return words.load(word, j, VECTOR, across=across)
            packed = words.load(word, j, ir.VectorType(INT, LANES), across=across)
            found = emit_fields(builder, packed, form.values, [field * bits] * LANES)
            if not form.block:
                return found
            block = builder.udiv(k, whole(form.block))
            if form.has_zeros:
                found = builder.fsub(found, offsets.load(block, j, VECTOR, across=across))
            return builder.fmul(found, scales.load(block, j, VECTOR, across=across))

        with cgutils.for_range(builder, words.shape[0]) as word:
            k = builder.add(first, builder.mul(word.index, whole(count)))
            line = builder.add(ahead, builder.mul(word.index, whole(step)))
            for offset in range(0, step, _LINE):
                prefetch(
                    builder, builder.inttoptr(builder.add(line, whole(offset)), cgutils.voidptr_t)
                )
            for field in range(count):
                parts = [weights(word.index, k, field, n * LANES) for n in range(vectors)]
                for down, row in enumerate(totals):
                    factor = emit_splat(builder, x.load(i, k, FLOAT, down, field))
                    for total, part in zip(row, parts, strict=True):
                        add_product(builder, total, factor, part)
        for n, column in enumerate(zip(*totals, strict=True)):
            at = builder.add(j, whole(n * LANES))
            sums.write(i, at, [builder.load(total) for total in column], cgutils.true_bit)
        return context.get_dummy_value()

    def tile(
        typing: Any, x: Any, i: Any, k: Any, w: Any, s: Any, z: Any, sums: Any, j: Any, ahead: Any
    ) -> Any:
        whole = types.int64
        return types.void(x, whole, whole, w, s, z, sums, whole, whole), emit

    return intrinsic(tile)


@cache
def by_bands(form: Form) -> Callable[..., Any]:
    """The loop for a transposed matrix, whose blocks and rows hold whole words.

    Words are transposed before their weights are taken out, which is far less work.
    """
    count, has_scales, has_zeros = in_a_word(form), form.block > 0, form.has_zeros
    turn_words, turn_factors = turner("float32" if count > 1 else form.values), turner(form.factors)
    four_rows, two_rows, one_row = _tile(form, 4, 2), _tile(form, 2, 4), _tile(form, 1, 4)
    bits = BITS[form.values]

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
            for n in range(has_scales + has_zeros):
                source = stored[2] if n else stored[1]
                turn_factors(source, top, 0, factors[n, :, :width])
                for byte in range(0, BAND * source.strides[0], _LINE):
                    prefetch_element(source, (top + BAND) * source.strides[0] + byte)
            sums[:] = f32(-0.0)  # which changes no number that is added to it
            for first in range(0, total, depth):
                words = room[: min(depth, total - first) // count]
                turn_words(codes, top, first // count, words[:, :width])
                ahead = address(codes) + (top + BAND) * codes.strides[0] + first * BAND * bits // 8
                for i in range(0, rows - 3, 4):
                    for j in range(0, BAND, 2 * LANES):
                        four_rows(x, i, first, words, scales, offsets, sums, j, ahead)
                if rows & 2:
                    two_rows(x, rows & -4, first, words, scales, offsets, sums, 0, ahead)
                if rows & 1:
                    one_row(x, rows - 1, first, words, scales, offsets, sums, 0, ahead)
            for i in range(rows):
                for j in range(width):
                    y[i, top + j] = sums[i, j]

    return loop(_by_bands, str(form))()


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
    """For a matrix that is not transposed, and has a multiple of `SWEPT` rows."""
    (rows, total), codes, length = x.shape, stored[0], tile.shape[1]
    for first in range(0, total, depth):
        for left in range(start, end, length):
            width = min(length, end - left)
            sums[:] = 0
            for k in range(first, min(first + depth, total), SWEPT):
                for row in range(k + _AHEAD, k + _AHEAD + SWEPT):
                    for byte in range(left * bits // 8, (left + width) * bits // 8, _LINE):
                        prefetch_element(codes, row * codes.strides[0] + byte)
                call_loop(widen, (stored, k, left, tile[:, :width]))
                for i in range(rows):
                    factors = (
                        splat(x[i, k]),
                        splat(x[i, k + 1]),
                        splat(x[i, k + 2]),
                        splat(x[i, k + 3]),
                    )
                    for j in range(0, width, LANES):
                        part = load(sums, i * length + j)
                        for n in range(SWEPT):
                            part = multiply_add(factors[n], load(tile, n * length + j), part)
                        store(sums, i * length + j, part)
            for i in range(rows):
                target, found = y[i, left : left + width], sums[i]
                for j in range(width):
                    target[j] = target[j] + found[j] if first else found[j]
