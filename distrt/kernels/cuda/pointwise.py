"""Kernels that treat each element alone: casts, copies, arithmetic, activations and dropout."""

from collections.abc import Sequence

import numpy as np

from distrt.ir.op import Op
from distrt.ir.types import HALVES, Array
from distrt.kernels.backend import Kernel, Site
from distrt.kernels.cuda.binding import arrays_of, copy, dense, for_floats, launch
from distrt.kernels.cuda.device import FLOATS, Module, real
from distrt.kernels.cuda.walks import plan_walk, walker
from distrt.kernels.stepwise import stepwise
from distrt.opset import activations as act
from distrt.opset import elementwise as ew
from distrt.opset.dropout import Dropout
from distrt.opset.fused import Fused
from distrt.opset.shape import Concat, Constant, Reshape, Spread

# In the order of the enumerations in source/pointwise.cu.
_OPERATORS = (ew.Add, ew.Subtract, ew.Multiply, ew.Divide, ew.Negative)
_ACTIVATIONS = (act.Relu, act.Tanh, act.Sigmoid, act.Silu, act.Gelu, act.GeluTanh)
_UFUNCS = (
    *(ew.FloorDivide, ew.Remainder, ew.Power, ew.Maximum, ew.Minimum, ew.Abs),
    *(ew.Sign, ew.Floor, ew.Exp, ew.Log, ew.Sqrt, ew.Sin, ew.Cos),
    *(ew.Equal, ew.NotEqual, ew.Less, ew.LessEqual, ew.And, ew.Or, ew.Xor, ew.Not),
)


def _walk(site: Site, module: Module, name: str, arrays: Sequence[Array], *more: object) -> bool:
    call = walker(arrays_of(site).gpu, module, name, [*site.results, *arrays], *more)
    if call:
        site.calls.append(call)
    return call is not None


def _activation(site: Site, name: str, activation: act.Activation | None) -> bool:
    if activation is not None and type(activation) not in _ACTIVATIONS:
        return False
    number = 0 if activation is None else _ACTIVATIONS.index(type(activation)) + 1
    operands = [*site.operands, None, None][:3]
    return _walk(site, Module("pointwise", site.results[0].dtype), name, operands, number)


@for_floats
def _arithmetic(op: ew.Elementwise, site: Site) -> bool:
    module = Module("pointwise", site.results[0].dtype)
    operands = site.operands[0], site.operands[-1]  # a negation ignores the second
    return _walk(site, module, "arithmetic", operands, _OPERATORS.index(type(op)))


def _ufunc(op: ew.Elementwise, site: Site) -> bool:
    """CuPy's own kernel, writing in place. Half types go the plain way, through float32."""
    if any(operand.dtype in HALVES for operand in site.operands):
        return False
    xp = arrays_of(site)
    site.call(xp.activate)
    site.call(getattr(xp, op.ufunc), *site.operands, out=site.results[0])
    return True


def _cast(op: ew.Cast | ew.Identity, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    if not site.accumulate:
        copy(site, y, x)
        return True
    # The kernel adds in the source's computing type.
    if x.dtype not in FLOATS or y.dtype not in (x.dtype, real(x.dtype)):
        return False
    return _walk(site, Module("copy", x.dtype, y.dtype), "copy", [x], True)


def _reshape(op: Reshape, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    copy(site, y.reshape(x.shape), x)
    return True


def _concat(op: Concat, site: Site) -> bool:
    start = 0
    for part in site.operands:
        span = slice(start, start + part.shape[op.axis])
        copy(site, site.results[0][(*[slice(None)] * op.axis, span)], part)
        start = span.stop
    return True


def _spread(op: Spread, site: Site) -> bool:
    (x,), (y,) = site.operands, site.results
    site.calls.append(arrays_of(site).gpu.clearer(y))
    copy(site, y[op.index], x)
    return True


def _constant(op: Constant, site: Site) -> bool:
    (y,) = site.results
    resident = arrays_of(site).gpu.empty(y.shape, y.dtype)
    site.backend.upload(resident, op.array)
    copy(site, y, resident)
    return True


@for_floats
def _dropout(op: Dropout, site: Site) -> bool:
    (x, context), (y,) = site.operands, site.results
    run = op.run or y.size
    planned = plan_walk((y.size // run, run), [(run, 1), (op.stride, 1)])
    if planned is None:
        return False
    arrays = y, dense(site, x), dense(site, context)
    numbers = op.row if op.run else 0, np.uint64(op.site_offset), op.threshold, float(op.gain)
    launch(site, Module("pointwise", y.dtype), "dropout", *planned, *arrays, *numbers)
    return True


KERNELS: dict[type[Op], Kernel] = {
    **dict.fromkeys(_OPERATORS, lambda op, site: _arithmetic(op, site) or _ufunc(op, site)),
    **dict.fromkeys(_UFUNCS, _ufunc),
    **dict.fromkeys(_ACTIVATIONS, for_floats(lambda op, site: _activation(site, "epilogue", op))),
    act.Epilogue: for_floats(lambda op, site: _activation(site, "epilogue", op.activation)),
    act.ActivationGrad: for_floats(
        lambda op, site: _activation(site, "activation_grad", op.activation)
    ),
    ew.Cast: _cast,
    ew.Identity: _cast,
    Reshape: _reshape,
    Concat: _concat,
    Spread: _spread,
    Constant: _constant,
    Dropout: _dropout,
    Fused: stepwise,
}
