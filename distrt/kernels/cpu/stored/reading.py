"""Read stored matrices as float32 inside loops. Each array is passed as its dense rows of bytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Annotated, Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.ir.types import Array
from distrt.kernels.cpu.jit.compiler import compiles_for, intrinsic, loop
from distrt.kernels.cpu.jit.tiles import LANES, Matrix, shuffle
from distrt.kernels.cpu.jit.vectors import FLOAT, INT, VECTOR, emit_call

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "uint8": 8, "int4": 4, "uint4": 4}
RUN = 64  # columns, of the longest run that is widened at once
_SHORT_RUN = 8

Strided2: TypeAlias = Annotated[Array, types.float32[:, :]]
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

    @property
    def bits(self) -> int:
        return BITS[self.values]

    def __str__(self) -> str:
        return "_".join(map(str, (*self, LANES)))


def _emit_scaled(builder: Any, form: Form, codes: Any, scales: Any, zeros: Any) -> Any:
    """Weights from their `codes`. Every loop gets them here, so that all round alike."""
    if form.has_zeros and form.factors != "float32":
        # Products of such short numbers are exact, and this takes one instruction for each weight.
        offsets = builder.fneg(builder.fmul(zeros, scales))
        name = f"llvm.fmuladd.v{codes.type.count}f32"
        return emit_call(builder, name, codes.type, codes, scales, offsets)
    codes = builder.fsub(codes, zeros) if form.has_zeros else codes
    return builder.fmul(codes, scales) if form.block else codes


def _emit_load(builder: Any, kind: str, row: Any, column: Any, result: Any) -> Any:
    """The bytes of a row of that `kind`, from a `column` on."""
    bits, whole = BITS[kind], column.type
    if bits == 4:
        start = builder.gep(row, [builder.lshr(column, whole(1))])
    else:
        start = builder.gep(row, [builder.mul(column, whole(bits // 8))])
    return builder.load(builder.bitcast(start, result.as_pointer()), align=1)


def _emit_nibbles(builder: Any, kind: str, row: Any, column: Any, count: int) -> Any:
    """Each lane has an element in its lowest four bits, and anything in the others."""
    words = ir.VectorType(INT, count)
    if count == 1:
        pair = _emit_load(builder, kind, row, column, ir.VectorType(cgutils.int8_t, 1))
        is_odd = builder.trunc(column, cgutils.bool_t)
        return builder.lshr(builder.zext(pair, words), builder.select(is_odd, words(4), words(0)))
    if count == 16 and compiles_for("avx512vbmi"):
        octets = ir.VectorType(cgutils.int8_t, 64)
        packed = _emit_load(builder, kind, row, column, ir.VectorType(ir.IntType(64), 1))
        copies = builder.bitcast(shuffle(builder, packed, packed, [0] * 8), octets)
        starts = octets([byte // 4 * 4 for byte in range(64)])
        picked = emit_call(builder, "llvm.x86.avx512.pmultishift.qb.512", octets, starts, copies)
        return builder.bitcast(picked, words)
    packed = _emit_load(builder, kind, row, column, ir.VectorType(INT, count // 8))
    spread = shuffle(builder, packed, packed, [lane // 8 for lane in range(count)])
    return builder.lshr(spread, words([lane % 8 * 4 for lane in range(count)]))


def _emit_nibble_values(builder: Any, kind: str, nibbles: Any) -> Any:
    words = nibbles.type
    if kind == "uint4":
        codes = builder.and_(nibbles, words(15))
    else:
        codes = builder.ashr(builder.shl(nibbles, words(28)), words(28))
    return builder.sitofp(codes, ir.VectorType(FLOAT, words.count))


def _emit_read(builder: Any, kind: str, row: Any, column: Any, count: int) -> Any:
    """A vector of `count` elements. Several of 4 bits must begin at an even column."""
    words, floats = ir.VectorType(INT, count), ir.VectorType(FLOAT, count)
    if BITS[kind] == 4:
        return _emit_nibble_values(builder, kind, _emit_nibbles(builder, kind, row, column, count))
    element = {"float32": FLOAT, "float16": ir.HalfType()}.get(kind, ir.IntType(BITS[kind]))
    found = _emit_load(builder, kind, row, column, ir.VectorType(element, count))
    if kind == "float32":
        return found
    if kind == "float16":
        return builder.fpext(found, floats)
    if kind == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(found, words), words(16)), floats)
    return builder.sitofp((builder.sext if kind == "int8" else builder.zext)(found, words), floats)


def _emit_factor(builder: Any, form: Form, row: Any, column: Any, lane: int, length: int) -> Any:
    """The scales, or the zeros, of the vector that begins at that `lane` of a run."""
    count, at = min(length, LANES), builder.add(column, column.type(lane))
    if form.block == 1:
        return _emit_read(builder, form.factors, row, at, count)
    if form.factors == "bfloat16" and length == 2 * form.block:
        # A load alone spreads a word over a register. Half a word would take a shuffle too.
        block = builder.udiv(column, column.type(form.block))
        pair = _emit_load(builder, form.factors, row, block, ir.VectorType(INT, 1))
        words = shuffle(builder, pair, pair, [0] * count)
        if lane < form.block:
            words = builder.shl(words, words.type(16))
        else:
            words = builder.and_(words, words.type(-1 << 16))
        return builder.bitcast(words, ir.VectorType(FLOAT, count))
    one = _emit_read(builder, form.factors, row, builder.udiv(at, column.type(form.block)), 1)
    return shuffle(builder, one, one, [0] * count)


def emit_weights(
    builder: Any, form: Form, rows: Sequence[Any], column: Any, length: int
) -> Iterator[Any]:
    """The vectors of `length` weights. `rows` point to a row's codes, scales and zeros.

    No vector may cross from a block into the next, and `column` is a multiple of `length`.
    """
    count, scales, zeros, table = min(length, LANES), None, None, None
    has_table = form.bits == 4 and count == 16 and form.block > 1 and compiles_for("avx512f")
    for lane in range(0, length, count):
        at = builder.add(column, column.type(lane))
        if form.block and lane % math.gcd(form.block, length) == 0:
            scales = _emit_factor(builder, form, rows[1], column, lane, length)
            if form.has_zeros:
                zeros = _emit_factor(builder, form, rows[2], column, lane, length)
            if has_table:  # a register holds the weights of all sixteen codes
                every = ir.VectorType(INT, count)(list(range(count)))
                codes = _emit_nibble_values(builder, form.values, every)
                table = _emit_scaled(builder, form, codes, scales, zeros)
        if has_table:
            nibbles = _emit_nibbles(builder, form.values, rows[0], at, count)
            yield emit_call(builder, "llvm.x86.avx512.permvar.sf.512", VECTOR, table, nibbles)
        else:
            codes = _emit_read(builder, form.values, rows[0], at, count)
            yield _emit_scaled(builder, form, codes, scales, zeros)


def _run_widener(form: Form, length: int) -> Callable[..., Any]:
    """`widen(codes, scales, zeros, tile, row, band, column, i, j)` sets `length` of a row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *stored, tile = map(partial(Matrix, context, builder), signature.args[:4], arguments)
        row, band, column, i, j = arguments[4:]
        pairs = zip(stored, (row, band, band), strict=True)
        rows = [matrix.pointer(at, at.type(0), cgutils.int8_t) for matrix, at in pairs]
        target = tile.pointer(i, j, FLOAT)
        for n, weights in enumerate(emit_weights(builder, form, rows, column, length)):
            place = builder.gep(builder.bitcast(target, weights.type.as_pointer()), [INT(n)])
            builder.store(weights, place, align=4)
        return context.get_dummy_value()

    def widen(
        typing: Any, a: Any, b: Any, c: Any, d: Any, row: Any, band: Any, at: Any, i: Any, j: Any
    ) -> Any:
        return types.void(a, b, c, d, *[types.int64] * 5), emit

    return intrinsic(widen)


@cache
def widener(form: Form) -> Callable[..., Any]:
    """The loop `(stored, top, left, tile)`. It fills a tile with dense rows from `[top, left]` on.

    `left` is a multiple of `RUN`, or for a narrower tile of half that.
    """
    fitting = [
        n for n in (RUN, LANES, _SHORT_RUN, 1) if form.block % min(n, LANES) == 0 or form.block == 1
    ]
    long, short = fitting[0], min(fitting[0], _SHORT_RUN)
    widen_long, widen_short, widen_one = (_run_widener(form, n) for n in (long, short, 1))

    def _widen(stored: Stored, top: int, left: int, tile: Strided2) -> None:
        (codes, scales, zeros, height), width = stored, tile.shape[1]
        for i in range(tile.shape[0]):
            band, j = top + i if height == 1 else (top + i) // height, 0
            while j + long <= width:
                widen_long(codes, scales, zeros, tile, top + i, band, left + j, i, j)
                j += long
            while j < width:
                if j + short <= width:
                    widen_short(codes, scales, zeros, tile, top + i, band, left + j, i, j)
                    j += short
                else:
                    widen_one(codes, scales, zeros, tile, top + i, band, left + j, i, j)
                    j += 1

    return loop(_widen, str(form))()
