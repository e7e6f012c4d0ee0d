"""New tensors, copies and random numbers. `dtype` is always that of the result."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from distrt.importers.constants import Static, integer, ints, number, positions
from distrt.importers.decompositions import noise
from distrt.importers.source import Row
from distrt.importers.torch.converters.elementwise import Term, filler
from distrt.ir.types import FLOAT32, FLOAT64, INT64, DType, broadcast_shapes
from distrt.ops import shapes
from distrt.ops.arithmetic import floor, stop_gradient
from distrt.tracing.expr import Expr
from distrt.tracing.operands import as_expr


def _full(size: Static, fill_value: Term, dtype: DType) -> Expr:
    return filler(as_expr(np.zeros((), dtype)), fill_value).broadcast_to(ints(size))


def _family(name: str, make: Callable[[Sequence[int], DType], Expr]) -> dict[str, Row]:
    """An operator that takes a shape, and its twin that takes a tensor of that shape."""
    return {
        name: lambda size, dtype: make(ints(size), dtype),
        f"{name}_like": lambda x, dtype: make(x.shape, dtype),
    }


def _filled(name: str, value: float) -> dict[str, Row]:
    return {
        **_family(name, lambda size, dtype: _full(size, value, dtype)),
        f"new_{name}": lambda x, size, dtype: _full(size, value, dtype),
    }


def _arange(start: Static, end: Static, dtype: DType, step: Static = 1) -> Expr:
    start, end, step = map(number, (start, end, step))
    count = (int(end) - int(start)) / int(step) if dtype == INT64 else (end - start) / step
    if dtype.kind in "iu":
        start, step = int(start), int(step)
    return as_expr((start + positions(math.ceil(count)) * step).astype(dtype))


def _linspace(start: Static, end: Static, steps: Static, dtype: DType) -> Expr:
    """Rounded as in torch, since the values are often cut off to indices."""
    count, kind = integer(steps), np.float32 if dtype == FLOAT32 else np.float64
    first, last = (kind(int(v) if dtype.kind in "iu" else v) for v in map(number, (start, end)))
    step, places = (last - first) / max(count - 1, 1), positions(count)
    is_early = places < max(count // 2, 1)
    values = np.where(is_early, first + step * places, last - step * places[::-1])
    return as_expr(values).astype(dtype)


def _eye(n: int, dtype: DType, m: int | None = None) -> Expr:
    return as_expr(positions(n)[:, None] == positions(n if m is None else m)).astype(dtype)


def _randint(low: int, high: int, size: Static, dtype: DType) -> Expr:
    return (low + floor(noise.uniform(ints(size), FLOAT64) * (high - low))).astype(dtype)


def _normal(mean: Term, std: Term, dtype: DType, size: Static = None) -> Expr:
    """A draw that no gradient passes through."""
    sizes = [term.shape for term in (mean, std) if isinstance(term, Expr)]
    return stop_gradient(
        mean + std * noise.normal(broadcast_shapes(tuple(ints(size)), *sizes), dtype)
    )


def _bernoulli(x: Expr, p: Term = None) -> Expr:
    return noise.uniform(x.shape, FLOAT32) < (x if p is None else p)


def _one_hot(x: Expr, num_classes: Static, dtype: DType) -> Expr:
    counted = integer(num_classes)
    return shapes.one_hot(x, integer(x.max()) + 1 if counted < 0 else counted, dtype)


ROWS: Mapping[str, Row] = {
    **_filled("zeros", 0),
    **_filled("ones", 1),
    **_filled("empty", 0),
    "empty_strided": lambda size, stride, dtype: _full(size, 0, dtype),
    "empty_permuted": lambda size, physical_layout, dtype: _full(size, 0, dtype),
    "full": _full,
    "full_like": lambda x, fill_value, dtype: _full(x.shape, fill_value, dtype),
    "new_full": lambda x, size, fill_value, dtype: _full(size, fill_value, dtype),
    "scalar_tensor": lambda value, dtype: _full((), value, dtype),
    "fill": lambda x, value: _full(x.shape, value, x.dtype),
    "zero": lambda x: _full(x.shape, 0, x.dtype),
    "arange": lambda end, dtype: _arange(0, end, dtype),
    "arange.start": _arange,
    "arange.start_step": _arange,
    "linspace": _linspace,
    "eye": _eye,
    "one_hot": _one_hot,
    **dict.fromkeys(
        ["to", "_to_copy", "type_as"], lambda x, dtype, other=None, copy=False: x.astype(dtype)
    ),
    **dict.fromkeys(
        ["clone", "contiguous", "alias", "lift_fresh", "lift_fresh_copy", "positive"], lambda x: x
    ),
    **dict.fromkeys(
        ["view_as_complex", "view_as_real", "resolve_conj", "resolve_neg"], lambda x: x
    ),
    "detach": stop_gradient,
    "copy": lambda x, src: filler(x, src).broadcast_to(x.shape),
    **_family("rand", noise.uniform),
    **_family("randn", noise.normal),
    "randint": lambda high, size, dtype: _randint(0, high, size, dtype),
    "randint.low": _randint,
    "randint_like": lambda x, high, dtype, low=0: _randint(low, high, x.shape, dtype),
    "uniform": lambda x, from_, to: from_ + (to - from_) * noise.uniform(x.shape, x.dtype),
    "normal.default": lambda x, mean, std: mean + std * noise.normal(x.shape, x.dtype),
    "normal": _normal,
    "bernoulli": _bernoulli,
}
