"""Linear quantisation. Integer products are worked out in float64, which holds them exactly."""

from collections.abc import Mapping

import numpy as np

from distrt.importers.decompositions.gathers import per_axis
from distrt.importers.onnx.converters.images import Sizes, convolve
from distrt.importers.onnx.dtypes import to_dtype
from distrt.importers.source import Row
from distrt.ir.types import FLOAT32, FLOAT64, DType, normalize_axis
from distrt.ops import special
from distrt.ops.arithmetic import clip, maximum, minimum, where
from distrt.ops.shapes import repeat
from distrt.tracing.expr import Expr
from distrt.tracing.indexing import slice_axis

_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)


def _aligned(term: Expr, x: Expr, axis: int, block_size: int = 0) -> Expr:
    """A scale or a zero point: one in all, one for each entry of `axis`, or one for each block."""
    if term.size == 1:
        return term.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        return slice_axis(repeat(term, block_size, axis), axis, slice(x.shape[axis]))
    return per_axis(term, x, axis) if term.ndim == 1 else term


def _centered(x: Expr, zero: Expr | None, dtype: DType, axis: int, block_size: int = 0) -> Expr:
    x = x.astype(dtype)
    return x if zero is None else x - _aligned(zero, x, axis, block_size)


def _rounded(x: Expr, zero: Expr | int, dtype: DType) -> Expr:
    limits = np.iinfo(dtype)
    whole = special.round(x).astype(FLOAT64 if dtype.itemsize > 2 else FLOAT32)
    return clip(whole + zero, limits.min, limits.max).astype(dtype)


def _quantize(
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Expr:
    working = to_dtype(precision) if precision else scale.dtype
    scaled = x.astype(working) / _aligned(scale.astype(working), x, axis, block_size)
    if zero is None:
        return _rounded(scaled, 0, to_dtype(output_dtype) if output_dtype else _UINT8)
    return _rounded(scaled, _aligned(zero, x, axis, block_size), zero.dtype)


def _dequantize(
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Expr:
    y = _centered(x, zero, FLOAT32, axis, block_size) * _aligned(scale, x, axis, block_size)
    return y.astype(to_dtype(output_dtype) if output_dtype else scale.dtype)


def _quantize_by_range(x: Expr) -> tuple[Expr, Expr, Expr]:
    low, high = minimum(x.min(), 0), maximum(x.max(), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, 0, _UINT8)
    return _rounded(x / scale, zero, _UINT8), scale, zero


def _matmul(a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None) -> Expr:
    return (_centered(a, a_zero, FLOAT64, -2) @ _centered(b, b_zero, FLOAT64, -1)).astype(_INT32)


def _scaled_matmul(*operands: Expr) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    factor = _aligned(a_scale, a, -2) * _aligned(b_scale, b, -1) / scale
    return _rounded(_matmul(a, b, a_zero, b_zero).astype(FLOAT64) * factor, zero, zero.dtype)


def _conv(
    x: Expr,
    weight: Expr,
    x_zero: Expr | None = None,
    weight_zero: Expr | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Expr:
    x, weight = _centered(x, x_zero, FLOAT64, 1), _centered(weight, weight_zero, FLOAT64, 0)
    return convolve(
        x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    ).astype(_INT32)


ROWS: Mapping[str, Row] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_by_range,
    "MatMulInteger": _matmul,
    "QLinearMatMul": _scaled_matmul,
    "ConvInteger": _conv,
}
