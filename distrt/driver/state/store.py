"""Parameters as handles. Each is either at home in the driver, or held by workers; never both."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from distrt.driver.chunks import chunks
from distrt.driver.cluster import interrupts
from distrt.driver.cluster.rpc import RpcClient
from distrt.driver.state.journal import Kind
from distrt.driver.state.transfer import PIECE_BYTES, Key, download, upload
from distrt.errors import ClusterError, StalledError, WorkerLostError
from distrt.ir.types import Array, TensorType
from distrt.tracing.storage import Moments, Record
from distrt.workers.scope import GRADIENT, VALUE, BufferKind

if TYPE_CHECKING:
    from distrt.driver.session import Session


class Parameter:
    """The storage of a layer's tensor. Every holder has the same value, gradient and moments."""

    def __init__(self, name: str, value: Array, session: Session) -> None:
        self.name, self.session = name, session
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

    @property
    def is_lost(self) -> bool:
        return self.home is None and not self.holders

    def read(self) -> Array:
        return self.session.surviving(lambda: self._read(VALUE))

    def read_grad(self) -> Array | None:
        return self.session.surviving(lambda: self._read(GRADIENT) if self.has_grad else None)

    def write(self, value: Array) -> None:
        with self.session.lock:
            self._change(partial(self._write, value), value.nbytes)
            recovery = self.session.recovery
            if recovery.is_journaling and self.name in recovery.statistics:
                recovery.statistics[self.name] = value  # an assignment outlasts a rewind

    def add_grad(self, gradient: Array) -> None:
        self._change(partial(self._add_grad, gradient), gradient.nbytes)

    def clear_grad(self) -> None:
        with self.session.lock:
            recovery = self.session.recovery
            # A lost one may come back with a gradient.
            if recovery.is_on and (self.has_grad or self.is_lost):
                recovery.record(self.clear_grad, Kind.EDIT)
            self.held_grad = False
            if self.home is not None:
                self.home.clear_grad()

    def reset(self, record: Record | None) -> None:
        """Leave the workers, to be `record` at home, or else to be lost."""
        self.home = record and replace(record, moments=dict(record.moments))
        self.holders, self.held_grad, self.held_moments = (), False, {}
        self.version += 1

    def move_to(self, worker: int, record: Record) -> None:
        """`worker` has been given `record`."""
        self.held_grad = record.grad is not None
        self.held_moments = {key: (m.steps, len(m.arrays)) for key, m in record.moments.items()}
        self.holders, self.home = (*self.holders, worker), None

    def layers(self) -> list[BufferKind]:
        """The arrays that each holder has."""
        moments = [(key, i) for key, (_, n) in [*self.held_moments.items()] for i in range(n)]
        return [VALUE, *[GRADIENT] * self.held_grad, *moments]

    def require_holders(self) -> tuple[int, ...]:
        if not self.holders:
            raise WorkerLostError(
                f"the parameter {self.name!r} was lost with its worker. "
                "Close the pipeline, and give it a value again with set_state_dict."
            )
        return self.holders

    def _read(self, layer: BufferKind) -> Array:
        if self.home is not None:
            return self.home.value if layer == VALUE else self.home.grad
        holder, key = self.require_holders()[0], (self.name, layer)
        return download(self.session.rpc, holder, {key: self.type})[key]

    def _change(self, change: Callable[[], None], nbytes: int) -> None:
        @interrupts.held_back(through_waits=True)  # or its copies could come to differ
        def recorded() -> None:
            change()
            self.session.recovery.record(change, Kind.EDIT, nbytes)

        self.session.surviving(recorded)

    def _write(self, value: Array) -> None:
        if self.holders:
            self._upload(VALUE, value)
        else:
            self.home = self.home or Record(value)  # a lost one is whole again
            self.home.write(value)
        self.version += 1

    def _add_grad(self, gradient: Array) -> None:
        if self.home is not None:
            self.home.add_grad(gradient)
        elif self.held_grad:
            command = "add_gradient", self.name, gradient
            self.session.rpc.call(dict.fromkeys(self.holders, command))
        else:
            self._upload(GRADIENT, gradient)
            self.held_grad = True

    def _upload(self, layer: BufferKind, array: Array) -> None:
        holders = self.require_holders()
        upload(self.session.rpc, holders, {(self.name, layer): array})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled tensor belongs to no layer."""
        return Record, (self.read(), self.read_grad())


def hand_over(
    rpc: RpcClient, worker: int, parameters: Sequence[Parameter], frozen: Set[str]
) -> None:
    """Make `worker` a holder. The frozen ones lie apart, so that they cost no gradient memory."""
    for is_frozen in (False, True):
        types = {p.name: p.type for p in parameters if (p.name in frozen) == is_frozen}
        rpc.queue([worker], "declare", types)
    for chunk in chunks(parameters, lambda one: one.type.nbytes, PIECE_BYTES):
        records = fetch_records(rpc, chunk)
        upload(rpc, [worker], _arrays(records))
        for parameter in chunk:
            parameter.move_to(worker, records[parameter.name])


def _arrays(records: Mapping[str, Record]) -> dict[Key, Array]:
    arrays: dict[Key, Array] = {}
    for name, record in records.items():
        arrays[name, VALUE] = record.value
        if record.grad is not None:
            arrays[name, GRADIENT] = record.grad
        for key, moments in record.moments.items():
            arrays |= {(name, (key, i)): array for i, array in enumerate(moments.arrays)}
    return arrays


def fetch_records(rpc: RpcClient, parameters: Iterable[Parameter]) -> dict[str, Record]:
    """Copies of everything, which leave the parameters where they are."""
    records: dict[str, Record] = {}
    held: dict[int, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        if parameter.home is not None:
            records[parameter.name] = replace(parameter.home, moments=dict(parameter.home.moments))
        else:
            held[parameter.require_holders()[0]].append(parameter)
    for worker, some in held.items():
        records |= {one.name: record for one, record in _fetched(rpc, worker, some).items()}
    return records


def bring_home(rpc: RpcClient, parameters: Collection[Parameter]) -> None:
    """Take back from the workers whatever one of them can still give."""
    for worker in sorted({worker for parameter in parameters for worker in parameter.holders}):
        held = [parameter for parameter in parameters if worker in parameter.holders]
        with contextlib.suppress(ClusterError, StalledError):  # another holder may have a copy
            for parameter, record in _fetched(rpc, worker, held).items():
                parameter.reset(record)


def _fetched(
    rpc: RpcClient, worker: int, parameters: Sequence[Parameter]
) -> dict[Parameter, Record]:
    held = {one: dict(one.held_moments) for one in parameters}  # a finalizer may change them
    types = {(one.name, layer): one.type for one in parameters for layer in one.layers()}
    arrays = download(rpc, worker, types)
    records = {}
    for one, counts in held.items():
        moments = {
            key: Moments(steps, tuple(arrays[one.name, (key, i)] for i in range(count)))
            for key, (steps, count) in counts.items()
            if key in one.held_moments
        }
        records[one] = Record(arrays[one.name, VALUE], arrays.get((one.name, GRADIENT)), moments)
    return records
