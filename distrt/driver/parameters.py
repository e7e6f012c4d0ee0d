"""Parameters as handles. Each is either at home in the driver, or held by workers; never both."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from distrt.driver.chunks import chunks
from distrt.driver.dispatch import Dispatcher
from distrt.errors import ClusterError, StalledError, WorkerLostError
from distrt.ir.types import Array, TensorType
from distrt.ops.storage import Moments, Record
from distrt.workers.scope import GRADIENT, VALUE, Layer

if TYPE_CHECKING:
    from distrt.driver.runner import Runner

_CHUNK_BYTES = 1 << 26  # weights travel in pieces, so that no second copy of the model is made


class Parameter:
    """The storage of a layer's tensor. Every holder has the same value, gradient and moments."""

    def __init__(self, name: str, value: Array, runner: Runner) -> None:
        self.name, self.runner = name, runner
        self.home: Record | None = Record(value)
        self._type = self.home.type
        self.version = 0
        self.holders: tuple[int, ...] = ()
        self.held_grad = False
        self.held_moments: dict[int, tuple[int, int]] = {}  # by optimizer: steps, and arrays

    @property
    def type(self) -> TensorType:
        return self._type

    @property
    def has_grad(self) -> bool:
        return self.held_grad if self.home is None else self.home.grad is not None

    def read(self) -> Array:
        return self.runner.surviving(lambda: self._read(VALUE))

    def read_grad(self) -> Array | None:
        return self.runner.surviving(lambda: self._read(GRADIENT) if self.has_grad else None)

    def write(self, value: Array) -> None:
        self._change(partial(self._write, value), value.nbytes)

    def add_grad(self, gradient: Array) -> None:
        self._change(partial(self._add_grad, gradient), gradient.nbytes)

    def clear_grad(self) -> None:
        with self.runner.lock:
            if self.has_grad:
                self.runner.record(self.clear_grad)
            self.held_grad = False
            if self.home is not None:
                self.home.clear_grad()

    def reset(self, record: Record | None) -> None:
        """Leave the workers, to be `record` at home, or else to be lost."""
        self.home = record and replace(record, moments=dict(record.moments))
        self.holders, self.held_grad, self.held_moments = (), False, {}
        self.version += 1

    def layers(self) -> list[Layer]:
        """The arrays that each holder has."""
        moments = [(key, i) for key, (_, n) in [*self.held_moments.items()] for i in range(n)]
        return [VALUE, *[GRADIENT] * self.held_grad, *moments]

    def require_holders(self) -> tuple[int, ...]:
        if not self.holders:
            raise WorkerLostError(
                f"the parameter {self.name!r} was lost with its worker. "
                "Give it a value again with set_state_dict."
            )
        return self.holders

    def _read(self, layer: Layer) -> Array:
        if self.home is not None:
            return self.home.value if layer == VALUE else self.home.grad
        holder = self.require_holders()[0]
        return _own(self.runner.dispatcher.ask(holder, "read", [(self.name, layer)])[0])

    def _change(self, change: Callable[[], None], nbytes: int) -> None:
        def recorded() -> None:
            change()
            self.runner.record(change, nbytes)

        self.runner.surviving(recorded)

    def _write(self, value: Array) -> None:
        if self.holders:
            self._tell("write", {(self.name, VALUE): value})
        else:
            self.home = self.home or Record(value)  # a lost one is whole again
            self.home.write(value)
        self.version += 1

    def _add_grad(self, gradient: Array) -> None:
        if self.home is not None:
            self.home.add_grad(gradient)
        elif self.held_grad:
            self._tell("add_gradient", self.name, gradient)
        else:
            self._tell("write", {(self.name, GRADIENT): gradient})
            self.held_grad = True

    def _tell(self, *command: object) -> None:
        self.runner.dispatcher.call(dict.fromkeys(self.require_holders(), command))


def hand_over(
    dispatcher: Dispatcher, worker: int, parameters: Sequence[Parameter], frozen: Set[str]
) -> None:
    """Make `worker` a holder. The frozen ones lie apart, so that they cost no gradient memory."""
    for is_frozen in (False, True):
        types = {p.name: p.type for p in parameters if (p.name in frozen) == is_frozen}
        dispatcher.queue([worker], "declare", types)
    for chunk in _chunks(parameters):
        arrays = _held_arrays(dispatcher, [p for p in chunk if p.home is None])
        for parameter in chunk:
            if (record := parameter.home) is not None:
                moments = dict(record.moments)
                parameter.held_grad = record.grad is not None
                parameter.held_moments = {k: (m.steps, len(m.arrays)) for k, m in moments.items()}
                found: dict[Layer, Array] = {VALUE: record.value, GRADIENT: record.grad}
                found |= {(k, i): a for k, m in moments.items() for i, a in enumerate(m.arrays)}
                arrays |= {(parameter.name, key): found[key] for key in parameter.layers()}
        dispatcher.ask(worker, "write", arrays)
        for parameter in chunk:
            parameter.holders, parameter.home = (*parameter.holders, worker), None


def fetch_records(dispatcher: Dispatcher, parameters: Iterable[Parameter]) -> dict[str, Record]:
    """Copies of everything, which leave the parameters where they are."""
    records: dict[str, Record] = {}
    held: dict[int, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        if parameter.home is not None:
            records[parameter.name] = replace(parameter.home, moments=dict(parameter.home.moments))
        else:
            held[parameter.require_holders()[0]].append(parameter)
    for worker, some in held.items():
        records.update((one.name, record) for one, record in _fetched(dispatcher, worker, some))
    return records


def bring_home(dispatcher: Dispatcher, parameters: Iterable[Parameter]) -> list[str]:
    """Take everything back from the workers. Returns the names of what none could give."""
    held = [parameter for parameter in parameters if parameter.holders]
    for worker in sorted({worker for parameter in held for worker in parameter.holders}):
        with contextlib.suppress(ClusterError, StalledError):  # another holder may have a copy
            for one, record in _fetched(
                dispatcher, worker, [p for p in held if worker in p.holders]
            ):
                one.reset(record)
    lost = [parameter for parameter in held if parameter.holders]
    for parameter in lost:
        parameter.reset(None)
    return [parameter.name for parameter in lost]


def _fetched(
    dispatcher: Dispatcher, worker: int, parameters: Sequence[Parameter]
) -> Iterator[tuple[Parameter, Record]]:
    for chunk in _chunks(parameters):
        keys = [(one.name, layer) for one in chunk for layer in one.layers()]
        arrays = dict(zip(keys, map(_own, dispatcher.ask(worker, "read", keys)), strict=True))
        for one in chunk:
            moments = {
                key: Moments(steps, tuple(arrays[one.name, (key, i)] for i in range(count)))
                for key, (steps, count) in [*one.held_moments.items()]
            }
            yield one, Record(arrays[one.name, VALUE], arrays.get((one.name, GRADIENT)), moments)


def _own(array: Array) -> Array:
    return array if array.flags.owndata else array.copy()  # not in Ray's memory, which ends


def _held_arrays(
    dispatcher: Dispatcher, parameters: Sequence[Parameter]
) -> dict[tuple[str, Layer], Array]:
    arrays: dict[tuple[str, Layer], Array] = {}
    for parameter in parameters:
        keys = [(parameter.name, layer) for layer in parameter.layers()]
        found = dispatcher.ask(parameter.require_holders()[0], "read", keys)
        arrays.update(zip(keys, found, strict=True))
    return arrays


def _chunks(parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    return chunks(parameters, lambda one: one.type.nbytes, _CHUNK_BYTES)
