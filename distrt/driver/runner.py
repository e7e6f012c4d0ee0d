"""Plan calls, and run them on one set of workers."""

from __future__ import annotations

import itertools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from distrt.config import Config
from distrt.driver.cache import Cache
from distrt.driver.cluster import Cluster
from distrt.driver.dispatch import Dispatcher
from distrt.driver.parameters import Parameter, bring_home, hand_over
from distrt.errors import ClosedError
from distrt.ir.evaluate import evaluate
from distrt.ir.types import Array
from distrt.ops.reverse import total
from distrt.opset.dropout import random_stream
from distrt.plan import Job, Outcome, Tie
from distrt.scheduler.compile import Compiled, Request, Target, compile_call
from distrt.scheduler.cost import CPU_CORE, GPU
from distrt.scheduler.report import Plan
from distrt.transforms.autodiff import gradient_name
from distrt.transforms.microbatch import whole_name

logger = logging.getLogger(__name__)

_CACHED_PLANS = 32
_FIRST_TIE_MESSAGE = 1 << 40  # past every message of a plan
_FIRST_LOSS_SCALE, _STEPS_TO_GROW_SCALE = 2.0**16, 2000  # as in torch.amp


@dataclass(eq=False)
class _Planned:
    number: int
    compiled: Compiled
    is_installed: bool = False


@dataclass(eq=False)
class Call:
    """One call. If it pauses, its activations stay on the workers for as long as this lives."""

    planned: _Planned
    fed: dict[str, Array]
    stream: int
    is_fresh: bool  # rather than the repeat of a call, with its dropout masks
    parameters: Mapping[str, Parameter]
    pause: int | None = None
    outputs: dict[str, Array] = field(default_factory=dict)
    input_gradients: dict[str, Array] = field(default_factory=dict)
    squared_norm: float = 0.0  # of the gradients of `trained`, if it was asked for
    release: Callable[[], object] = lambda: None

    @property
    def trained(self) -> tuple[str, ...]:
        return self.planned.compiled.trained


class Runner:
    """The workers start with the first use of `dispatcher`."""

    def __init__(self, config: Config, open_cluster: Callable[[], Cluster]) -> None:
        self.config, self._open_cluster = config, open_cluster
        self.lock = threading.RLock()
        self.loss_scale = _FIRST_LOSS_SCALE if config.precision == "float16" else 1.0
        self.random_calls = 0
        self.is_closed = False
        self._dispatcher: Dispatcher | None = None
        self._plans = Cache[_Planned](_CACHED_PLANS, self._evict)
        self._numbers = itertools.count()
        self._cuts: tuple[int, ...] | None = None
        self._readers: dict[str, list[int]] = {}  # the workers that plans give each parameter
        self._finite_steps = 0

    @property
    def dispatcher(self) -> Dispatcher:
        with self.lock:
            if self.is_closed:
                raise ClosedError("the pipeline is closed")
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(self._open_cluster(), self.config.timeout)
            return self._dispatcher

    def queue(self, *command: object) -> None:
        """For every worker, if there are any. Takes no lock, so a finalizer may call it."""
        if self._dispatcher is not None:
            self._dispatcher.queue(range(len(self._dispatcher.cluster.workers)), *command)

    @property
    def has_cuts(self) -> bool:
        return self._cuts is not None

    def plan(self, request: Request) -> Plan:
        with self.lock:
            compiled, links = self._planned(request).compiled, self.dispatcher.cluster.links
        used = {
            (min(w, p), max(w, p)) for w, plan in compiled.workers.items() for p in plan.backlog
        }
        notes = [f"workers {a} and {b} are linked by {links[a, b]}" for a, b in sorted(used)]
        return replace(compiled.summary, notes=tuple(notes))

    def begin(
        self,
        request: Request,
        inputs: Mapping[str, Array],
        parameters: Mapping[str, Parameter],
        frozen: Set[str],
        stream: int | None = None,
    ) -> Call:
        """Give the workers the plan and the parameters that it needs."""
        planned, dispatcher = self._planned(request), self.dispatcher
        compiled = planned.compiled
        if not planned.is_installed:
            for worker, names in compiled.reads.items():
                new = [parameters[name] for name in names if worker not in parameters[name].holders]
                hand_over(dispatcher, worker, new, frozen)
            dispatcher.call(
                {w: ("install", planned.number, p) for w, p in compiled.workers.items()}
            )
            planned.is_installed = True
        fed, prologue = dict(inputs), compiled.prologue
        if prologue.outputs:
            fed.update(zip(map(whole_name, prologue.outputs), evaluate(prologue, fed), strict=True))
        fresh = random_stream(self.config.seed, self.random_calls)
        call = Call(planned, fed, fresh if stream is None else stream, stream is None, parameters)
        if request.pauses:
            call.pause = next(self._numbers)
            call.release = weakref.finalize(call, self.queue, "release", call.pause)
        return call

    def forward(self, call: Call) -> None:
        """Run a call that has no backward pass, or up to its pause."""
        self._run(call, part=0, seeds=None)

    def backward(self, call: Call, seeds: Mapping[str, Array], measure: bool = False) -> bool:
        """Run the rest of a paused call, or all of another, and add to the gradients.

        With `measure`, a call whose outputs or gradients are not finite is undone, and gives False.
        """
        workers = self._run(call, int(call.pause is not None), seeds, measure)
        numbers = [call.squared_norm, *map(float, call.outputs.values())] if measure else []
        if not all(map(math.isfinite, numbers)):
            self.dispatcher.undo(workers, self.dispatcher.last_attempt)
            return False
        for name in call.trained:
            call.parameters[name].held_grad = True
        return True

    def rescale(self, overflowed: bool) -> None:
        """Adapt float16's loss scale to how a step went."""
        if self.config.precision == "float16":
            self._finite_steps = 0 if overflowed else self._finite_steps + 1
            if overflowed:
                self.loss_scale = max(1.0, self.loss_scale / 2)
            elif self._finite_steps % _STEPS_TO_GROW_SCALE == 0:
                self.loss_scale *= 2

    def close(self, parameters: Iterable[Parameter]) -> None:
        """Bring `parameters` home, and end the workers."""
        with self.lock:
            dispatcher, self._dispatcher = self._dispatcher, None
            self.is_closed = True
            if dispatcher is None:
                return
            try:
                if lost := bring_home(dispatcher, parameters):
                    logger.error("%d parameters were lost, such as %r.", len(lost), lost[0])
            finally:
                dispatcher.close()

    def _planned(self, request: Request) -> _Planned:
        return self._plans.find(request) or self._plans.put(request, self._compile(request))

    def _compile(self, request: Request) -> _Planned:
        cluster = self.dispatcher.cluster
        speeds = CPU_CORE if any(w.device == "cpu" for w in cluster.workers) else GPU
        target = Target(len(cluster.workers), speeds, cluster.rendezvous, self._cuts, self._readers)
        compiled = compile_call(request, self.config, target)
        self._cuts = compiled.cuts
        for worker, names in compiled.reads.items():
            for name in names:
                if worker not in self._readers.setdefault(name, []):
                    self._readers[name].append(worker)
        return _Planned(next(self._numbers), compiled)

    def _evict(self, planned: _Planned) -> None:
        self.queue("evict", planned.number)

    def _run(
        self, call: Call, part: int, seeds: Mapping[str, Array] | None, measure: bool = False
    ) -> Sequence[int]:
        """Returns the workers that took part."""
        compiled, scale = call.planned.compiled, self.loss_scale
        fed = dict(call.fed)
        for name, seed in (seeds or {}).items():
            fed[gradient_name(compiled.outputs[name])] = seed if scale == 1 else seed * scale
        trained = [] if seeds is None else [call.parameters[name] for name in compiled.trained]
        ties = [(p.name, p.holders, True) for p in trained if len(p.holders) > 1]
        written: list[Parameter] = []
        for writer, names in compiled.writes.items() if part == 0 else ():
            for state in map(call.parameters.__getitem__, names):
                written.append(state)
                if others := [worker for worker in state.holders if worker != writer]:
                    ties.append((state.name, (writer, *others), False))
        numbered = [Tie(*tie, number) for number, tie in enumerate(ties, _FIRST_TIE_MESSAGE)]

        def job(worker: int) -> Job:
            has_plan, held = worker in compiled.workers, [p for p in trained if worker in p.holders]
            return Job(
                plan=call.planned.number if has_plan else None,
                part=part,
                fed={name: fed[name] for name in compiled.feeds[worker][part]} if has_plan else {},
                stream=call.stream,
                pause=call.pause,
                trained=tuple(p.name for p in held),
                accumulated=tuple(p.name for p in held if p.held_grad),
                written=tuple(p.name for p in written if worker in p.holders),
                ties=tuple(tie for tie in numbered if worker in tie.holders),
                measured=tuple(p.name for p in held if measure and p.holders[0] == worker),
                loss_scale=scale,
            )

        workers = sorted({*compiled.workers, *(w for tie in numbered for w in tie.holders)})
        outcomes: Iterable[Outcome] = self.dispatcher.call(
            {worker: ("run", job(worker)) for worker in workers}
        ).values()
        # A copy, since what Ray hands over may lie in memory that ends with the cluster.
        collected = {
            name: array if array.flags.writeable else array.copy()
            for outcome in outcomes
            for name, array in outcome.collected.items()
        }
        call.squared_norm = sum(outcome.squared_norm for outcome in outcomes)
        if part == 0:
            self.random_calls += compiled.is_random and call.is_fresh
            call.outputs = {name: collected[piece] for name, piece in compiled.outputs.items()}
        for name, terms in compiled.input_gradients.items() if seeds is not None else ():
            gradient: Array = total([collected[term] for term in terms])
            call.input_gradients[name] = gradient if scale == 1 else gradient / scale
        return workers
