"""Plans for one set of workers: made once for each kind of call, on one layout."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from distrt.config import Config
from distrt.driver.cache import Cache
from distrt.driver.cluster.rpc import Dispatcher
from distrt.driver.plans.jobs import Jobs
from distrt.driver.plans.profiler import MeasuredCosts
from distrt.scheduler.choice import Choice, Layout, Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Costs
from distrt.scheduler.lowering.assemble import Compiled
from distrt.scheduler.passes import Request
from distrt.scheduler.report.plan import Plan

_CACHED_PLANS = 32
_WORTH_MEASURING = 1e8  # flops and bytes in a forward pass: about a millisecond


@dataclass(eq=False)
class Prepared:
    number: int
    compiled: Compiled
    summary: Plan
    jobs: Jobs
    is_installed: bool = False


class Planner:
    def __init__(self, config: Config, dispatcher: Dispatcher, measures: bool) -> None:
        self.layout: Layout | None = None
        self.config, self._measures = config, measures
        self._plans = Cache[Prepared](_CACHED_PLANS, self._evict)
        self._numbers = itertools.count()
        self._readers: dict[str, list[int]] = {}
        self._habits: dict[tuple[bool, bool, int], Choice] = {}
        self.attach(dispatcher)

    def attach(self, dispatcher: Dispatcher) -> None:
        """Serve these workers, which hold no plans or parameters."""
        self._dispatcher, self._costs = dispatcher, MeasuredCosts(dispatcher)
        for prepared in self._plans.values():
            prepared.is_installed = False
        self._share_cores()

    def prepared(self, request: Request) -> Prepared:
        return self._plans.find(request) or self._plans.put(request, self._compile(request))

    def settle(self, request: Request) -> None:
        """Fix the layout by a whole program, before a stretch of it could."""
        if self.layout is None:
            self.prepared(request)

    def _compile(self, request: Request) -> Prepared:
        cluster, config = self._dispatcher.cluster, self.config
        kind = bool(request.seeded), request.pauses, request.batch.bit_length()
        habit = self._habits.get(kind)
        self._costs.may_measure = habit is None  # a new length must be cheap to plan for
        costs = self._costs if self._measures and _work(request) > _WORTH_MEASURING else Costs()
        target = Target(
            cluster.devices,
            costs,
            cluster.cores,
            cluster.rendezvous,
            self.layout,
            self._readers,
            habit,
        )
        choice, compiled, summary, readers = compile_call(request, config, target)
        self._habits[kind] = choice
        for name, stages in readers.items():
            self._readers[name] = sorted({*self._readers.get(name, ()), *stages})
        if self.layout is None:
            self.layout = choice.layout
            self._share_cores()
        pairs = {(w, peer) for w, plan in compiled.workers.items() for peer in plan.backlog}
        notes = [
            f"workers {a} and {b} are linked by {cluster.links[a, b]}"
            for a, b in sorted({(min(pair), max(pair)) for pair in pairs})
            if a != b
        ]
        summary = replace(summary, notes=(*summary.notes, *notes))
        number = next(self._numbers)
        return Prepared(number, compiled, summary, Jobs(number, compiled, cluster.rendezvous))

    def _share_cores(self) -> None:
        if self.layout is not None and self._dispatcher.cluster.cores:
            for worker, device in enumerate(self.layout.devices):
                self._dispatcher.queue([worker], "limit_threads", device.threads)

    def _evict(self, prepared: Prepared) -> None:
        self._dispatcher.queue(prepared.compiled.workers, "evict", prepared.number)


def _work(request: Request) -> int:
    return sum(
        one.op.flops(*(value.type for value in one.operands)) + 5 * one.results[0].type.nbytes
        for one in request.program.operations
    )
