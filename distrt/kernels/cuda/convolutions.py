"""Convolution and its gradients by cuDNN. They take results of any strides."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import Array, DType, Shape, TensorType
from distrt.kernels.backend import Kernel, Site, aligned
from distrt.kernels.cuda import engines
from distrt.kernels.cuda.binding import arrays_of, copy, for_floats
from distrt.kernels.cuda.cudnn import ALIGNMENT, Convolution, Kind
from distrt.kernels.cuda.walks import memory_order
from distrt.kernels.cuda.windows import scratch_image
from distrt.opset.channels import ChannelsLast, to_last
from distrt.opset.conv import Conv, ConvInputGrad, ConvWeightGrad
from distrt.opset.shape import Transpose
from distrt.opset.window import Window


def _as_cudnn_takes(window: Window, sizes: Shape) -> Window | None:
    """The same window with two or three axes and no negative padding, if there is one."""
    padding = []
    for (before, after), size, extent, stride in zip(
        window.padding, sizes, window.extent, window.stride, strict=True
    ):
        # Padding that no place reaches makes no difference, and most engines need it to be even.
        least = after - (size + before + after - extent) % stride
        after = min(max(before, least), least + stride - 1)
        if min(before, after) < 0:
            return None
        padding.append((before, after))
    if window.rank == 1:
        return Window(
            (1, *window.kernel), (1, *window.stride), ((0, 0), *padding), (1, *window.dilation)
        )
    return replace(window, padding=tuple(padding)) if window.rank <= 3 else None


def workspace_bytes(
    op: Op, operands: Sequence[tuple[DType, View]], results: Sequence[TensorType]
) -> int:
    """The most that `op` takes, if it is a convolution, for a plan that has not measured it."""
    inner = op.op if isinstance(op, ChannelsLast) else op
    if type(inner) not in KERNELS:
        return 0
    # A result with its channels first is staged for its order, and again if it is accumulated.
    arrays, staged = results[0].nbytes, 2 * aligned(results[0].nbytes) * (inner is op)
    for dtype, view in operands:
        last = Transpose(to_last(len(view.shape))).view(view)
        flat, nbytes = last.reshaped((math.prod(view.shape),)), TensorType(view.shape, dtype).nbytes
        arrays += nbytes
        if flat is None or flat.strides != (1,) or view.offset * dtype.itemsize % ALIGNMENT:
            staged += aligned(nbytes)
    return aligned(engines.most_workspace(arrays)) + staged


def _is_readable(array: Array) -> bool:
    is_dense: bool = array.transpose(to_last(array.ndim)).flags.c_contiguous
    return is_dense and array.data.ptr % ALIGNMENT == 0


def _convolve(site: Site, kind: Kind, conv: Conv, *arrays: Array) -> bool:
    """`arrays` are the input, the weight and the output, or their gradients."""
    xp, dtype, result = arrays_of(site), arrays[0].dtype, engines.RESULTS[kind]
    window = _as_cudnn_takes(conv.window, arrays[0].shape[2:])
    if window is None:
        return False
    if conv.window.rank == 1:
        arrays = tuple(array[:, :, None] for array in arrays)
    engine = xp.engines.choose(Convolution(kind, dtype, tuple(a.shape for a in arrays), window))
    if engine is None:
        return False
    staged = [a if _is_readable(a) else scratch_image(site, a.shape, dtype) for a in arrays]

    def carry(target: Array, source: Array) -> None:
        if target is not source:
            order = memory_order(target)
            copy(site, target.transpose(order), source.transpose(order))

    for place in {0, 1, 2} - {result}:
        carry(staged[place], arrays[place])
    workspace = site.scratch((engines.workspace_bytes(engine),), np.dtype(np.uint8))
    site.calls.append(engines.launcher(xp.gpu, engine, staged, workspace))
    carry(arrays[result], staged[result])
    return True


def _forward(op: Conv, site: Site) -> bool:
    return _convolve(site, Kind.OPERATION_CONVOLUTION_FORWARD, op, *site.operands, *site.results)


def _input_grad(op: ConvInputGrad, site: Site) -> bool:
    (dy, weight), (dx,) = site.operands, site.results
    return _convolve(site, Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, op.conv, dx, weight, dy)


def _weight_grad(op: ConvWeightGrad, site: Site) -> bool:
    (dy, x), (dweight,) = site.operands, site.results
    return _convolve(site, Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, op.conv, x, dweight, dy)


KERNELS: dict[type[Op], Kernel] = {
    Conv: for_floats(_forward),
    ConvInputGrad: for_floats(_input_grad),
    ConvWeightGrad: for_floats(_weight_grad),
}
