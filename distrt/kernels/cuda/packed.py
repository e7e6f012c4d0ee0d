"""Products with stored matrices. A few rows read the stored form; more go to cuBLAS by tiles.

cuBLAS picks its order of sums by the number of rows. So a product in a fixed order never goes
there, and its kernel and its parts depend only on the types and the matrix.
"""

from collections.abc import Sequence

import numpy as np

from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import FLOAT32, FLOAT64, HALVES, Array, DType
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import arrays_of, copy, dense, for_floats, launch
from distrt.kernels.cuda.blas import LARGEST_SIZE
from distrt.kernels.cuda.device import BLOCK, CHUNK, WARP, Grid, Module, ceil_div, real
from distrt.kernels.cuda.grouped import SIDE, sorted_rows, squares
from distrt.kernels.cuda.products import multiply
from distrt.kernels.cuda.walks import steps
from distrt.opset.packed import PackedMatMul, Packing, Unpack

TILE = 2**23  # weights that are widened at a time
_FEW, _ACROSS = 8, 8  # as in source/packed.cu
_LEAST_SPAN, _MOST_PARTS = 128, 64
_BUSY_WARPS, _BUSY_BLOCKS = 4096, 256  # about what it takes to fill a large card
_FORM = np.dtype([("sizes", "i8", 6), ("steps", "i8", (3, 3))])


class _Stored:
    """The `Stored` of source/stored.cuh, whose weights are read as `dtype`."""

    def __init__(
        self, site: Site, packing: Packing | None, arrays: Sequence[Array], dtype: DType
    ) -> None:
        self._site, self._dtype, self._bits = site, dtype, packing.bits if packing else 0
        self.rows, self.columns = arrays[0].shape[-2:]
        codes, factors = (arrays[0], arrays[1:]) if packing else (None, arrays)
        sizes = (1, 1, 0, 0)
        if packing:
            self.columns, (down, across) = packing.columns, packing.block
            sizes = min(down, self.rows), min(across, self.columns), packing.signed, packing.zero
            if factors[0].dtype != factors[-1].dtype or factors[0].dtype == FLOAT64:
                factors = [dense(site, one, FLOAT32) for one in factors]
        self._factor_dtype = factors[0].dtype
        stacks = [self._stack(one) for one in [codes, *factors, None][:3]]
        form = np.zeros(1, _FORM)
        form["sizes"] = self.rows, self.columns, *sizes
        form["steps"] = [strides for _, strides in stacks]
        self._arguments = *(array for array, _ in stacks), form

    def _stack(self, array: Array | None) -> tuple[Array | None, Sequence[int]]:
        """With the steps of three axes. It is copied only if its leading ones cannot be joined."""
        if array is None:
            return None, (0, 0, 0)
        *_, rows, columns = shape = array.shape
        stacked = (array.size // (rows * columns), rows, columns)
        view = View(shape, steps(array, shape)).reshaped(stacked)
        return (array, view.strides) if view else self._stack(dense(self._site, array))

    def launch(self, file: str, name: str, grid: Grid, *arguments: object) -> None:
        launch(self._site, self.module(file), name, grid, *arguments, *self._arguments)

    def module(self, file: str) -> Module:
        return Module(file, self._dtype, self._factor_dtype, self._bits)

    def widen(self, target: Array, first: int, height: int) -> None:
        """Into the first columns of a dense `target`."""
        grid = Grid.of_threads(height * ceil_div(self.columns, CHUNK))
        self.launch("packed", "widen", grid, target, target.shape[-1], first, height)


@for_floats
def _unpack(op: Unpack, site: Site) -> bool:
    (matrix,) = site.results
    if max(matrix.shape) > LARGEST_SIZE:
        return False
    stored = _Stored(site, op.packing, site.operands, matrix.dtype)
    stored.widen(matrix, 0, matrix.size // stored.columns)
    return True


@for_floats
def _packed_matmul(op: PackedMatMul, site: Site) -> bool:
    (x, *others), (y,) = site.operands, site.results
    arrays, count = op.stored(others), y.size // y.shape[-1]
    if max(count, x.shape[-1], y.shape[-1]) > LARGEST_SIZE:
        return False
    if not (op.grouped or op.packing or op.fixed_order) and arrays[0].dtype == x.dtype:
        multiply(site, y, x, arrays[0].swapaxes(0, 1) if op.transpose else arrays[0])
        return True
    stored, x = _Stored(site, op.packing, arrays, x.dtype), dense(site, x)
    if op.grouped:
        groups = arrays[0].shape[0]
        name = "groups_transposed" if op.transpose else "groups_plain"
        arguments = y, x, *sorted_rows(site, groups), groups
        stored.launch("packed_squares", name, squares(count, groups, y.shape[-1]), *arguments)
        return True
    if op.fixed_order:
        has_tensor_cores = x.dtype in HALVES and arrays_of(site).gpu.properties["major"] >= 8
        method = _by_squares if has_tensor_cores else _by_warps
    else:
        method = _by_tiles if count > _FEW else _by_warps
    method(site, stored, y.reshape(count, -1), x.reshape(count, -1), op.transpose)
    return True


def _by_warps(site: Site, stored: _Stored, y: Array, x: Array, transpose: bool) -> None:
    count = x.shape[0]

    def grid(warps: int) -> Grid:
        one_turn = Grid.of_threads(warps * WARP)
        return Grid(one_turn.blocks * ceil_div(count, _FEW), one_turn.threads)

    if transpose:
        stored.launch("packed", "few_transposed", grid(stored.rows), y, x, count)
        return
    strips = ceil_div(stored.columns, _ACROSS * CHUNK)
    parts, span = _parts(site, y, x, ceil_div(_BUSY_WARPS, strips))
    stored.launch("packed", "few_plain", grid(len(parts) * strips), parts, x, count, span)
    _add_parts(site, stored, y, parts)


def _by_squares(site: Site, stored: _Stored, y: Array, x: Array, transpose: bool) -> None:
    count, across = x.shape[0], ceil_div(y.shape[1], SIDE)
    parts, span = _parts(site, y, x, ceil_div(_BUSY_BLOCKS, across))
    grid = Grid(len(parts) * across * ceil_div(count, SIDE), BLOCK)
    name = "squares_transposed" if transpose else "squares_plain"
    stored.launch("packed_squares", name, grid, parts, x, count, span)
    _add_parts(site, stored, y, parts)


def _parts(site: Site, y: Array, x: Array, wanted: int) -> tuple[Array, int]:
    """Room for parts of the sums, and the terms in each. Whole sums would leave a card idle."""
    depth = x.shape[1]
    span = _LEAST_SPAN * ceil_div(depth, _LEAST_SPAN * min(wanted, _MOST_PARTS))
    return site.scratch((ceil_div(depth, span), y.size), real(y.dtype)), span


def _add_parts(site: Site, stored: _Stored, y: Array, parts: Array) -> None:
    arguments = y, parts, *parts.shape
    launch(site, stored.module("packed"), "add_parts", Grid.of_threads(y.size), *arguments)


def _by_tiles(site: Site, stored: _Stored, y: Array, x: Array, transpose: bool) -> None:
    """Tiles begin at multiples of CHUNK, and so do their rows, as the tensor cores prefer."""
    leading = CHUNK * ceil_div(stored.columns, CHUNK)
    height = min(stored.rows, CHUNK * max(1, TILE // (leading * CHUNK)))
    tile, total = site.scratch((height, leading), x.dtype), y
    if not transpose and height < stored.rows and y.dtype != real(y.dtype):
        total = site.scratch(y.shape, real(y.dtype))  # so that the sum is rounded once
    for first in range(0, stored.rows, height):
        weights = tile[: min(height, stored.rows - first), : stored.columns]
        rows = slice(first, first + weights.shape[0])
        stored.widen(tile, first, weights.shape[0])
        if transpose:
            multiply(site, y[:, rows], x, weights.swapaxes(0, 1))
        else:
            multiply(site, total, x[:, rows], weights, add=first > 0)
    if total is not y:
        copy(site, y, total)


KERNELS: dict[type[Op], Kernel] = {Unpack: _unpack, PackedMatMul: _packed_matmul}
