"""Put back together the layers that exporters take apart, so that they reach the fused kernels.

Each rule looks at the formula that ends in one operation. Whatever else reads a part of the
formula keeps that part alive, so a rule never needs to know about other readers to be right.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from distrt.ir.builder import needed_for
from distrt.ir.op import Op
from distrt.ir.program import Program, Value
from distrt.opset import elementwise as ew
from distrt.opset.activations import Gelu, GeluTanh, Sigmoid, Silu, Tanh
from distrt.opset.norms import LayerNorm
from distrt.opset.reduce import Extreme, Sum, kept_as_ones
from distrt.opset.softmax import LogSoftmax, Softmax
from distrt.transforms.patterns.attention import attention
from distrt.transforms.patterns.formulas import Formulas, Polynomial, is_close

Fused: TypeAlias = tuple[Op, Sequence[Value]] | None

_HALF_GATED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_TANH_SCALE = math.sqrt(2 / math.pi)

# For each gate: what it is applied to, as a polynomial in x; the result, in x and the gate; the op.
_GATED: dict[type, tuple[Polynomial, Polynomial, Op]] = {
    ew.Erf: ({(1,): math.sqrt(0.5)}, _HALF_GATED, Gelu()),
    Tanh: ({(1,): _TANH_SCALE, (3,): _TANH_SCALE * 0.044715}, _HALF_GATED, GeluTanh()),
    Sigmoid: ({(1,): 1}, {(1, 1): 1}, Silu()),
}


def match_patterns(program: Program, barriers: Sequence[int] = ()) -> Program:
    """Find layer norm, RMS norm, GELU, SiLU, softmax and attention in a simplified program.

    Nothing is joined across `barriers`, the sorted indices at which the user begins stages.
    """
    formulas, side = Formulas(program, "%fused"), 0
    for operation in program.operations:
        if (now := bisect.bisect(barriers, operation.origin.index)) != side:
            formulas.forget()
        formulas.origin, side = operation.origin, now
        formulas.append(operation)
        for y in (value for value in operation.results if value.type.is_float and value.type.size):
            rules = (_activation, _softmax, _norm, _scale_or_shift, attention)
            if fused := next(filter(None, (rule(formulas, y) for rule in rules)), None):
                formulas.redefine(y, *fused)
    return replace(program, operations=needed_for(formulas.operations(), program.live_out))


def _activation(f: Formulas, y: Value) -> Fused:
    for gate in (term for term in f.terms(y, 3) if type(f.op(term)) in _GATED and term != y):
        inner, outer, op = _GATED[type(f.op(gate))]
        (argument,) = f.operands(gate, *_GATED)
        for x in (term for term in f.terms(argument, 3) if term.type == y.type):
            if f.equals(argument, [x], inner) and f.equals(y, [x, gate], outer):
                return op, [x]
    return None


def _softmax(f: Formulas, y: Value) -> Fused:
    if operands := f.operands(y, ew.Divide):
        powers, total = operands
        scores, kind = next(iter(f.operands(powers, ew.Exp)), None), Softmax
    elif (operands := f.operands(y, ew.Subtract)) and (logged := f.operands(operands[1], ew.Log)):
        scores, total, kind = operands[0], logged[0], LogSoftmax
    else:
        return None
    summed = _reduced(f, total, total, Sum)
    if scores is None or not summed or f.operands(summed[0], ew.Exp) != (scores,):
        return None
    axis = summed[1]
    if shift := f.operands(scores, ew.Subtract):  # by an extreme of each row, which cancels
        peak = next(iter(f.operands(shift[1], ew.StopGradient)), shift[1])
        largest = _reduced(f, peak, peak, Extreme)
        # Broadcasting lines axes up from the end, and the extreme may be of another rank.
        is_per_row = largest and largest[1] - peak.type.ndim == axis - y.type.ndim
        if is_per_row and shift[0].type == y.type:
            scores = shift[0]
    return kind(axis), [scores]


def _reduced(f: Formulas, value: Value, kept: Value, kind: type[Op]) -> tuple[Value, int] | None:
    """What `value` reduces along one axis, and the axis, if `kept` has it with a size of one."""
    value = f.unshaped(value)
    op = f.op(value)
    if not isinstance(op, Sum | Extreme) or not isinstance(op, kind) or len(op.axes) != 1:
        return None
    (x,) = f.operands(value, kind)
    return (x, op.axes[0]) if kept.type.shape == kept_as_ones(x.type.shape, op.axes) else None


def _norm(f: Formulas, y: Value) -> Fused:
    quotients = [(x, factor, -0.5) for x, factor in f.either_way(y, ew.Multiply)]
    if operands := f.operands(y, ew.Divide):
        quotients.append((operands[0], operands[1], 0.5))
    for numerator, spread, power in quotients:
        padded = _base(f, spread, power)
        for variance, eps in f.either_way(f.unshaped(padded), ew.Add) if padded else ():
            squares, number = _row_mean(f, variance, spread), f.number(eps)
            if squares is None or number is None or squares.type != y.type:
                continue
            deviation = next(iter(f.operands(squares, ew.Multiply, ew.Power)), squares)
            if deviation.type != y.type or not f.equals(squares, [deviation], {(2,): 1}):
                continue
            x = _uncentered(f, deviation)
            center = x is not None and x == _uncentered(f, numerator)
            if center or numerator == deviation:
                plain = (f.filled(fill, y, y.type.shape[-1:]) for fill in (1, 0))
                return LayerNorm(number, center), [x if x and center else numerator, *plain]
    return None


def _base(f: Formulas, value: Value, power: float) -> Value | None:
    """What `value` is this power of, which is a square root or its reciprocal."""
    value = f.unshaped(value)
    if operands := f.operands(value, ew.Power):
        return operands[0] if f.number(operands[1]) == power else None
    if power > 0:
        return next(iter(f.operands(value, ew.Sqrt)), None)
    operands = f.operands(value, ew.Divide)
    return _base(f, operands[1], -power) if operands and f.number(operands[0]) == 1 else None


def _row_mean(f: Formulas, value: Value, kept: Value) -> Value | None:
    """What `value` is the mean of, along the last axis."""
    total, factor = f.scaled(f.unshaped(value)) or (value, 1)
    x, axis = _reduced(f, total, kept, Sum) or (None, 0)
    if x is None or axis != x.type.ndim - 1:
        return None
    return x if is_close(factor * x.type.shape[-1], 1, x) else None


def _uncentered(f: Formulas, value: Value) -> Value | None:
    operands = f.operands(value, ew.Subtract)
    is_centered = operands and _row_mean(f, operands[1], operands[1]) == operands[0]
    return operands[0] if is_centered else None


def _scale_or_shift(f: Formulas, y: Value) -> Fused:
    """A norm takes in the weight and then the bias that follow it."""
    scales = isinstance(f.op(y), ew.Multiply)
    for normed, term in f.either_way(y, ew.Multiply if scales else ew.Add):
        op, width = f.op(normed), y.type.shape[-1:]
        if not isinstance(op, LayerNorm) or normed.type != y.type or not f.is_read_once(normed):
            continue
        x, weight, bias = f.operands(normed, LayerNorm)
        is_vector = term.type.shape[-1:] == width == (term.type.size,)
        if is_vector and f.is_all(bias, 0) and (not scales or f.is_all(weight, 1)):
            term = f.reshaped(f.unshaped(term), width)
            return op, [x, term, bias] if scales else [x, weight, term]
    return None
