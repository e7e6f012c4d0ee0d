"""One call of a program on a runner's workers."""

from __future__ import annotations

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Set
from functools import partial

from distrt.driver.cluster import interrupts
from distrt.driver.cluster.rpc import Ticket
from distrt.driver.plans.jobs import joined
from distrt.driver.session import Session
from distrt.driver.state.journal import Kind
from distrt.driver.state.store import fetch_records, hand_over
from distrt.executable import Outcome
from distrt.ir.evaluate import evaluate
from distrt.ir.types import Array
from distrt.opset.dropout import random_stream
from distrt.scheduler.choice import CallSpec
from distrt.tracing.reverse import total
from distrt.transforms.autodiff import gradient_name
from distrt.transforms.microbatch import whole_name

_PAUSES = itertools.count()


class Execution:
    """If it pauses, its activations stay on the workers until `release`, or until it is dropped.

    Making one gives the workers the plan and the parameters that it needs. With a `stream`, it
    repeats an earlier call's dropout masks.
    """

    def __init__(
        self,
        session: Session,
        spec: CallSpec,
        inputs: Mapping[str, Array],
        frozen: Set[str],
        stream: int | None = None,
    ) -> None:
        self._session, self._rpc, counters = session, session.rpc, session.counters
        self.spec = spec
        self._prepared = prepared = session.planner.prepared(spec)
        self._compiled, self.summary = prepared.compiled, prepared.summary
        if not prepared.is_installed:
            self._install(frozen)
        self._trained = [session.parameters[name] for name in self._compiled.trained]
        self._draws = stream is None and self._compiled.is_random
        self.stream = (
            random_stream(counters.seed, counters.random_calls) if self._draws else stream or 0
        )
        self._fed, prologue = dict(inputs), self._compiled.prologue
        if prologue.outputs:
            wholes = evaluate(prologue, self._fed)
            self._fed.update(zip(map(whole_name, prologue.outputs), wholes, strict=True))
        self._pause = next(_PAUSES) if spec.pauses else None
        self.release: Callable[[], object] = lambda: None
        if spec.pauses:
            self.release = weakref.finalize(self, self._rpc.queue_all, "release", self._pause)
        self._repeat = None
        if session.recovery.is_journaling and (self._compiled.trained or self._compiled.writers):
            self._repeat = _Repeat(session, spec, inputs, frozen, self.stream)
        self.outputs: dict[str, Array] = {}
        self.input_gradients: dict[str, Array] = {}
        self.squared_norm = 0.0  # of the gradients of `trained`, if it was asked for
        self.busy_seconds: list[float] = []  # of each worker

    @property
    def trained(self) -> tuple[str, ...]:
        return self._compiled.trained

    @property
    def written(self) -> tuple[str, ...]:
        return tuple(self._compiled.writers)

    @property
    def has_effects(self) -> bool:
        return self._compiled.is_random or bool(self._compiled.writers)

    @property
    def is_stale(self) -> bool:
        """Whether the workers that it ran on have been replaced."""
        return self._session.rpc is not self._rpc

    @interrupts.held_back()
    def forward(self) -> None:
        """Run a call that has no backward pass, or up to its pause."""
        self._rpc.drain()
        self._session.recent_attempts = []
        self.finish_forward(self.start_forward())

    def keep_statistics(self) -> None:
        """Before a pass that no update follows at once, so that its step can be rewound.

        The journal does not suffice: its copy may be taken in the middle of the step.
        """
        recovery, parameters = self._session.recovery, self._session.parameters
        if recovery.is_journaling:
            unmoved = [parameters[name] for name in self.written if name not in recovery.statistics]
            for name, record in fetch_records(self._rpc, unmoved).items():
                recovery.statistics[name] = record.value

    def start_forward(self) -> Ticket:
        self.keep_statistics()
        return self._start(0, None)

    @interrupts.held_back()
    def finish_forward(self, ticket: Ticket) -> None:
        self._finish(ticket, 0, False)
        if self._repeat and self._compiled.writers:
            self._session.recovery.record(self._repeat.forward, Kind.FORWARD, self._repeat.nbytes)

    @interrupts.held_back()
    def backward(self, seeds: Mapping[str, Array], measure: bool = False) -> bool:
        """Run the rest of a paused call, or all of another, and add to the gradients.

        With `measure`, a call whose outputs or gradients are not finite is undone, and gives False.
        """
        session, part = self._session, int(self._pause is not None)
        self._rpc.drain()
        if not part:
            session.recent_attempts = []
        ticket = self._start(part, seeds, measure)
        self._finish(ticket, part, True)
        numbers = [self.squared_norm, *map(float, self.outputs.values())] if measure else []
        if not all(map(math.isfinite, numbers)):
            self._rpc.undo(ticket)
            return False
        for parameter in self._trained:
            parameter.held_grad = True
        if self._repeat:
            change = partial(self._repeat.backward, seeds, session.counters.loss_scale)
            nbytes = self._repeat.nbytes + sum(seed.nbytes for seed in seeds.values())
            session.recovery.record(change, Kind.BACKWARD, nbytes)
        return True

    def _install(self, frozen: Set[str]) -> None:
        compiled, parameters = self._compiled, self._session.parameters
        for worker, names in compiled.reads.items():
            new = [parameters[name] for name in names if worker not in parameters[name].holders]
            hand_over(self._rpc, worker, new, frozen)
        number = self._prepared.number
        self._rpc.call({w: ("install", number, p) for w, p in compiled.workers.items()})
        self._prepared.is_installed = True

    def _start(self, part: int, seeds: Mapping[str, Array] | None, measure: bool = False) -> Ticket:
        compiled, parameters = self._compiled, self._session.parameters
        fed, scale = dict(self._fed), self._session.counters.loss_scale
        for name, seed in (seeds or {}).items():
            fed[gradient_name(compiled.outputs[name])] = seed if scale == 1 else seed * scale
        trained = () if seeds is None else self._trained
        written = () if part else [parameters[name] for name in compiled.writers]
        jobs, commands = self._prepared.jobs.of_part(part, trained, written, measure, scale), {}
        for worker, job in jobs.items():
            own = {} if job.plan is None else {n: fed[n] for n in compiled.feeds[worker][part]}
            commands[worker] = "run", job, own, self.stream, self._pause
        return self._rpc.start(commands)

    def _finish(self, ticket: Ticket, part: int, is_seeded: bool) -> None:
        session, compiled = self._session, self._compiled
        outcomes: Mapping[int, Outcome] = self._rpc.finish(ticket)
        collected, scale = joined(compiled, outcomes), session.counters.loss_scale
        self.squared_norm = sum(outcome.squared_norm for outcome in outcomes.values())
        self.busy_seconds = [outcome.busy_seconds for outcome in outcomes.values()]
        session.recent_attempts = [*session.recent_attempts[-31:], ticket.attempt]
        session.recent_plan = self.summary
        if part == 0:
            session.counters.random_calls += self._draws
            self.outputs = {name: collected[piece] for name, piece in compiled.outputs.items()}
        for name, terms in compiled.input_gradients.items() if is_seeded else ():
            gradient: Array = total([collected[term] for term in terms])
            self.input_gradients[name] = gradient if scale == 1 else gradient / scale


class _Repeat:
    """A call as the journal keeps it, with its own copy of the batch."""

    def __init__(
        self,
        session: Session,
        spec: CallSpec,
        inputs: Mapping[str, Array],
        frozen: Set[str],
        stream: int,
    ) -> None:
        self._session, self._pauses = session, spec.pauses
        self._begin = partial(Execution, session, spec, copy.deepcopy(inputs), frozen, stream)
        self._paused: Execution | None = None
        self.nbytes = sum(array.nbytes for array in inputs.values())

    def forward(self) -> None:
        self._paused = self._begin()
        self._paused.forward()

    def backward(self, seeds: Mapping[str, Array], loss_scale: float) -> None:
        if self._pauses and (self._paused is None or self._paused.is_stale):
            self._forward_again()
        call, self._paused = self._paused or self._begin(), None
        self._session.counters.loss_scale = loss_scale
        call.backward(seeds)
        call.release()

    def _forward_again(self) -> None:
        """The journal's copy was taken after the forward pass, so it has that one's statistics."""
        self._paused = self._begin()
        states = [self._session.parameters[name] for name in self._paused.written]
        values = [state.read() for state in states]
        self._paused.forward()
        for state, value in zip(states, values, strict=True):
            state.write(value)
