"""Read stored matrices as float32 inside loops. Each array is passed as its dense rows of bytes."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.ir.types import Array
from distrt.kernels.cpu.jit.compiler import inline, intrinsic, loop
from distrt.kernels.cpu.jit.tiles import LANES, Matrix, shuffle
from distrt.kernels.cpu.jit.vectors import FLOAT, INT, LANES_TYPE, splat, store

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "uint8": 8, "int4": 4, "uint4": 4}
_SQUARE = 8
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


def emit_fields(builder: Any, words: Any, kind: str, starts: list[int]) -> Any:
    """From each lane of `words`, the element of that `kind` which begins at its bit of `starts`."""
    bits, floats = BITS[kind], ir.VectorType(FLOAT, len(starts))

    def each(number: int) -> Any:
        return words.type([number] * len(starts))

    if kind.startswith("uint"):
        codes = builder.and_(builder.lshr(words, words.type(starts)), each(2**bits - 1))
        return builder.sitofp(codes, floats)
    top = builder.shl(words, words.type([32 - bits - start for start in starts]))
    if kind.startswith("int"):
        return builder.sitofp(builder.ashr(top, each(32 - bits)), floats)
    return builder.bitcast(builder.and_(top, each(-(2 ** (32 - bits)))), floats)


def _emit_read(builder: Any, kind: str, matrix: Matrix, row: Any, column: Any, count: int) -> Any:
    """A vector of `count` elements. Several of 4 bits must begin at an even column."""
    bits, words = BITS[kind], ir.VectorType(INT, count)
    byte = (
        builder.lshr(column, column.type(1))
        if bits == 4
        else builder.mul(column, column.type(bits // 8))
    )
    start = builder.gep(matrix.pointer(row, row.type(0), cgutils.int8_t), [byte])

    def load(element: Any, length: int = count) -> Any:
        return builder.load(
            builder.bitcast(start, ir.VectorType(element, length).as_pointer()), align=1
        )

    if kind == "float32":
        return load(FLOAT)
    if kind == "float16":
        return builder.fpext(load(ir.HalfType()), ir.VectorType(FLOAT, count))
    if bits > 4:
        return emit_fields(builder, builder.zext(load(ir.IntType(bits)), words), kind, [0] * count)
    if count == 1:
        shift = builder.bitcast(builder.trunc(builder.and_(column, column.type(1)), INT), words)
        pair = builder.zext(load(cgutils.int8_t), words)
        return emit_fields(builder, builder.lshr(pair, builder.mul(shift, words([4]))), kind, [0])
    packed = load(INT, count // 8)
    spread = shuffle(builder, packed, packed, [lane // 8 for lane in range(count)])
    return emit_fields(builder, spread, kind, [lane % 8 * 4 for lane in range(count)])


@cache
def _reader(kind: str, count: int) -> Callable[..., Any]:
    """`read(matrix, row, column)` gives one float, or `LANES` of them."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        matrix = Matrix(context, builder, signature.args[0], arguments[0])
        vector = _emit_read(builder, kind, matrix, *arguments[1:], count)
        return vector if count > 1 else builder.extract_element(vector, INT(0))

    def read(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
        return (LANES_TYPE if count > 1 else types.float32)(matrix, types.int64, types.int64), emit

    return intrinsic(read)


@cache
def widener(form: Form) -> Callable[..., Any]:
    """The loop `(stored, top, left, tile)`. It fills a tile with dense rows from `[top, left]` on.

    `left` is a multiple of 32.
    """
    value, values = _reader(form.values, 1), _reader(form.values, LANES)
    factor, factors = _reader(form.factors, 1), _reader(form.factors, LANES)
    block, has_scales, has_zeros = max(1, form.block), form.block > 0, form.has_zeros
    run = next((n for n in (_LONGEST_RUN, LANES) if form.block % n == 0), LANES)
    has_vectors = block == 1 or block % LANES == 0

    @inline
    def spread(array: Array, row: int, column: int) -> Any:
        return (
            factors(array, row, column)
            if block == 1
            else splat(factor(array, row, column // block))
        )

    def _widen(stored: Stored, top: int, left: int, tile: _Tile) -> None:
        (codes, scales, zeros, height), width = stored, tile.shape[1]
        whole = width // run * run if has_vectors else 0
        for i in range(tile.shape[0]):
            row, target = top + i, tile[i]
            band = row if height == 1 else row // height
            for j in range(0, whole, run):
                scale, zero = spread(scales, band, left + j), spread(zeros, band, left + j)
                for lane in range(0, run, LANES):
                    some = values(codes, row, left + j + lane)
                    some = some - zero if has_zeros else some
                    store(target, j + lane, some * scale if has_scales else some)
            for j in range(whole, width):
                one, at = value(codes, row, left + j), (left + j) // block
                one = one - factor(zeros, band, at) if has_zeros else one
                target[j] = one * factor(scales, band, at) if has_scales else one

    return loop(_widen, str(form))()


def _emit_turned(builder: Any, halves: list[Any]) -> list[Any]:
    """The four columns of eight rows of four. Only the first step crosses halves of a register."""
    vectors = [shuffle(builder, halves[n], halves[n + 4], [*range(8)]) for n in range(4)]
    for _ in range(2):
        vectors = [
            shuffle(
                builder, vectors[n], vectors[n + 2], [at + k for k in (0, 8, 1, 9, 4, 12, 5, 13)]
            )
            for n in range(2)
            for at in (0, 2)
        ]
    return vectors


@cache
def turner(kind: str) -> Callable[..., Any]:
    """`turn(matrix, top, left, target)` fills `target` with the transpose from `[top, left]` on."""
    one = _reader(kind, 1)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, target = (Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 3))
        _, row, column, _, i, j = arguments
        rows = [builder.add(row, row.type(n)) for n in range(_SQUARE)]
        halves = [_emit_read(builder, kind, source, at, column, _SQUARE // 2) for at in rows]
        for down, vector in enumerate(_emit_turned(builder, halves)):
            builder.store(vector, target.pointer(i, j, vector.type, down), align=4)
        return context.get_dummy_value()

    @intrinsic
    def turn_half_square(typing: Any, a: Any, row: Any, column: Any, b: Any, i: Any, j: Any) -> Any:
        return types.void(a, types.int64, types.int64, b, types.int64, types.int64), emit

    @inline
    def turn(matrix: Array, top: int, left: int, target: Array) -> None:
        (height, width), step = target.shape, _SQUARE // 2
        rows, columns = height // step * step, width // _SQUARE * _SQUARE
        for j in range(0, columns, _SQUARE):
            for i in range(0, rows, step):
                turn_half_square(matrix, top + j, left + i, target, i, j)
        for i in range(rows if columns == width else 0, height):
            for j in range(columns if i < rows else 0, width):
                target[i, j] = one(matrix, top + j, left + i)

    return turn
