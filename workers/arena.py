"""A worker's plans, and the memory that they run in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from distrt.executable import WorkerPlan
from distrt.ir.types import Array
from distrt.kernels.backend import Backend, Workspace
from distrt.workers.binding import Memory
from distrt.workers.collectives import Collectives
from distrt.workers.executor import Executor
from distrt.workers.group_ops import GroupOps
from distrt.workers.scope import Scope
from distrt.workers.transport.link import Link
from distrt.workers.watch import Watch


@dataclass(eq=False)
class _Slots:
    """Memory for micro-batches, and the plans that have been bound to it."""

    buffer: Array
    executors: dict[int, Executor] = field(default_factory=dict)


class Arena:
    """Plans share buffers that fit the largest. Only a paused call has slots of its own.

    The cache of keys and values lies where other calls keep their activations. Training leaves it
    stale anyway, so the two never need room at once.
    """

    def __init__(
        self, index: int, backend: Backend, scope: Scope, links: Mapping[int, Link], watch: Watch
    ) -> None:
        self._backend, self._scope, self._links, self._watch = backend, scope, links, watch
        self._workspace = Workspace(backend)
        self._collectives = Collectives(index, backend, links, watch)
        self._scratch = backend.allocate(0)
        self._shared, self._beside_cache = self._no_slots(), self._no_slots()
        self._plans: dict[int, WorkerPlan] = {}
        self._paused: dict[int, tuple[Executor, _Slots]] = {}
        self._spare: _Slots | None = None  # of the call that was resumed last

    def install(self, number: int, plan: WorkerPlan) -> None:
        """A plan that is installed again differs only in its collectives."""
        self.evict(number)
        self._plans[number] = plan

    def plan(self, number: int) -> WorkerPlan:
        return self._plans[number]

    def evict(self, number: int) -> None:
        self._plans.pop(number, None)
        for slots in self._all_slots():
            slots.executors.pop(number, None)

    def release(self, pause: int) -> None:
        if pause in self._paused:
            _, self._spare = self._paused.pop(pause)

    def executor(self, number: int, part: int, pause: int | None) -> Executor:
        plan = self._plans[number]
        if pause is None or not plan.code:
            slots = self._beside_cache if plan.cache else self._shared
            if number not in slots.executors:
                self._make_room(plan.cache_bytes or plan.slot_bytes)
            return self._bound(number, slots)
        if part == 0:
            if self._beside_cache.executors:  # this call leaves the cache stale, and needs its room
                self._shared, self._beside_cache = self._no_slots(), self._no_slots()
            slots, self._spare = self._spare or self._no_slots(), None
            self._paused[pause] = self._bound(number, slots), slots
        return self._paused[pause][0]

    def _no_slots(self) -> _Slots:
        return _Slots(self._backend.allocate(0))

    def _make_room(self, nbytes: int) -> None:
        if nbytes > self._shared.buffer.size:
            self._spare = None  # the script may have left its eager calls behind
            self._beside_cache.executors.clear()
            self._grow(self._shared, nbytes)

    def _grow(self, slots: _Slots, nbytes: int) -> None:
        if nbytes > slots.buffer.size:
            slots.executors.clear()
            slots.buffer = self._backend.allocate(0)
            slots.buffer = self._backend.allocate(nbytes)

    def _bound(self, number: int, slots: _Slots) -> Executor:
        if number in slots.executors:
            return slots.executors[number]
        plan, allocate = self._plans[number], self._backend.allocate
        # Let go of the old buffers first, so that both never exist at once.
        if plan.scratch_bytes > self._scratch.size:
            for one in (slots, *self._all_slots()):
                one.executors.clear()
            self._scratch = allocate(0)
            self._scratch = allocate(plan.scratch_bytes)
        self._grow(slots, plan.slot_bytes)
        self._workspace.reserve(plan.workspace_bytes)
        self._collectives.workspace.reserve(plan.share_bytes)
        for peer, nbytes in plan.backlog.items():
            self._links[peer].reserve(nbytes)
        cache = {name: self._shared.buffer[at.start : at.stop] for name, at in plan.cache.items()}
        buffers = self._scratch, slots.buffer, cache
        group_ops = GroupOps(self._collectives, plan.groups)
        memory = Memory(self._backend, self._workspace, self._scope, *buffers, group_ops)
        executor = Executor(plan, memory, self._links, self._collectives, self._watch)
        slots.executors[number] = executor
        return executor

    def _all_slots(self) -> list[_Slots]:
        paused = (slots for _, slots in self._paused.values())
        return [self._shared, self._beside_cache, *filter(None, [self._spare]), *paused]
