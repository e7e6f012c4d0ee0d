"""Read stored matrices as float32 inside loops. Each array is passed as its dense rows of bytes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.ir.types import Array
from distrt.kernels.cpu.jit.compiler import intrinsic, loop
from distrt.kernels.cpu.jit.tiles import LANES, Matrix, shuffle
from distrt.kernels.cpu.jit.vectors import FLOAT, INT, emit_call

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "uint8": 8, "int4": 4, "uint4": 4}
_LONGEST_RUN = 32  # columns, of a step that reads one scale

_Tile: TypeAlias = Annotated[Array, types.float32[:, :]]
Stored: TypeAlias = Annotated[
    tuple[Array, Array, Array, int], types.Tuple([*[types.uint8[:, :]] * 3, types.int64])
]
"""Values or codes, scales, zeros, and the rows of a block. An array that is not used may be any."""


class Form(NamedTuple):
    """What loops are compiled for."""

    values: str  # a key of `BITS`
    factors: str = "float32"  # the type of scales and zeros
    block: int = 0  # columns with one scale, if there are scales
    has_zeros: bool = False

    def __str__(self) -> str:
        return "_".join(map(str, (*self, LANES)))


def emit_fields(builder: Any, words: Any, kind: str, starts: Any) -> Any:
    """From each lane of `words`, the element of that `kind` which begins at its bit of `starts`."""
    bits, floats = BITS[kind], ir.VectorType(FLOAT, words.type.count)
    if kind.startswith("uint"):
        codes = builder.and_(builder.lshr(words, starts), words.type(2**bits - 1))
        return builder.sitofp(codes, floats)
    below = words.type(32 - bits)
    top = builder.shl(words, builder.sub(below, starts))
    if kind.startswith("int"):
        return builder.sitofp(builder.ashr(top, below), floats)
    return builder.bitcast(builder.shl(builder.lshr(top, below), below), floats)


def emit_scaled(builder: Any, form: Form, codes: Any, scales: Any, zeros: Any) -> Any:
    """Weights from their `codes`. Every loop gets them here, so that all round alike."""
    if form.has_zeros and form.factors != "float32":
        # Products of such short numbers are exact, and this takes one instruction for each weight.
        offsets = builder.fneg(builder.fmul(zeros, scales))
        name = f"llvm.fmuladd.v{codes.type.count}f32"
        return emit_call(builder, name, codes.type, codes, scales, offsets)
    codes = builder.fsub(codes, zeros) if form.has_zeros else codes
    return builder.fmul(codes, scales) if form.block else codes


def emit_read(builder: Any, kind: str, matrix: Matrix, row: Any, column: Any, count: int) -> Any:
    """A vector of `count` elements. Several of 4 bits must begin at an even column."""
    bits, words, whole = BITS[kind], ir.VectorType(INT, count), column.type
    byte = builder.lshr(column, whole(1)) if bits == 4 else builder.mul(column, whole(bits // 8))
    start = builder.gep(matrix.pointer(row, whole(0), cgutils.int8_t), [byte])

    def load(element: Any, length: int = count) -> Any:
        pointer = builder.bitcast(start, ir.VectorType(element, length).as_pointer())
        return builder.load(pointer, align=1)

    if kind == "float32":
        return load(FLOAT)
    if kind == "float16":
        return builder.fpext(load(ir.HalfType()), ir.VectorType(FLOAT, count))
    if bits > 4:
        return emit_fields(builder, builder.zext(load(ir.IntType(bits)), words), kind, words(0))
    if count == 1:
        is_odd = builder.trunc(column, cgutils.bool_t)
        pair = builder.zext(load(cgutils.int8_t), words)
        return emit_fields(builder, pair, kind, builder.select(is_odd, words(4), words(0)))
    packed = load(INT, count // 8)
    spread = shuffle(builder, packed, packed, [lane // 8 for lane in range(count)])
    return emit_fields(builder, spread, kind, words([lane % 8 * 4 for lane in range(count)]))


def _run_widener(form: Form, length: int) -> Callable[..., Any]:
    """`widen(codes, scales, zeros, tile, row, band, column, i, j)` sets `length` of a row."""
    count = min(length, LANES)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        matrices = map(partial(Matrix, context, builder), signature.args[:4], arguments)
        codes, *factors, tile = matrices
        row, band, column, i, j = arguments[4:]

        def spread(matrix: Matrix) -> Any:
            if form.block <= 1:
                return emit_read(builder, form.factors, matrix, band, column, count)
            block = builder.udiv(column, column.type(form.block))
            one = emit_read(builder, form.factors, matrix, band, block, 1)
            return shuffle(builder, one, one, [0] * count)

        scales = spread(factors[0]) if form.block else None
        zeros = spread(factors[1]) if form.has_zeros else None
        target = tile.pointer(i, j, FLOAT)
        for lane in map(column.type, range(0, length, count)):
            found = emit_read(builder, form.values, codes, row, builder.add(column, lane), count)
            place = builder.bitcast(builder.gep(target, [lane]), found.type.as_pointer())
            builder.store(emit_scaled(builder, form, found, scales, zeros), place, align=4)
        return context.get_dummy_value()

    def widen(
        typing: Any, a: Any, b: Any, c: Any, d: Any, row: Any, band: Any, at: Any, i: Any, j: Any
    ) -> Any:
        return types.void(a, b, c, d, *[types.int64] * 5), emit

    return intrinsic(widen)


@cache
def widener(form: Form) -> Callable[..., Any]:
    """The loop `(stored, top, left, tile)`. It fills a tile with dense rows from `[top, left]` on.

    `left` is a multiple of 32.
    """
    fitting = (length for length in (_LONGEST_RUN, LANES, 1) if form.block % length == 0)
    length = LANES if form.block == 1 else next(fitting)
    widen_run, widen_one = _run_widener(form, length), _run_widener(form, 1)

    def _widen(stored: Stored, top: int, left: int, tile: _Tile) -> None:
        (codes, scales, zeros, height), width = stored, tile.shape[1]
        for i in range(tile.shape[0]):
            band = top + i if height == 1 else (top + i) // height
            for j in range(0, width - length + 1, length):
                widen_run(codes, scales, zeros, tile, top + i, band, left + j, i, j)
            for j in range(width // length * length, width):
                widen_one(codes, scales, zeros, tile, top + i, band, left + j, i, j)

    return loop(_widen, str(form))()
