"""Dropout in one pass, with the very bits of the plain form."""

from typing import Any

import numpy as np

from distrt.ir.types import INT64
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import suits_loops
from distrt.kernels.cpu.jit.compiler import Dense2, Integers, f32, inline, loop
from distrt.opset.dropout import GAMMA, MIX_1, MIX_2, Dropout

_u64: Any = np.uint64


@inline
def _mix(z: Any) -> Any:
    z = (z ^ (z >> _u64(30))) * _u64(MIX_1)
    z = (z ^ (z >> _u64(27))) * _u64(MIX_2)
    return z ^ (z >> _u64(31))


@loop
def _drop(
    x: Dense2,
    context: Integers,
    site_offset: int,
    stride: int,
    row: int,
    threshold: int,
    gain: float,
    y: Dense2,
) -> None:
    key = _mix(_u64(context[0]) + _u64(site_offset))
    for i in range(x.shape[0]):
        state = key + _u64(i * stride + context[1] * row) * _u64(GAMMA)
        for j in range(x.shape[1]):
            kept = np.int64(_mix(state) >> _u64(32)) >= threshold
            scaled = x[i, j] * gain
            y[i, j] = scaled if kept else f32(0)
            state += _u64(GAMMA)


def dropout(op: Dropout, site: Site) -> bool:
    (x, context), (y,) = site.operands, site.results
    if not suits_loops(site):
        return False
    x, context = site.dense(x).reshape(-1, op.run or x.size), site.dense(context, INT64)
    place = int(np.uint64(op.site_offset).view(INT64)), op.stride, op.row if op.run else 0
    site.call(_drop(), x, context, *place, op.threshold, op.gain, y.reshape(x.shape))
    return True
