"""Pickles of orders and results that are quick to write and to read.

Pickle imports a class's module for every message that names it. In a process that has just woken,
that takes longer than all the rest, so the orders and answers of a step name no class.
"""

import functools
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from distrt.ir.types import Array
from distrt.protocol import Execute, Order, Outcome

_CACHED_COMMANDS = 64

_frozen = functools.lru_cache(_CACHED_COMMANDS)(pickle.dumps)
_thawed = functools.lru_cache(_CACHED_COMMANDS)(pickle.loads)


def flattened(order: Order) -> tuple[Any, ...]:
    """Each command's class and steady fields become bytes, which both ends have seen before."""
    flat: list[Any] = [order.attempt, order.first_queued]
    for command in (*order.queued, order.command):
        kind: type = type(command)
        fields, count = tuple(vars(command).values()), command.steady_fields
        rest = fields[count:]
        if isinstance(command, Execute):
            rest = _flat_arrays(command.fed), *rest[1:]
        flat.append((_frozen((kind, fields[:count])), rest))
    return tuple(flat)


def as_order(flat: tuple[Any, ...]) -> Order:
    commands = []
    for start, rest in flat[2:]:
        kind, steady = _thawed(start)
        if kind is Execute:
            rest = _as_arrays(rest[0]), *rest[1:]
        commands.append(kind(*steady, *rest))
    return Order(flat[0], flat[1], tuple(commands[:-1]), commands[-1])


def flattened_answer(answer: Any) -> tuple[Any, ...]:
    if isinstance(answer, Outcome):
        return _flat_arrays(answer.collected), answer.squared_norm, answer.busy_seconds
    return (answer,)


def as_answer(flat: tuple[Any, ...]) -> Any:
    return flat[0] if len(flat) == 1 else Outcome(_as_arrays(flat[0]), *flat[1:])


def pickled(value: Any) -> list[memoryview]:
    """In parts, of which the large ones refer to the arrays themselves."""
    parts = _Parts()
    _Pickler(parts, 5).dump(value)
    return parts


def _flat_array(array: Array) -> tuple[Any, ...] | None:
    """The arguments of `np.ndarray` that give it again, if there are any."""
    if array.flags.c_contiguous and array.dtype.kind in "biuf":
        return array.shape, array.dtype.str, pickle.PickleBuffer(array)
    return None


def _flat_arrays(arrays: Mapping[str, Array]) -> dict[str, Any]:
    return {name: _flat_array(np.asarray(array)) or array for name, array in arrays.items()}


def _as_arrays(flat: Mapping[str, Any]) -> dict[str, Array]:
    return {name: np.ndarray(*one) if type(one) is tuple else one for name, one in flat.items()}


def _reduce_array(array: Array) -> Any:
    return (np.ndarray, flat) if (flat := _flat_array(array)) else array.__reduce_ex__(5)


class _Pickler(pickle.Pickler):
    dispatch_table = {np.ndarray: _reduce_array}  # noqa: RUF012


class _Parts(list[memoryview]):
    def write(self, part: bytes) -> None:
        self.append(pickle.PickleBuffer(part).raw())
