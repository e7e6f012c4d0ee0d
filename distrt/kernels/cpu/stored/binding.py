"""Choose the loop for a product with a stored matrix, and share it among threads.

Every loop takes each sum in the same order: one term at a time within a part of the depth, and then
part by part. So a row's result has the same bits with any other rows, on any number of threads.
"""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import expanded, rows
from distrt.kernels.cpu.gemm.grouped import sorted_by_group
from distrt.kernels.cpu.gemm.panels import WIDTH
from distrt.kernels.cpu.jit.compiler import address_of, compiles_for, direct
from distrt.kernels.cpu.jit.threads import (
    PRODUCTS_PER_ELEMENT,
    call_in_turns,
    shares,
    shrinking,
)
from distrt.kernels.cpu.stored.bands import BAND, by_bands, in_a_word
from distrt.kernels.cpu.stored.many_rows import through_panels
from distrt.kernels.cpu.stored.reading import BITS, Form, Stored, widener
from distrt.kernels.cpu.stored.sweeps import SWEPT, by_sweeps
from distrt.opset.packed import BYTE, PackedMatMul, Packing, Unpack

_DEPTH, _UNIT = 256, 64  # the longest part of a sum; and what parts and pieces are multiples of
_BLOCK = 1 << 16  # widened weights, which stay in a core's own cache
_BAND_ROWS, _SWEEP_ROWS, _SWEEP = 16, 4, 1024
_READING = 4  # reading a weight takes as long as multiplying so many rows by it
_WHOLE_ROW = 1 << 30
_EXACT_ZERO = 256  # every float type holds the integers up to this


def _is_readable(dtype: DType) -> bool:
    """On x86 without that extension, LLVM would call a library that is not there."""
    if dtype == FLOAT16:
        return compiles_for("f16c") or platform.machine() in ("aarch64", "arm64")
    return dtype in (FLOAT32, BFLOAT16)


def _bytes(site: Site, array: Array, dtype: DType) -> Array:
    has_rows = array.dtype == dtype and array.strides[-1] == array.itemsize
    return (array if has_rows else site.dense(array, dtype)).view(BYTE)


def _as_stored(site: Site, packing: Packing | None, arrays: Sequence[Array]) -> tuple[Form, Stored]:
    values = _bytes(site, arrays[0], arrays[0].dtype)
    if packing is None:
        return Form(arrays[0].dtype.name), (values, values, values, 1)
    factors, (height, width) = list(arrays[1:]), packing.block
    dtype = factors[0].dtype
    if dtype != factors[-1].dtype or not _is_readable(dtype) or abs(packing.zero) > _EXACT_ZERO:
        dtype = FLOAT32
    if len(factors) == 1 and packing.zero:
        zeros = site.scratch(factors[0].shape[-1:], dtype)
        site.call(zeros.fill, packing.zero)
        factors.append(expanded(zeros, factors[0].shape))
    factors = [_bytes(site, one, dtype) for one in factors]
    if factors[0].shape[-2] == 1:  # every row has the same
        height, factors = 1, [expanded(one, (*values.shape[:-1], one.shape[-1])) for one in factors]
    kind = f"{'int' if packing.signed else 'uint'}{packing.bits}"
    width = width if width < packing.columns else _WHOLE_ROW
    return Form(kind, dtype.name, width, len(factors) > 1), (
        values,
        factors[0],
        factors[-1],
        height,
    )


def _rounded_up(number: int, unit: int) -> int:
    return number + -number % unit


def _even_part(total: int, most: int) -> int:
    return _rounded_up(-(-total // -(-total // most)), _UNIT)


def _loop(
    site: Site, form: Form, height: int, transpose: bool, x: Array, width: int
) -> tuple[Any, ...]:
    """The loop for as many rows as `x` has, or fewer, and its last arguments, which are scratch.

    Its first ones are `(x, stored, y, start, end)`, for columns `start` to `end` of `y`.
    """
    (count, total), each = x.shape, in_a_word(form)
    depth, scratch = _even_part(total, _DEPTH), partial(site.scratch, dtype=FLOAT32)
    if transpose and count <= _BAND_ROWS and height == 1 and total % each == form.block % each == 0:
        blocks = -(-total // form.block) if form.block else 0
        words, factors = scratch((depth // each, BAND)), scratch((2, blocks, BAND))
        return by_bands(form), words, factors, scratch((count, BAND))
    widening = address_of(widener(form)), BITS[form.values]
    if not transpose and count <= _SWEEP_ROWS and total % SWEPT == 0:
        length = _even_part(width, _SWEEP)
        return by_sweeps(), *widening, depth, scratch((SWEPT, length)), scratch((count, length))
    length = _even_part(width, _BLOCK // depth // _UNIT * _UNIT)
    rooms = (length // WIDTH, depth, WIDTH), (WIDTH, max(length, depth) + WIDTH)
    return through_panels(), *widening, transpose, *map(scratch, rooms)


def packed_matmul(op: PackedMatMul, site: Site) -> bool:
    (x, *others), (y,) = site.operands, site.results
    is_readable = op.packing or _is_readable(others[0].dtype)
    if x.dtype != FLOAT32 or not is_readable or not all(one.size for one in (y, *site.operands)):
        return False
    arrays, transpose = op.stored(others), op.transpose
    if not op.packing and arrays[0].strides[-2] == arrays[0].itemsize != arrays[0].strides[-1]:
        arrays, transpose = [arrays[0].swapaxes(-1, -2)], not transpose
    x, y, (form, stored) = rows(site, x), rows(site, y), _as_stored(site, op.packing, arrays)
    width = y.shape[1]
    work = x.shape[1] * width * (len(x) + _READING) // PRODUCTS_PER_ELEMENT
    threads = len(shares(-(-width // _UNIT), work))
    choose = partial(_loop, site, form, stored[3], transpose)
    if op.grouped:
        _bind_groups(site, choose, x, stored, y, threads)
        return True
    pieces = list(shrinking(width, threads, _UNIT // 2))  # or the last would often have no partner
    if threads == 1 or len(x) <= _BAND_ROWS:  # too short for taking turns to pay
        size = _rounded_up(-(-width // threads), _UNIT)
        pieces = [slice(start, start + size) for start in range(0, width, size)]
    arguments = [(x, stored, y, one.start, min(one.stop, width)) for one in pieces]
    loops = (choose(x, pieces[0].stop) for _ in range(threads))
    menus = [[[direct(partial(run, *one, *rest))] for one in arguments] for run, *rest in loops]
    call_in_turns(site, menus)
    return True


def _bind_groups(
    site: Site, choose: Callable[..., Any], x: Array, stored: Stored, y: Array, threads: int
) -> None:
    """The rows are copied in their groups' order, and threads take the groups in turns."""
    *stacks, height = stored
    matrices = [(*arrays, height) for arrays in zip(*stacks, strict=True)]
    order, starts = sorted_by_group(site, site.operands[-1], len(matrices))
    sorted_x, sorted_y = site.scratch(x.shape, FLOAT32), site.scratch(y.shape, FLOAT32)
    site.call(np.take, x, order, 0, sorted_x, "clip")  # which, unlike "raise", needs no buffer

    def multiply(pair: Sequence[Any], group: int) -> None:
        members = slice(*starts[group : group + 2])
        if group == len(matrices):
            sorted_y[members] = 0
        elif count := members.stop - members.start:
            run, *rooms = pair[0] if count <= _SWEEP_ROWS else pair[1]
            run(sorted_x[members], matrices[group], sorted_y[members], 0, y.shape[1], *rooms)
        y[order[members]] = sorted_y[members]

    loops = [[choose(x[:n], y.shape[1]) for n in (_SWEEP_ROWS, len(x))] for _ in range(threads)]
    groups = range(len(matrices) + 1)
    call_in_turns(site, [[[partial(multiply, pair, n)] for n in groups] for pair in loops])


def unpack(op: Unpack, site: Site) -> bool:
    (y,) = site.results
    if not y.size or (y.ndim > 2 and op.packing.block[0] > 1):
        return False
    form, stored = _as_stored(site, op.packing, [rows(site, one) for one in site.operands])
    site.call(widener(form), stored, 0, 0, rows(site, y))
    return True
