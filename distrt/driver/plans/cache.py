"""Plans for one set of workers: made once for each kind of call, on one layout."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from distrt.config import Config
from distrt.driver.cache import Cache
from distrt.driver.cluster.rpc import RpcClient
from distrt.driver.plans.jobs import Jobs
from distrt.driver.plans.profiler import MeasuredCosts
from distrt.scheduler.choice import CallSpec, Choice, Placement, Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Costs
from distrt.scheduler.lowering.assemble import Executable
from distrt.scheduler.report.plan import Plan

_CACHED_PLANS = 32
_WORTH_MEASURING = 1e8  # flops and bytes in a forward pass: about a millisecond


@dataclass(eq=False)
class Prepared:
    number: int
    compiled: Executable
    summary: Plan
    jobs: Jobs
    is_installed: bool = False


class Planner:
    def __init__(self, config: Config, rpc: RpcClient, measures: bool) -> None:
        self.placement: Placement | None = None
        self.config, self._measures = config, measures
        self._plans = Cache[Prepared](_CACHED_PLANS, self._evict)
        self._numbers = itertools.count()
        self._readers: dict[str, list[int]] = {}
        self._habits: dict[tuple[bool, bool, int], Choice] = {}
        self.attach(rpc)

    def attach(self, rpc: RpcClient) -> None:
        """Serve these workers, which hold no plans or parameters."""
        self._rpc, self._costs = rpc, MeasuredCosts(rpc)
        for prepared in self._plans.values():
            prepared.is_installed = False
        self._share_cores()

    def prepared(self, spec: CallSpec) -> Prepared:
        return self._plans.find(spec) or self._plans.put(spec, self._compile(spec))

    def settle(self, spec: CallSpec) -> None:
        """Fix the layout by a whole program, before a stretch of it could."""
        if self.placement is None:
            self.prepared(spec)

    def _compile(self, spec: CallSpec) -> Prepared:
        cluster, config = self._rpc.cluster, self.config
        kind = bool(spec.seeded), spec.pauses, spec.batch.bit_length()
        hint = self._habits.get(kind)
        self._costs.may_measure = hint is None  # a new length must be cheap to plan for
        costs = self._costs if self._measures and _work(spec) > _WORTH_MEASURING else Costs()
        target = Target(
            cluster.devices,
            costs,
            cluster.cores,
            cluster.rendezvous,
            self.placement,
            self._readers,
            hint,
        )
        choice, compiled, summary, readers = compile_call(spec, config, target)
        self._habits[kind] = choice
        for name, stages in readers.items():
            self._readers[name] = sorted({*self._readers.get(name, ()), *stages})
        if self.placement is None:
            self.placement = choice.placement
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
        if self.placement is not None and self._rpc.cluster.cores:
            for worker, device in enumerate(self.placement.devices):
                self._rpc.queue([worker], "limit_threads", device.threads)

    def _evict(self, prepared: Prepared) -> None:
        self._rpc.queue(prepared.compiled.workers, "evict", prepared.number)


def _work(spec: CallSpec) -> int:
    return sum(
        one.op.flops(*(value.type for value in one.operands)) + 5 * one.results[0].type.nbytes
        for one in spec.program.operations
    )
