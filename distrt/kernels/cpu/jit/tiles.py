"""Small blocks of a float32 product whose sums stay in vector registers, written in LLVM IR.

A tile is called as `tile(a, b, c, i, j, first, last, add)`. It sets the block of `c` that begins
at `[i, j]` to that of `a[:, first:last] @ b[first:last]`, or with `add` adds to it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from distrt.kernels.cpu.jit.compiler import intrinsic

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
HAS_WIDE_VECTORS = bool(
    binding.get_host_cpu_features().get("avx2")
)  # or `LANES` take two registers
OUTER_WIDTH, INNER_WIDTH = 2 * LANES, 4  # columns of a tile

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_CONTRACT = ("contract",)


class Matrix:
    """Emits the loads and stores of one strided matrix."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, array.data
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        self.shape = cgutils.unpack_tuple(builder, array.shape)

    def pointer(self, row: Any, column: Any, kind: Any, down: int = 0, across: int = 0) -> Any:
        builder, (row_step, column_step) = self._builder, self.strides
        row, column = builder.add(row, row.type(down)), builder.add(column, column.type(across))
        offset = builder.add(builder.mul(row, row_step), builder.mul(column, column_step))
        start = builder.bitcast(self._data, cgutils.voidptr_t)
        return builder.bitcast(builder.gep(start, [offset]), kind.as_pointer())

    def load(self, row: Any, column: Any, kind: Any, down: int = 0, across: int = 0) -> Any:
        return self._builder.load(self.pointer(row, column, kind, down, across), align=4)

    def write(self, row: Any, column: Any, values: list[Any], add: Any) -> None:
        """Store, or add, a vector to each of several rows."""
        builder = self._builder
        for down, value in enumerate(values):
            pointer = self.pointer(row, column, value.type, down)
            total = builder.fadd(builder.load(pointer, align=4), value)
            builder.store(builder.select(add, total, value), pointer, align=4)


def _tile(emit_block: Callable[..., list[Any]]) -> Callable[..., Any]:
    """`emit_block(builder, a, b, i, j, first, last)` returns a vector for each row."""

    def tile(
        typing: Any, a: Any, b: Any, c: Any, i: Any, j: Any, first: Any, last: Any, add: Any
    ) -> Any:
        return types.void(a, b, c, *[types.int64] * 4, types.boolean), emit

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, c = (Matrix(context, builder, signature.args[n], arguments[n]) for n in range(3))
        i, j, first, last, add = arguments[3:]
        c.write(i, j, emit_block(builder, a, b, i, j, first, last), add)
        return context.get_dummy_value()

    return intrinsic(tile)


def prefetch(builder: Any, address: Any) -> None:
    """Ask for memory ahead of its use. It need not exist, since this never faults."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, _INT(0), _INT(2), _INT(1)])


def zeros(builder: Any, kind: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(builder, kind(None)) for _ in range(count)]


def add_product(builder: Any, total: Any, x: Any, y: Any) -> None:
    product = builder.fmul(x, y, flags=_CONTRACT)
    builder.store(builder.fadd(builder.load(total), product, flags=_CONTRACT), total)


def shuffle(builder: Any, x: Any, y: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.VectorType(_INT, len(lanes))(lanes))


def transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """The columns of a square, by perfect shuffles. Its side is a power of two."""
    side, half = len(vectors), len(vectors) // 2
    low = [lane + start for lane in range(half) for start in (0, side)]
    for _ in range(side.bit_length() - 1):
        vectors = [
            shuffle(builder, vectors[n], vectors[n + half], [lane + start for lane in low])
            for n in range(half)
            for start in (0, half)
        ]
    return vectors


def outer_tile(height: int) -> Callable[..., Any]:
    """A tile for a `b` with dense rows, which it scales by single elements of `a`."""
    vector = ir.VectorType(_FLOAT, OUTER_WIDTH)

    def emit(builder: Any, a: Matrix, b: Matrix, i: Any, j: Any, first: Any, last: Any) -> Any:
        totals = zeros(builder, vector, height)
        with cgutils.for_range_slice(builder, first, last, first.type(1)) as (k, _):
            row = b.load(k, j, vector)
            prefetch(builder, b.pointer(k, j, cgutils.int8_t, across=2 * OUTER_WIDTH))
            for down, total in enumerate(totals):
                single = builder.insert_element(vector(None), a.load(i, k, _FLOAT, down), _INT(0))
                factor = shuffle(builder, single, single, [0] * OUTER_WIDTH)
                add_product(builder, total, factor, row)
        return [builder.load(total) for total in totals]

    return _tile(emit)


def inner_tile(height: int) -> Callable[..., Any]:
    """A tile of dot products, for dense rows in `a` and dense columns in `b`.

    The depth must be a multiple of `LANES`.
    """
    vector = ir.VectorType(_FLOAT, LANES)

    def emit(builder: Any, a: Matrix, b: Matrix, i: Any, j: Any, first: Any, last: Any) -> Any:
        totals = [zeros(builder, vector, INNER_WIDTH) for _ in range(height)]
        with cgutils.for_range_slice(builder, first, last, first.type(LANES)) as (k, _):
            rows = [a.load(i, k, vector, down) for down in range(height)]
            for across in range(INNER_WIDTH):
                column = b.load(k, j, vector, across=across)
                for row, sums in zip(rows, totals, strict=True):
                    add_product(builder, sums[across], row, column)
        return [_lane_sums(builder, [builder.load(total) for total in sums]) for sums in totals]

    return _tile(emit)


def _lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """One vector that holds the sum of the lanes of each of four."""

    def paired(x: Any, y: Any) -> Any:
        # Neighbours are added within groups of four lanes, which takes one cheap shuffle each.
        starts = range(0, LANES, 4)
        even = [start + lane for start in starts for lane in (0, 2, LANES, LANES + 2)]
        odd = [lane + 1 for lane in even]
        return builder.fadd(shuffle(builder, x, y, even), shuffle(builder, x, y, odd))

    sums = paired(paired(*vectors[:2]), paired(*vectors[2:]))
    while (half := sums.type.count // 2) >= INNER_WIDTH:
        low, high = (shuffle(builder, sums, sums, [*range(at, at + half)]) for at in (0, half))
        sums = builder.fadd(low, high)
    return sums
