"""What a softmax needs of a vector. No result depends on the code around it, or on its lane."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from distrt.kernels.cpu.jit.compiler import intrinsic
from distrt.kernels.cpu.jit.tiles import LANES, shuffle
from distrt.kernels.cpu.jit.vectors import INT, VECTOR, emit_call, emit_multiply_add, emit_splat

LOWEST = float(np.finfo(np.float32).min)
NEGLIGIBLE = -55.0  # exp of anything less would breed denormals in products, which are slow

_INTEGERS = ir.VectorType(INT, LANES)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest power's exponent field in the low bits
_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(7, 0, -1)]  # of 2**r - 1


def _all(value: float) -> Any:
    return VECTOR([float(value)] * LANES)


def _function(emit: Callable[..., Any]) -> Callable[..., Any]:
    """`emit(builder, x)` as a function from a vector to a vector."""
    return intrinsic(lambda typing, x: (x(x), lambda _, builder, __, given: emit(builder, *given)))


def _exp_parts(builder: Any, x: Any) -> tuple[Any, Any]:
    """A power of two and a small rest, such that `exp(x)` is `power * (1 + rest)`."""
    factor = _all(math.log2(math.e))
    rounded = emit_multiply_add(builder, x, factor, _all(_ROUNDER))
    r = emit_multiply_add(builder, x, factor, builder.fsub(_all(_ROUNDER), rounded))
    series = _all(_SERIES[0])
    for term in _SERIES[1:]:
        series = emit_multiply_add(builder, series, r, _all(term))
    power = builder.shl(builder.bitcast(rounded, _INTEGERS), _INTEGERS([23] * LANES))
    return builder.bitcast(power, VECTOR), builder.fmul(series, r)


@_function
def weight(builder: Any, x: Any) -> Any:
    """`exp(x)` for `x <= 0`, or zero where `x` is below `NEGLIGIBLE`."""
    power, rest = _exp_parts(builder, x)
    vanishes = builder.fcmp_ordered("<", x, _all(NEGLIGIBLE))
    return builder.select(vanishes, _all(0), emit_multiply_add(builder, power, rest, power))


@_function
def tanh(builder: Any, x: Any) -> Any:
    """From `exp(-2 * abs(x)) - 1`, which keeps its accuracy near zero."""
    falling = builder.fmul(emit_call(builder, f"llvm.fabs.v{LANES}f32", VECTOR, x), _all(-2))
    power, rest = _exp_parts(builder, _higher(builder, _all(NEGLIGIBLE), falling))
    less = emit_multiply_add(builder, power, rest, builder.fsub(power, _all(1)))
    size = builder.fdiv(less, builder.fadd(less, _all(2)))
    return emit_call(builder, f"llvm.copysign.v{LANES}f32", VECTOR, size, x)


def _higher(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def higher(typing: Any, a: Any, b: Any) -> Any:
    """The maximum, which is `b` if either is NaN."""
    return a(a, b), lambda _, builder, __, values: _higher(builder, *values)


def _across(builder: Any, combine: Callable[..., Any], x: Any) -> Any:
    for level in range(LANES.bit_length() - 1):
        x = combine(x, shuffle(builder, x, x, [lane ^ (1 << level) for lane in range(LANES)]))
    return x


@_function
def highest(builder: Any, x: Any) -> Any:
    """The largest lane, in every lane."""
    return _across(builder, lambda a, b: _higher(builder, a, b), x)


@_function
def summed(builder: Any, x: Any) -> Any:
    """The sum of the lanes, in every lane."""
    return _across(builder, builder.fadd, x)


@intrinsic
def first_lane(typing: Any, x: Any) -> Any:
    return types.float32(x), lambda _, builder, __, given: builder.extract_element(*given, INT(0))


@intrinsic
def between(typing: Any, x: Any, start: Any, stop: Any) -> Any:
    """`x` in the lanes from `start` to before `stop`, and minus infinity in the rest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _INTEGERS(list(range(LANES)))
        start, stop = (emit_splat(builder, builder.trunc(end, INT)) for end in arguments[1:])
        sides = builder.icmp_signed(">=", lanes, start), builder.icmp_signed("<", lanes, stop)
        return builder.select(builder.and_(*sides), arguments[0], _all(-math.inf))

    return x(x, types.int64, types.int64), emit


@intrinsic
def at_least(typing: Any, x: Any, least: Any) -> Any:
    """`x`, with minus infinity in the lanes that are below `least`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), _all(-math.inf), arguments[0])

    return x(x, least), emit


@intrinsic
def reaches(typing: Any, x: Any, least: Any) -> Any:
    """Whether any lane of `x` is `least` or more."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">=", *arguments), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(x, least), emit
