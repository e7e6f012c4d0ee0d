"""Pickles of orders and results that are quick to write and to read.

Pickle imports a class's module for every message that names it. In a process that has just woken,
that takes longer than all the rest, so the orders of a step name as few classes as they can.
"""

import functools
import pickle
from typing import Any

import numpy as np

from distrt.ir.types import Array
from distrt.protocol import Command, Order

_CACHED_COMMANDS = 64

_frozen = functools.lru_cache(_CACHED_COMMANDS)(pickle.dumps)
_thawed = functools.lru_cache(_CACHED_COMMANDS)(pickle.loads)


def flattened(order: Order) -> tuple[Any, ...]:
    """Each command's class and steady fields become bytes, which both ends have seen before."""

    def flat(command: Command[Any]) -> tuple[Any, ...]:
        fields, count = tuple(vars(command).values()), command.steady_fields
        kind: type = type(command)
        return _frozen((kind, fields[:count])), fields[count:]

    return order.attempt, order.first_queued, *map(flat, (*order.queued, order.command))


def as_order(flat: tuple[Any, ...]) -> Order:
    def command_of(start: bytes, rest: tuple[Any, ...]) -> Any:
        kind, steady = _thawed(start)
        return kind(*steady, *rest)

    attempt, first_queued, *commands = flat
    *queued, command = (command_of(*one) for one in commands)
    return Order(attempt, first_queued, tuple(queued), command)


def pickled(value: Any) -> list[memoryview]:
    """In parts, of which the large ones refer to the arrays themselves."""
    parts = _Parts()
    _Pickler(parts, 5).dump(value)
    return parts


def _reduce_array(array: Array) -> Any:
    if array.flags.c_contiguous and array.dtype.kind in "biuf":
        return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array))
    return array.__reduce_ex__(5)


class _Pickler(pickle.Pickler):
    dispatch_table = {np.ndarray: _reduce_array}  # noqa: RUF012


class _Parts(list[memoryview]):
    def write(self, part: bytes) -> None:
        self.append(pickle.PickleBuffer(part).raw())
