"""Widen a matrix and transpose it at once. That is for rows too short for dot products to pay."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import types
from numba.core import cgutils

from distrt.kernels.cpu.jit.compiler import intrinsic, loop
from distrt.kernels.cpu.jit.tiles import Matrix, transposed
from distrt.kernels.cpu.stored.reading import Form, Stored, Strided2, emit_weights

_SQUARE = 8


def _square_turner(form: Form, side: int) -> Callable[..., Any]:
    """`turn(codes, scales, zeros, tile, row, height, column, i, j)` sets a square at `[i, j]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *stored, tile = map(partial(Matrix, context, builder), signature.args[:4], arguments)
        top, height, column, i, j = arguments[4:]
        vectors: list[Any] = []
        for down in range(side):
            row = builder.add(top, top.type(down))
            band = builder.udiv(row, height) if side == 1 and form.block else row
            pairs = zip(stored, (row, band, band), strict=True)
            rows = [matrix.pointer(at, at.type(0), cgutils.int8_t) for matrix, at in pairs]
            vectors += emit_weights(builder, form, rows, column, side)
        for down, vector in enumerate(transposed(builder, vectors)):
            builder.store(vector, tile.pointer(i, j, vector.type, down), align=4)
        return context.get_dummy_value()

    def turn(
        typing: Any, a: Any, b: Any, c: Any, d: Any, row: Any, height: Any, at: Any, i: Any, j: Any
    ) -> Any:
        return types.void(a, b, c, d, *[types.int64] * 5), emit

    return intrinsic(turn)


@cache
def turner(form: Form) -> Callable[..., Any]:
    """A loop that does for the matrix's transpose what a `widener` does for the matrix."""
    side = _SQUARE if form.block % _SQUARE == 0 else 1
    turn_square, turn_one = _square_turner(form, side), _square_turner(form, 1)

    def _turn(stored: Stored, top: int, left: int, tile: Strided2) -> None:
        (codes, scales, zeros, height), (depth, width) = stored, tile.shape
        rows, columns = depth // side * side if height == 1 else 0, width // side * side
        for j in range(0, columns, side):
            for i in range(0, rows, side):
                turn_square(codes, scales, zeros, tile, left + j, height, top + i, i, j)
        for i in range(depth):
            for j in range(columns if i < rows else 0, width):
                turn_one(codes, scales, zeros, tile, left + j, height, top + i, i, j)

    return loop(_turn, str(form))()
