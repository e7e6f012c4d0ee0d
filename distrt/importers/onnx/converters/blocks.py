"""ONNX Runtime's operators on weights of a few bits, with a scale for each block of them."""

from collections.abc import Mapping

import numpy as np

from distrt.importers.constants import choice
from distrt.importers.onnx.dtypes import Narrow
from distrt.importers.onnx.packed import Codes, Packed, integers, look_up, numbers_in
from distrt.importers.source import Row
from distrt.ir.types import FLOAT32, normalize_axis
from distrt.ops.arithmetic import where
from distrt.ops.shapes import repeat
from distrt.tracing.expr import Expr
from distrt.tracing.indexing import slice_axis, take

# The values of bitsandbytes' two types (Dettmers et al. 2023, appendix E).
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.array(
    [
        [-1.0, -0.6961928010, -0.5250730515, -0.3949174881],
        [-0.2844413817, -0.1847734302, -0.0910500363, 0.0],
        [0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417],
        [0.4407098293, 0.5626170039, 0.7229568362, 1.0],
    ]
).ravel()


def _unsigned(bits: int) -> Narrow:
    return Narrow(choice("bits", bits, 2, 4, 8), is_signed=False)


def _matmul_n_bits(
    x: Expr,
    data: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    groups: Expr | None = None,
    bias: Expr | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least that will do
    weight_prepacked: int = 0,
) -> Expr:
    choice("weight_prepacked", weight_prepacked, 0)
    if data.size:
        y = x @ _matrix(data, scales, zeros, groups, (N, K), bits, block_size).astype(x.dtype).T
    else:  # a projection that the model leaves out
        y = x.scalar(0).broadcast_to((*x.shape[:-1], N))
    return y if bias is None else y + bias


def _matrix(
    data: Expr,
    scales: Expr,
    zeros: Expr | None,
    groups: Expr | None,
    shape: tuple[int, int],
    bits: int,
    block_size: int,
) -> Expr:
    """`groups` gives the block of each column, where they are not in order."""
    (rows, columns), kind = shape, _unsigned(bits)
    data, scales, middle = data.reshape(rows, -1), scales.reshape(rows, -1), 1 << bits - 1
    if zeros is not None and zeros.type.is_float:
        zeros = zeros.reshape(scales.shape)
    elif zeros is not None:
        zeros = numbers_in(zeros.reshape(rows, -1), kind, scales.shape[1])
    block = (1, block_size)
    if groups is not None:
        block, scales = (1, 1), take(scales, groups[:columns], 1)
        zeros = None if zeros is None else take(zeros, groups[:columns], 1)
    return Codes(data, kind, columns).scaled(scales, middle if zeros is None else zeros, block)


def _matmul_bnb(
    x: Expr,
    data: Expr,
    scales: Expr,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # only whether the runtime keeps what a gradient needs
) -> Expr:
    values = _NF4 if choice("quant_type", quant_type, 0, 1) else _FP4
    table = values[integers(_unsigned(4))[:, ::-1]].astype(FLOAT32)  # the high bits come first
    numbers = look_up(data.reshape(data.size), table, N * K)
    weight = (numbers * _spread(scales, 0, block_size, N * K)).reshape(N, K).astype(x.dtype)
    return x @ (weight.T if transB else weight)


def _gather_blocks(
    data: Expr | Packed,
    indices: Expr,
    scales: Expr,
    zeros: Expr | Packed | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Expr:
    axis, blocked = (normalize_axis(one, scales.ndim) for one in (gather_axis, quantize_axis))
    size = data.shape[axis]
    inside = (indices >= -size) & (indices < size)
    indices = where(inside, indices, 0) % size
    blocks = indices // block_size if axis == blocked else indices

    def picked(x: Expr | Packed, places: Expr, count: int) -> Expr:
        if isinstance(x, Packed):
            return x.take(places, axis)
        return numbers_in(take(x, places, axis), _unsigned(bits), count)

    def spread(term: Expr) -> Expr:
        moved = blocked + (indices.ndim - 1) * (blocked > axis)
        return term if axis == blocked else _spread(term, moved, block_size, numbers.shape[moved])

    numbers = picked(data, indices, data.shape[-1] * 8 // bits)
    if zeros is not None:
        numbers = numbers - spread(picked(zeros, blocks, scales.shape[-1]))
    elif not isinstance(data, Packed):
        numbers = numbers - (1 << bits - 1)
    y = numbers * spread(take(scales, blocks, axis))
    inside = inside.reshape(*indices.shape, *[1] * (scales.ndim - axis - 1))
    return where(inside, y, 0).astype(scales.dtype)


def _spread(term: Expr, axis: int, block_size: int, size: int) -> Expr:
    """From one for each block to one for each element."""
    return slice_axis(repeat(term.astype(FLOAT32), block_size, axis), axis, slice(size))


ROWS: Mapping[str, Row] = {
    "MatMulNBits": _matmul_n_bits,
    "MatMulBnb4": _matmul_bnb,
    "GatherBlockQuantized": _gather_blocks,
}
