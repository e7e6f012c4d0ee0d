"""A worker's plans, and the memory that they run in."""

from __future__ import annotations

from collections.abc import Mapping

from distrt.executable import WorkerPlan
from distrt.kernels.backend import Backend, Workspace
from distrt.workers.binding import Memory
from distrt.workers.collectives import Collectives
from distrt.workers.executor import Executor
from distrt.workers.scope import Scope
from distrt.workers.transport.link import Link
from distrt.workers.watch import Watch


class Arena:
    """Plans share buffers that fit the largest. Only a paused call has slots of its own."""

    def __init__(
        self, index: int, backend: Backend, scope: Scope, links: Mapping[int, Link], watch: Watch
    ) -> None:
        self._backend, self._scope, self._links, self._watch = backend, scope, links, watch
        self._workspace = Workspace(backend)
        self._collectives = Collectives(index, backend, links, watch)
        self._scratch, self._slots = backend.allocate(0), backend.allocate(0)
        self._plans: dict[int, WorkerPlan] = {}
        self._executors: dict[int, Executor] = {}
        self._paused: dict[int, Executor] = {}
        self._spare: Executor | None = None  # of the call that was resumed last

    def install(self, number: int, plan: WorkerPlan) -> None:
        """A plan that is installed again differs only in its collectives."""
        self.evict(number)
        self._plans[number] = plan

    def plan(self, number: int) -> WorkerPlan:
        return self._plans[number]

    def evict(self, number: int) -> None:
        self._plans.pop(number, None)
        self._executors.pop(number, None)

    def release(self, pause: int) -> None:
        self._spare = self._paused.pop(pause, self._spare)

    def executor(self, number: int, part: int, pause: int | None) -> Executor:
        plan = self._plans[number]
        if pause is None or not plan.code:
            if number not in self._executors:
                self._executors[number] = self._create(plan, own_slots=False)
            return self._executors[number]
        if part == 0:
            spare, self._spare = self._spare, None
            if spare is None or spare.plan is not plan:
                del spare
                spare = self._create(plan, own_slots=True)
            self._paused[pause] = spare
        return self._paused[pause]

    def _create(self, plan: WorkerPlan, own_slots: bool) -> Executor:
        allocate = self._backend.allocate
        shared_slots = 0 if own_slots else plan.slot_bytes
        if plan.scratch_bytes > self._scratch.size or shared_slots > self._slots.size:
            sizes = max(plan.scratch_bytes, self._scratch.size), max(shared_slots, self._slots.size)
            # Let go of the old buffers first, so that both never exist at once.
            self._executors.clear()
            self._spare = None
            self._scratch = self._slots = allocate(0)
            self._scratch, self._slots = map(allocate, sizes)
        self._workspace.reserve(plan.workspace_bytes)
        self._collectives.workspace.reserve(plan.share_bytes)
        for peer, nbytes in plan.backlog.items():
            self._links[peer].reserve(nbytes)
        slots = allocate(plan.slot_bytes) if own_slots else self._slots
        memory = Memory(self._backend, self._workspace, self._scope, self._scratch, slots)
        return Executor(plan, memory, self._links, self._collectives, self._watch)
