"""The inner steps of a packed float32 product, written in LLVM IR.

A panel is `WIDTH` columns of the right operand, copied so that its rows lie end to end.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from distrt.kernels.cpu.compiler import intrinsic
from distrt.kernels.cpu.tiles import LANES, Matrix, add_product, prefetch, shuffle, zeros

WIDTH = 64 if LANES == 16 else 16  # six rows of sums then fill three quarters of the registers

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_ROW, _VECTOR = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_FLOAT, LANES)
_LINE = 16  # floats


def panel_tile(height: int) -> Callable[..., Any]:
    """`tile(a, i, panel, c, ci, cj, add, ahead, step)` multiplies rows of `a` from `i` by a panel.

    It writes or adds at `c[ci, cj]`. Meanwhile it prefetches from the address `ahead`, moving on
    by `step` bytes for each row of the panel.
    """

    def typed(
        typing: Any,
        a: Any,
        i: Any,
        panel: Any,
        c: Any,
        ci: Any,
        cj: Any,
        add: Any,
        ahead: Any,
        step: Any,
    ) -> Any:
        whole = types.int64
        return types.void(a, whole, panel, c, whole, whole, types.boolean, whole, whole), emit

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, panel, c = (Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 2, 3))
        _, i, _, _, ci, cj, add, ahead, step = arguments
        for down in range(height):
            for across in range(0, WIDTH, _LINE):
                prefetch(builder, c.pointer(ci, cj, cgutils.int8_t, down, across))
        totals, rows = zeros(builder, _ROW, height), panel.pointer(i.type(0), i.type(0), _ROW)
        with cgutils.for_range(builder, panel.shape[0]) as turn:
            row = builder.load(builder.gep(rows, [turn.index]), align=4)
            address = builder.add(ahead, builder.mul(turn.index, step))
            prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))
            for down, total in enumerate(totals):
                single = builder.insert_element(
                    _ROW(None), a.load(i, turn.index, _FLOAT, down), _INT(0)
                )
                add_product(builder, total, shuffle(builder, single, single, [0] * WIDTH), row)
        with builder.if_else(add) as branches:
            for is_added, branch in zip((True, False), branches, strict=True):
                with branch:
                    for down, total in enumerate(totals):
                        value, pointer = builder.load(total), c.pointer(ci, cj, _ROW, down)
                        if is_added:
                            value = builder.fadd(builder.load(pointer, align=4), value)
                        builder.store(value, pointer, align=4)
        return context.get_dummy_value()

    return intrinsic(typed)


def _mover(move: Callable[..., None]) -> Callable[..., Any]:
    """A function `(source, i, j, target, ti, tj)` that copies a block between those places."""

    def typed(typing: Any, source: Any, i: Any, j: Any, target: Any, ti: Any, tj: Any) -> Any:
        return types.void(source, types.int64, types.int64, target, types.int64, types.int64), emit

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, target = (Matrix(context, builder, signature.args[n], arguments[n]) for n in (0, 3))
        move(builder, source, *arguments[1:3], target, *arguments[4:])
        return context.get_dummy_value()

    return intrinsic(typed)


def row_copier(width: int) -> Callable[..., Any]:
    """Copies `width` dense elements of a row."""
    kind = ir.VectorType(_FLOAT, width)

    def move(
        builder: Any, source: Matrix, i: Any, j: Any, target: Matrix, ti: Any, tj: Any
    ) -> None:
        builder.store(source.load(i, j, kind), target.pointer(ti, tj, kind), align=4)

    return _mover(move)


@_mover
def copy_square(
    builder: Any, source: Matrix, i: Any, j: Any, target: Matrix, ti: Any, tj: Any
) -> None:
    """Copies `LANES` rows and columns, from dense columns to dense rows."""
    vectors, half = [source.load(i, j, _VECTOR, across=n) for n in range(LANES)], LANES // 2
    low = [lane + side for lane in range(half) for side in (0, LANES)]
    for _ in range(LANES.bit_length() - 1):  # perfect shuffles, which end in the transpose
        vectors = [
            shuffle(builder, vectors[n], vectors[n + half], [lane + start for lane in low])
            for n in range(half)
            for start in (0, half)
        ]
    for down, vector in enumerate(vectors):
        builder.store(vector, target.pointer(ti, tj, _VECTOR, down), align=4)
