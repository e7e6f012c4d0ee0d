"""Parameters as handles. Each is either at home in the driver, or held by workers; never both."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING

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
        with self._lock:
            return self._fetch(VALUE) if self.home is None else self.home.value

    def write(self, value: Array) -> None:
        with self._lock:
            if self.holders:
                self._tell("write", {(self.name, VALUE): value})
            else:
                self.home = self.home or Record(value)  # a lost one is whole again
                self.home.write(value)
            self.version += 1

    def read_grad(self) -> Array | None:
        with self._lock:
            if self.home is not None:
                return self.home.grad
            return self._fetch(GRADIENT) if self.held_grad else None

    def add_grad(self, gradient: Array) -> None:
        with self._lock:
            if self.home is not None:
                self.home.add_grad(gradient)
            elif self.held_grad:
                self._tell("add_gradient", self.name, gradient)
            else:
                self._tell("write", {(self.name, GRADIENT): gradient})
                self.held_grad = True

    def clear_grad(self) -> None:
        with self._lock:
            self.held_grad = False
            if self.home is not None:
                self.home.clear_grad()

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

    @property
    def _lock(self) -> threading.RLock:
        return self.runner.lock

    def _fetch(self, layer: Layer) -> Array:
        holder = self.require_holders()[0]
        return self.runner.dispatcher.ask(holder, "read", [(self.name, layer)])[0]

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


def bring_home(dispatcher: Dispatcher, parameters: Iterable[Parameter]) -> list[str]:
    """Take everything back from the workers. Returns the names of what none could give."""
    held = [parameter for parameter in parameters if parameter.holders]
    for worker in sorted({worker for parameter in held for worker in parameter.holders}):
        try:
            for chunk in _chunks([p for p in held if worker in p.holders]):
                keys = [(p.name, layer) for p in chunk for layer in p.layers()]
                arrays = dict(zip(keys, dispatcher.ask(worker, "read", keys), strict=True))
                for parameter in chunk:
                    parameter.home, parameter.holders = _record(parameter, arrays), ()
        except (ClusterError, StalledError):
            continue  # another holder may have a copy
    lost = [parameter for parameter in held if parameter.holders]
    for parameter in lost:
        parameter.holders, parameter.held_grad, parameter.held_moments = (), False, {}
    return [parameter.name for parameter in lost]


def _record(parameter: Parameter, arrays: Mapping[tuple[str, Layer], Array]) -> Record:
    def own(layer: Layer) -> Array:
        array = arrays[parameter.name, layer]
        return array if array.flags.owndata else array.copy()  # not in Ray's memory, which ends

    moments = {
        key: Moments(steps, tuple(own((key, number)) for number in range(count)))
        for key, (steps, count) in [*parameter.held_moments.items()]
    }
    return Record(own(VALUE), own(GRADIENT) if parameter.held_grad else None, moments)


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
    chunk: list[Parameter] = []
    size = 0
    for parameter in parameters:
        if chunk and size + parameter.type.nbytes > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
        chunk.append(parameter)
        size += parameter.type.nbytes
    if chunk:
        yield chunk
