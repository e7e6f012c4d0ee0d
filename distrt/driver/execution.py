"""Run one call on the workers, and commit what it changed. Every kind of call comes this way."""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections.abc import Mapping

import numpy as np

from distrt.buffers import Role
from distrt.driver.call import Call
from distrt.driver.cluster.rpc import RpcClient, Ticket
from distrt.driver.plans.cache import Prepared
from distrt.driver.state import gradients
from distrt.driver.state.entry import Kind
from distrt.driver.state.store import Assign, Store
from distrt.executable import Executable
from distrt.ir.evaluate import evaluate
from distrt.ir.layout import PARTIAL, Shard
from distrt.ir.types import Array
from distrt.protocol import Execute, Outcome, Publish, Release
from distrt.tracing.reverse import total
from distrt.transforms.autodiff import gradient_name
from distrt.transforms.microbatch import whole_name

_PAUSES = itertools.count()


class Pause:
    """A forward pass's activations, on the workers until `release`, or until this is dropped."""

    def __init__(self, rpc: RpcClient, prepared: Prepared, fed: Mapping[str, Array]) -> None:
        self.number, self.fed = next(_PAUSES), fed
        self._rpc, self._prepared = weakref.ref(rpc), prepared.number
        workers = tuple(prepared.passes.workers)
        self.release = weakref.finalize(self, rpc.queue, workers, Release(self.number))
        self.is_spent = False  # once a backward pass has begun

    def suits(self, rpc: RpcClient, prepared: Prepared) -> bool:
        return self._rpc() is rpc and self._prepared == prepared.number and not self.is_spent


class Execution:
    """Making one starts it. The workers have its plan, and `call` has its stream and loss scale.

    A backward pass goes on from `pause`. Without one, it first repeats the forward pass.
    """

    def __init__(self, call: Call, prepared: Prepared, store: Store, pause: Pause | None) -> None:
        assert store.rpc is not None
        assert prepared.installed is not None
        self.call, self.summary, self.rpc, self.store = call, prepared.summary, store.rpc, store
        self._number, self._executable = prepared.number, prepared.installed
        self.attempts: list[int] = []
        self.outputs: dict[str, Array] = {}
        self.input_gradients: dict[str, Array] = {}
        self.squared_norm = 0.0  # of the gradients of `trained`, if the call must be finite
        self.busy_seconds: list[float] = []  # of each worker
        self.is_finite = True
        self.started = time.perf_counter()

        self.trained = () if call.seeds is None else self._executable.trained
        self.written = tuple(self._executable.writers) if call.moves_statistics else ()
        self._accumulated = set(store.having(self.trained, Role.GRADIENT))
        # Apart, since statistics among the weights would cut each update into many short calls.
        store.load(self.written, Role.VALUE)
        store.load_values(prepared.tensors)
        if self._accumulated:
            store.load(self._accumulated, Role.GRADIENT)
            gradients.apply_factors(store, self._accumulated)
        self._fed = pause.fed if pause else _with_prologue(self._executable, call.inputs)
        self.pause = pause or (Pause(self.rpc, prepared, self._fed) if call.spec.pauses else None)
        if self.pause is None or call.seeds is None:
            self.ticket = self._start(0, call.seeds)
            return
        if pause is None:
            self.rpc.finish(self._start(0, None))
        self.pause.is_spent = True
        self.ticket = self._start(1, call.seeds)

    @property
    def is_random(self) -> bool:
        return self._executable.is_random

    def was_abandoned(self, rpc: RpcClient) -> bool:
        """For no fault of its own: a signal, another call's error, or new workers in `rpc`."""
        was_interrupted = isinstance(self.ticket.outcome, KeyboardInterrupt)
        return self.rpc is not rpc or was_interrupted or self.ticket.is_bystander

    def wait(self) -> None:
        call, executable, outcomes = self.call, self._executable, self.rpc.finish(self.ticket)
        collected = _joined(executable, outcomes)
        self.squared_norm = sum([outcome.squared_norm for outcome in outcomes.values()])
        self.busy_seconds = [outcome.busy_seconds for outcome in outcomes.values()]
        if self.pause is None or call.seeds is None:
            self.outputs = {name: collected[piece] for name, piece in executable.outputs.items()}
        for name, terms in () if call.seeds is None else executable.input_gradients.items():
            gradient: Array = total([collected[term] for term in terms])
            self.input_gradients[name] = (
                gradient if call.loss_scale == 1 else gradient / call.loss_scale
            )
        if call.must_be_finite:
            numbers = self.squared_norm, *[float(self.outputs[name]) for name in call.spec.seeded]
            self.is_finite = all(map(math.isfinite, numbers))

    def commit(self) -> None:
        """Its gradients and statistics count from now on, unless it was not finite."""
        store = self.store
        if not self.is_finite:
            self.rpc.undo(self.ticket)
            return
        store.changed_on_workers(self.trained, Role.GRADIENT)
        if self.call.must_be_finite and self.trained:
            store.gradient_norms[self.trained] = math.sqrt(self.squared_norm)
        if self.written:
            for worker, plan in self._executable.workers.items():
                self.rpc.queue([worker] if plan.written else [], Publish(plan.written))
            store.changed_on_workers(self.written, Role.VALUE)
            for entry in store.entries(self.written):
                entry.kind = Kind.STATISTIC
            store.assign(Assign({(name, Role.MASTER): None for name in self.written}))

    def _start(self, part: int, seeds: Mapping[str, Array] | None) -> Ticket[Outcome]:
        call, executable, fed = self.call, self._executable, dict(self._fed)
        assert call.stream is not None
        assert call.loss_scale is not None
        for name, seed in (seeds or {}).items():
            scaled = seed if call.loss_scale == 1 else seed * call.loss_scale
            fed[gradient_name(executable.outputs[name])] = scaled
        accumulated = () if seeds is None else self._accumulated
        statistics = {} if part else call.statistics
        commands = {}
        for worker in call.workers or executable.workers:
            if (plan := executable.workers.get(worker)) is None:  # its stage came out empty
                continue
            feeds = executable.feeds[worker][part] if plan.code else ()
            commands[worker] = Execute(
                self._number,
                part,
                tuple(name for name in plan.trained if name in accumulated) if accumulated else (),
                call.must_be_finite,
                {name: fed[name] for name in feeds},
                call.stream,
                call.loss_scale,
                self.pause.number if self.pause else None,
                {name: array for name, array in statistics.items() if name in plan.tensors},
            )
        ticket = self.rpc.start(commands)
        self.attempts.append(ticket.attempt)
        return ticket


def _with_prologue(executable: Executable, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
    if not (prologue := executable.prologue).outputs:
        return inputs
    wholes = zip(map(whole_name, prologue.outputs), evaluate(prologue, inputs), strict=True)
    return {**inputs, **dict(wholes)}


def _joined(executable: Executable, outcomes: Mapping[int, Outcome]) -> dict[str, Array]:
    """Each replica has collected its own rows, or its own share of a sum."""
    arrays: dict[str, Array] = {}
    for worker, outcome in outcomes.items():
        for name, piece in outcome.collected.items():
            plan = executable.workers[worker]
            kind, sharding = plan.whole[name]
            if isinstance(sharding, Shard) and piece.shape != kind.shape:
                whole = arrays.setdefault(name, np.empty(kind.shape, kind.dtype))
                start, stop = plan.spans[0].start, plan.spans[-1].stop
                rows = sharding.window(whole, start, stop - start)
                rows[...] = piece.reshape(rows.shape)
            elif name not in arrays:
                # What Ray hands over may lie in memory that ends with the cluster.
                arrays[name] = piece if piece.flags.writeable else piece.copy()
            elif sharding is PARTIAL:
                arrays[name] = np.asarray(arrays[name] + piece)
    return arrays
