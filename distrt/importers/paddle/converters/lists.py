"""Lists of tensors, and operators that only pass values on. A list is never changed in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrt.errors import IndexRangeError
from distrt.importers.constants import Static, integer, is_known
from distrt.importers.source import Row
from distrt.ir.types import INT64
from distrt.ops import shapes
from distrt.ops.arithmetic import where
from distrt.tracing.expr import Expr
from distrt.tracing.indexing import take
from distrt.tracing.operands import as_expr


def _read(array: list[Expr], index: Expr) -> Expr:
    if is_known(index):
        return array[integer(index)]
    return take(shapes.stack(array), index.reshape(()))


def _write(array: list[Expr], x: Expr, index: Expr) -> list[Expr]:
    if not is_known(index):  # which can replace an entry, but not add one
        place = take(np.arange(len(array)), index.reshape(()))
        return [where(place == one, x, old) for one, old in enumerate(array)]
    if not 0 <= (one := integer(index)) <= len(array):
        raise IndexRangeError(f"expected an index from 0 to {len(array)}, got {one}")
    return [*array[:one], x, *array[one + 1 :]]


def _pop(array: list[Expr], index: int = -1) -> tuple[list[Expr], Expr]:
    rest = list(array)
    popped = rest.pop(index)
    return rest, popped


def _to_tensor(array: list[Expr], axis: int = 0, use_stack: bool = False) -> tuple[Expr, Expr]:
    joined = shapes.stack(array, axis) if use_stack else shapes.concat(array, axis)
    sizes = [1 if use_stack else entry.shape[axis] for entry in array]
    return joined, as_expr(np.array(sizes, np.int32))


def _select_input(choices: Sequence[Any], mask: Expr) -> Any:
    if is_known(mask):
        return choices[integer(mask)]
    if_false, if_true = choices
    if isinstance(if_true, list):
        return [_select_input(pair, mask) for pair in zip(if_false, if_true, strict=True)]
    return where(mask.reshape(()), if_true, if_false)


def _same(x: Any) -> Any:
    return x


def _slice(array: list[Expr], starts: Static, ends: Static) -> list[Expr]:
    return array[integer(starts) : integer(ends)]


ROWS: Mapping[str, Row] = {
    "builtin.combine": lambda *values: list(values),
    "builtin.split": lambda values: tuple(values),
    "builtin.slice": lambda values, index: values[index],
    "builtin.nothing": lambda: None,
    "assign": _same,
    "assign_array": _same,
    "assign_out": lambda x, old: x,
    "memcpy": lambda x, dst_place_type=0: x,
    "print": lambda x, **layout: x,
    "assert": lambda condition, data, summarize=0: (),
    "create_array": lambda dtype=None: [],
    "create_array_like": lambda array, val=0.0: [
        x.scalar(val).broadcast_to(x.shape) for x in array
    ],
    "array_length": lambda array: as_expr(np.array([len(array)], INT64)),
    "array_read": _read,
    "array_write": _write,
    "array_pop": _pop,
    "array_to_tensor": _to_tensor,
    "slice_array": _slice,
    "slice_array_dense": _read,
    "legacy.select_input": _select_input,
}
