"""Activations and their gradients, fused with the bias and the residual around them."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import expanded, flat, suits_loops
from distrt.kernels.cpu.jit.compiler import Dense1, Real, f32, inline, loop
from distrt.kernels.cpu.jit.scalars import exp_negative, interleaved
from distrt.kernels.cpu.jit.threads import call_together, shares
from distrt.opset.activations import (
    Activation,
    ActivationGrad,
    Epilogue,
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
)

_NONE, _RELU, _TANH, _SIGMOID, _SILU, _GELU, _GELU_TANH = range(7)
# Loops close over a number: a closure over a compiled function is never found in the disk cache.
_CODES: dict[type, int] = {
    type(None): _NONE,
    Relu: _RELU,
    Tanh: _TANH,
    Sigmoid: _SIGMOID,
    Silu: _SILU,
    Gelu: _GELU,
    GeluTanh: _GELU_TANH,
}
ACTIVATIONS = tuple(kind for kind in _CODES if issubclass(kind, Activation))

_GATE_SCALE, _GATE_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
_NO_BIAS = np.full(1024, -0.0, FLOAT32)  # unlike +0, it leaves the sign of a zero alone
_NO_RESIDUAL = np.empty(0, FLOAT32)


@inline
def _sigmoid(x: Real) -> tuple[Real, Real]:
    """The logistic function and its slope."""
    small = exp_negative(-abs(x))
    upper = f32(1) / (f32(1) + small)
    lower = small * upper
    return (lower if x < 0 else upper), lower * upper


@inline
def _tanh(x: Real) -> tuple[Real, Real]:
    gate, slope = _sigmoid(x + x)
    # Near zero `2 * gate - 1` cancels, so the polynomial of Cephes' `tanhf` takes over.
    z = x * x
    p = (f32(-5.70498872745e-3) * z + f32(2.06390887954e-2)) * z - f32(5.37397155531e-2)
    p = (p * z + f32(1.33314422036e-1)) * z - f32(3.33332819422e-1)
    return (p * z * x + x if abs(x) < f32(0.625) else gate + gate - f32(1)), f32(4) * slope


@inline
def _gelu(x: Real) -> tuple[Real, Real]:
    """The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun."""
    bell = exp_negative(f32(-0.5) * x * x)
    t = f32(1) / (f32(1) + f32(0.3275911 * 0.5**0.5) * abs(x))
    p = (f32(1.061405429 / 2) * t - f32(1.453152027 / 2)) * t + f32(1.421413741 / 2)
    tail = ((p * t - f32(0.284496736 / 2)) * t + f32(0.254829592 / 2)) * t * bell
    share = tail if x < 0 else f32(1) - tail
    return x * share, share + x * bell * f32(_PEAK_DENSITY)


@inline
def _gelu_tanh(x: Real) -> tuple[Real, Real]:
    gate, slope = _sigmoid(f32(_GATE_SCALE) * x * (f32(1) + f32(_GATE_CUBIC) * x * x))
    growth = f32(_GATE_SCALE) * (f32(1) + f32(3 * _GATE_CUBIC) * x * x)
    return x * gate, gate + x * slope * growth


@inline
def _activate(code: int, x: Real) -> tuple[Real, Real]:
    """The value and the slope. The compiler drops the other cases, and the unused half."""
    if code == _RELU:
        return (f32(0) if x < 0 else x), (f32(1) if x > 0 else f32(0))
    if code == _SILU:
        gate, slope = _sigmoid(x)
        return x * gate, gate + x * slope
    pair: tuple[Real, Real] = x, f32(1)
    if code == _TANH:
        pair = _tanh(x)
    elif code == _SIGMOID:
        pair = _sigmoid(x)
    elif code == _GELU:
        pair = _gelu(x)
    elif code == _GELU_TANH:
        pair = _gelu_tanh(x)
    return pair


@inline
def _set_value(j: int, code: int, bias: Array, x: Array, y: Array) -> None:
    y[j] = _activate(code, x[j] + bias[j])[0]


@inline
def _set_gradient(j: int, code: int, bias: Array, dy: Array, x: Array, dx: Array) -> None:
    dx[j] = dy[j] * _activate(code, x[j] + bias[j])[1]


@cache
def _forward(code: int) -> Callable[..., Any]:
    def forward(bias: Dense1, x: Dense1, residual: Dense1, y: Dense1) -> None:
        for start in range(0, x.size, bias.size):
            source, target = x[start : start + bias.size], y[start:]
            interleaved(_set_value, source.size, (code, bias, source, target))
            added = residual[start : start + bias.size]
            for j in range(added.size):
                target[j] += added[j]

    return loop(forward, str(code))()


@cache
def _backward(code: int) -> Callable[..., Any]:
    def backward(bias: Dense1, dy: Dense1, x: Dense1, dx: Dense1) -> None:
        for start in range(0, x.size, bias.size):
            source, incoming, target = x[start : start + bias.size], dy[start:], dx[start:]
            interleaved(_set_gradient, source.size, (code, bias, incoming, source, target))

    return loop(backward, str(code))()


def activation(op: Activation, site: Site) -> bool:
    return _bind_forward(site, op, site.operands[0])


def epilogue(op: Epilogue, site: Site) -> bool:
    return _bind_forward(site, op.activation, *site.operands)


def _bind_forward(
    site: Site,
    function: Activation | None,
    x: Array,
    bias: Array = _NO_BIAS,
    residual: Array = _NO_RESIDUAL,
) -> bool:
    if not suits_loops(site) or type(function) not in _CODES:
        return False
    _call_by_rows(site, _forward(_CODES[type(function)]), bias, x, residual, site.results[0])
    return True


def _call_by_rows(site: Site, run: Callable[..., Any], bias: Array, *arrays: Array) -> None:
    bias, *flats = (flat(site, array) for array in (bias, *arrays))
    width, size = bias.size, flats[0].size
    parts = (slice(s.start * width, s.stop * width) for s in shares(-(-size // width), size))
    call_together(site, [partial(run, bias, *(x[part] for x in flats)) for part in parts])


def activation_grad(op: ActivationGrad, site: Site) -> bool:
    (dy, x, *given), (dx,) = site.operands, site.results
    if not suits_loops(site) or type(op.activation) not in _CODES:
        return False
    if not dx.size or any(bias.shape != dx.shape[-1:] for bias in given):
        return False
    arrays = given[0] if given else _NO_BIAS, expanded(dy, dx.shape), expanded(x, dx.shape), dx
    _call_by_rows(site, _backward(_CODES[type(op.activation)]), *arrays)
    return True
