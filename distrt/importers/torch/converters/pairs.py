"""Complex numbers. A variable holds them as reals with a last axis of two, as `view_as_real` does.

These rows stand in for the others wherever an operand or the result is complex.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from distrt.importers.decompositions.ranks import vector_norm
from distrt.importers.source import Row
from distrt.importers.torch.converters import creation, elementwise, indexing, reductions, shapes
from distrt.importers.torch.converters.elementwise import Term, scaled
from distrt.ir.types import BOOL, DType, broadcast_shapes
from distrt.ops.arithmetic import cos, exp, sin, where
from distrt.ops.shapes import stack
from distrt.ops.special import arctan2
from distrt.tracing.expr import Expr
from distrt.tracing.operands import as_expr

PREFIX = "complex."  # of these rows' names in the table of all
# Their ordinary rows serve.
SAME_ON_PAIRS = """
    view_as_complex view_as_real clone contiguous alias lift_fresh lift_fresh_copy detach zero
    resolve_conj resolve_neg _assert_tensor_metadata
"""


@dataclass(frozen=True)
class Complex:
    real: Term
    imag: Term

    @staticmethod
    def of(value: Any) -> Complex:
        if isinstance(value, Expr):
            return Complex(value, value.scalar(0).broadcast_to(value.shape))
        return value if isinstance(value, Complex) else Complex(value.real, value.imag)

    def pairs(self) -> Expr:
        parts = as_expr(self.real), as_expr(self.imag)
        shape = broadcast_shapes(*(part.shape for part in parts))
        return stack([part.broadcast_to(shape) for part in parts], -1)

    def map(self, function: Callable[[Term], Term]) -> Complex:
        return Complex(function(self.real), function(self.imag))


def on_pairs(row: Row) -> Row:
    """`paired` tells for each operand, or each item of it, whether it is complex."""

    def applied(
        *operands: Any, paired: Mapping[int | str, Any], gives_pairs: bool, **named: Any
    ) -> Any:
        first = [_parted(value, paired.get(place)) for place, value in enumerate(operands)]
        rest = {name: _parted(value, paired.get(name)) for name, value in named.items()}
        return _joined(row(*first, **rest), gives_pairs)

    return applied


def _parted(value: Any, paired: Any) -> Any:
    if isinstance(paired, list):
        return list(map(_parted, value, paired))
    return Complex(value[..., 0], value[..., 1]) if paired else value


def _joined(result: Any, gives_pairs: bool) -> Any:
    if isinstance(result, list):
        return [_joined(item, gives_pairs) for item in result]
    if gives_pairs:
        return Complex.of(result).pairs()
    return result.real if isinstance(result, Complex) else result


def _is_complex(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_complex, value))
    return isinstance(value, Complex | complex)


def _part(value: Any, which: str) -> Any:
    if isinstance(value, list):
        return [_part(item, which) for item in value]
    return None if value is None else getattr(Complex.of(value), which)


def _partwise(row: Row, *data: str) -> Row:
    """A row that is linear in its first operand and those named in `data`, taken together."""

    @functools.wraps(row)
    def both(x: Any, **named: Any) -> Any:
        real, imag = (
            row(_part(x, which), **named | {n: _part(named[n], which) for n in data if n in named})
            for which in ("real", "imag")
        )
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)

    return both


def _product(times: Callable[[Term, Term], Term], x: Any, y: Any) -> Any:
    if not _is_complex(y):
        return Complex.of(x).map(lambda part: times(part, y))
    y = Complex.of(y)
    if not _is_complex(x):
        return y.map(lambda part: times(x, part))
    return Complex(
        times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real)
    )


def _multiply(x: Any, other: Any) -> Any:
    return _product(scaled, x, other)


def _matmul(x: Any, other: Any) -> Any:
    return _product(Expr.__matmul__, x, other)


def _add(x: Any, other: Any, alpha: Any) -> Complex:
    x, other = Complex.of(x), _multiply(other, alpha)
    return Complex(x.real + other.real, x.imag + other.imag)


def _conjugate(x: Any) -> Complex:
    return Complex(x.real, -x.imag)


def _divide(x: Any, other: Any) -> Complex:
    if not _is_complex(other):
        return Complex.of(x).map(lambda part: part / other)
    size = _magnitude(other) if isinstance(other, Complex) else abs(other)
    direction = _conjugate(other).map(lambda part: part / size)
    return _divide(_multiply(x, direction), size)


def _magnitude(x: Complex) -> Expr:
    return vector_norm(x.pairs(), 2, -1, False)


def _polar(size: Expr, angle: Expr) -> Complex:
    return Complex(size * cos(angle), size * sin(angle))


def _convert(x: Any, dtype: DType, other: Any = None, copy: bool = False) -> Any:
    if dtype == BOOL:
        return (x.real != 0) | (x.imag != 0)
    return Complex.of(x).map(lambda part: part.astype(dtype))


def _shaped_like(make: Row) -> Row:
    return lambda x, dtype: make(Complex.of(x).real.shape, dtype)


def _where(condition: Expr, self: Any, other: Any) -> Complex:
    self, other = Complex.of(self), Complex.of(other)
    return Complex(where(condition, self.real, other.real), where(condition, self.imag, other.imag))


_REAL = {**elementwise.ROWS, **creation.ROWS, **shapes.ROWS, **indexing.ROWS, **reductions.ROWS}
_LINEAR = """
    view _unsafe_view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes t
    numpy_T mT expand broadcast_to repeat tile repeat_interleave.self_int cat concat concatenate
    stack split split_with_sizes chunk unbind narrow flip roll tril triu diagonal unfold slice
    select index index_select gather take take_along_dim neg sum mean cumsum
"""
_WRITTEN = {  # the operand that each writes into its first
    "copy": "src",
    "fill": "value",
    "masked_fill": "value",
    "index_put": "values",
    "slice_scatter": "src",
    "select_scatter": "src",
}

ROWS: Mapping[str, Row] = {
    **{name: _partwise(_REAL[name]) for name in _LINEAR.split()},
    **{name: _partwise(_REAL[name], operand) for name, operand in _WRITTEN.items()},
    **{name: _REAL[name] for name in ("zeros", "ones", "empty", "new_zeros", "new_ones")},
    **{f"{name}_like": _shaped_like(_REAL[name]) for name in ("zeros", "ones", "empty")},
    "sym_size": lambda x, dim: x.real.shape[dim],
    "sym_numel": lambda x: x.real.size,
    "complex": lambda x, imag: Complex(x, imag),
    "polar": _polar,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    **dict.fromkeys(["conj", "_conj", "conj_physical", "_conj_physical"], _conjugate),
    **dict.fromkeys(["to", "_to_copy", "type_as"], _convert),
    "add": _add,
    "sub": lambda x, other, alpha: _add(x, other, -alpha),
    "rsub": lambda x, other, alpha: _add(other, x, -alpha),
    "mul": _multiply,
    "div": _divide,
    "matmul": _matmul,
    **dict.fromkeys(["mm", "bmm"], lambda x, mat2: _matmul(x, mat2)),
    "outer": lambda x, vec2: _multiply(Complex.of(x).map(lambda part: part[:, None]), vec2),
    "abs": _magnitude,
    "angle": lambda x: arctan2(x.imag, x.real),
    "exp": lambda x: _polar(exp(x.real), x.imag),
    "where": _where,
}
