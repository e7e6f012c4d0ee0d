"""The gamma function's logarithm and its slope, composed from the op set for every format's table.

Both move the argument up by a recurrence, to where Stirling's series is good to about 1e-12.
"""

import math

from distrt.ir.types import FLOAT64
from distrt.ops.arithmetic import floor, log, sin, where
from distrt.ops.special import tan
from distrt.tracing.expr import Expr

_SHIFT = 8
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}


def lgamma(x: Expr) -> Expr:
    mirrored, z, angle = _reflected(x)
    far = z + _SHIFT
    y = (far - 0.5) * log(far) - far + math.log(2 * math.pi) / 2
    y = y + sum(term / (n * (n - 1)) * far ** (1 - n) for n, term in _BERNOULLI.items())
    y = y - sum(log(z + step) for step in range(_SHIFT))
    return where(mirrored, log(math.pi / sin(angle)) - y, y).astype(x.dtype)


def digamma(x: Expr) -> Expr:
    mirrored, z, angle = _reflected(x)
    far = z + _SHIFT
    y = log(far) - 0.5 / far - sum(term / n * far**-n for n, term in _BERNOULLI.items())
    y = y - sum(1 / (z + step) for step in range(_SHIFT))
    return where(mirrored, y - math.pi / tan(angle), y).astype(x.dtype)


def _reflected(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Where `x` is negative, `x` or else `1 - x`, and the angle in Euler's reflection formula."""
    x = x.astype(FLOAT64)
    return x < 0, where(x < 0, 1 - x, x), math.pi * where(x < 0, x - floor(x), 0.5)
