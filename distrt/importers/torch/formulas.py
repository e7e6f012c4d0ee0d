"""Sizes and conditions on them, which torch keeps as Python text. It is parsed, and never run."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from distrt.errors import UnsupportedOpError

Formula: TypeAlias = Callable[[Mapping[str, Any]], Any]
"""Gives the value, from that of each name. A missing name is a KeyError."""

_MAX_CHARACTERS = 1 << 16
_MAX_BITS = 4096  # of an integer


def _bounded(function: Any, bits: Callable[[int, int], int]) -> Any:
    @functools.wraps(function)
    def bounded(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int) and bits(a, b) > _MAX_BITS:
            raise OverflowError(f"an integer is past the limit of {_MAX_BITS} bits")
        return function(a, b)

    return bounded


multiply = _bounded(operator.mul, lambda a, b: a.bit_length() + b.bit_length())
power = _bounded(operator.pow, lambda a, b: (abs(a).bit_length() - 1) * b)
shift_left = _bounded(operator.lshift, lambda a, b: a.bit_length() + b)

_OPERATORS: Mapping[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: multiply,
    ast.Pow: power,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: shift_left,
    ast.RShift: operator.rshift,
    ast.BitXor: operator.xor,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MATH = "acos asin atan ceil cos cosh floor log2 sin sinh sqrt tan tanh trunc"
_FUNCTIONS: Mapping[str, Any] = {
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    "abs": abs,
    "max": max,
    "min": min,
    "float": float,
    "int": int,
    "torch.sym_float": float,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch._sym_sqrt": math.sqrt,
    "round": lambda x, digits=None: round(x if digits is None else float(x), digits),
    "cast_symbool_to_symint_guardless": int,
    # The sizes of inputs are written as SymPy's constructors.
    "Integer": int,
    "Max": max,
    "Min": min,
    "Pow": power,
    "PowByNatural": power,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: functools.reduce(multiply, factors),
    "IsNonOverlappingAndDenseIndicator": lambda *layout: _is_dense(layout),
}
_INFINITIES = ("inf", "math.inf", "oo", "int_oo")
_METHODS = ("size", "stride", "storage_offset")


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Formula:
    """Only arithmetic, comparisons and look-ups of sizes are accepted."""
    try:
        if len(text) > _MAX_CHARACTERS:
            raise ValueError("it is too long")
        return _formula(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UnsupportedOpError(
            f"expected arithmetic on sizes, got {text!r:.200} ({error!s:.100})"
        ) from None


def _formula(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(value=int() | float() as value):
            return lambda _: value
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _INFINITIES:
            return lambda _: math.inf
        case ast.Name(id=name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)]):
            return lambda names: names[name]
        case ast.Subscript(whole, ast.Constant(key)) | ast.Attribute(whole, key):
            return functools.partial(_item, _formula(whole), key)
        case ast.Call(ast.Attribute(tensor, method), [], []) if method in _METHODS:
            return functools.partial(_measure, _formula(tensor), method)
        case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
            return _applied(_FUNCTIONS[ast.unparse(function)], *arguments)
        case ast.UnaryOp(op, x) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], x)
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], a, b)
        case ast.BoolOp(op, values):
            combine, parts = all if isinstance(op, ast.And) else any, list(map(_formula, values))
            return lambda names: combine(part(names) for part in parts)
        case ast.IfExp(test, body, orelse):
            condition, first, second = map(_formula, (test, body, orelse))
            return lambda names: first(names) if condition(names) else second(names)
    raise ValueError(f"it uses {ast.unparse(node)}")


def _applied(function: Any, *operands: ast.expr) -> Formula:
    parts = list(map(_formula, operands))
    return lambda names: function(*(_number(part(names)) for part in parts))


def _number(value: Any) -> Any:
    if not isinstance(value, int | float):
        raise TypeError(f"expected a number, got {type(value).__name__}")
    return value


def _item(whole: Formula, key: Any, names: Mapping[str, Any]) -> Any:
    """An attribute is only ever a field of an argument, so nothing of Python's is in reach."""
    value = whole(names)
    if isinstance(value, tuple) and isinstance(key, str):
        key = getattr(value, "_fields", ()).index(key)
    if not isinstance(value, tuple | list | dict):
        raise TypeError(f"a {type(value).__name__} has no item {key!r}")
    return value[key]


def _measure(tensor: Formula, method: str, names: Mapping[str, Any]) -> Any:
    measured = getattr(torch.Tensor, method)(tensor(names))
    return measured if isinstance(measured, int) else tuple(measured)


def _is_dense(layout: tuple[int, ...]) -> int:
    """Whether sizes, followed by as many strides, cover some memory once."""
    rank, expected = len(layout) // 2, 1
    for stride, size in sorted(zip(layout[rank:], layout[:rank], strict=True)):
        if size > 1 and stride != expected:
            return 0
        expected = multiply(expected, max(size, 1))
    return 1
