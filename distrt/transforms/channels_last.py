"""Keep images with their channels last in memory, which is how tensor cores convolve them.

Values keep their shapes. An operation writes its result with the channels last, and a
transposition, which moves no data, shows it with them first again.
"""

from dataclasses import replace

from distrt.ir.program import Operation, Program, Value
from distrt.opset.activations import Epilogue
from distrt.opset.channels import ChannelsLast, to_first, to_last
from distrt.opset.conv import Conv, ConvInputGrad
from distrt.opset.elementwise import Elementwise, Identity
from distrt.opset.pool import MaxPool, MaxPoolGrad, SumPool, SumPoolGrad
from distrt.opset.shape import Concat, Reshape, Slice, Transpose
from distrt.transforms.autodiff import Differentiated
from distrt.transforms.rewriting import Replacement

_WINDOWED = (Conv, ConvInputGrad, MaxPool, MaxPoolGrad, SumPool, SumPoolGrad)


def channels_last(stage: Differentiated) -> Differentiated:
    """Convolutions and pools begin that order, and elementwise ops keep it."""
    if not any(isinstance(operation.op, _WINDOWED) for operation in stage.forward.operations):
        return stage
    images: set[Value] = set()  # whose channels lie last

    def rewritten(program: Program) -> Program:
        operations = (new for old in program.operations for new in _rewritten(old, images))
        return replace(program, operations=tuple(operations))

    forward = rewritten(stage.forward)
    return replace(stage, forward=forward, backward=stage.backward and rewritten(stage.backward))


def _rewritten(operation: Operation, images: set[Value]) -> list[Operation]:
    op, operands, result = operation.op, operation.operands, operation.results[0]
    ndim, out = result.type.ndim, Replacement(operation, "last")
    follows = any(value in images and value.type.ndim == ndim for value in operands)

    def turned(value: Value) -> Value:
        if value.type.ndim < ndim:
            (value,) = out.emit(Reshape((1,) * (ndim - value.type.ndim) + value.type.shape), value)
        return out.emit(Transpose(to_last(ndim)), value)[0]

    if isinstance(op, _WINDOWED) and result.type.is_float:
        (last,) = out.emit(ChannelsLast(op), *operands)
    elif follows and isinstance(op, Concat):
        (last,) = out.emit(replace(op, axis=to_last(ndim).index(op.axis)), *map(turned, operands))
    elif follows and isinstance(op, Elementwise) and not isinstance(op, Identity | Epilogue):
        (last,) = out.emit(op, *map(turned, operands))
    else:
        is_view = follows and isinstance(op, Identity | Slice)
        if is_view or (ndim > 2 and op == Transpose(to_first(ndim))):
            images.add(result)
        return [operation]
    images.add(result)
    out.give(Transpose(to_first(ndim)), last, result)
    return out.operations
