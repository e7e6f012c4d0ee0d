"""Add the collectives that keep copies equal: of tied weights, replicas and statistics.

No plan can deadlock in them. A worker starts one only after its last send and receive, and all
workers take them in the one order that the simulator gives.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from distrt.buffers import Role, buffer_dtype
from distrt.chunks import chunks
from distrt.executable import Collective, Exchange, Executable, Means, Stretch, WorkerPlan
from distrt.ir.types import DType
from distrt.kernels.backend import ALIGNMENT
from distrt.scheduler.choice import Target
from distrt.scheduler.groups import NCCL_GROUP_BYTES, NCCL_LINK_BYTES, GroupCosts, group_costs
from distrt.scheduler.lowering.openings import Openings
from distrt.scheduler.simulate import Due, simulate_collectives

_FIRST_MESSAGE = 1 << 40  # past every message between stages


class Timed(NamedTuple):
    """A collective, and when the simulator expects it to run."""

    collective: Collective
    nbytes: int
    start: float
    end: float


class Joined(NamedTuple):
    executable: Executable
    collectives: Sequence[Timed]


def holders_in(executable: Executable) -> dict[str, tuple[int, ...]]:
    """The workers that read each tensor."""
    holders: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for worker in sorted(executable.workers):
        for name in executable.workers[worker].tensors:
            holders[name] += (worker,)
    return dict(holders)


def with_collectives(
    executable: Executable, holders: Mapping[str, Sequence[int]], target: Target
) -> Joined:
    """`holders` may include workers that have a copy only for the sake of other plans."""
    return _Lowering(executable, holders, target).joined()


class _Lowering:
    def __init__(
        self, executable: Executable, holders: Mapping[str, Sequence[int]], target: Target
    ) -> None:
        self._executable, self._holders, self._target = executable, holders, target
        plans = executable.workers
        self._types = {name: t for plan in plans.values() for name, t in plan.tensors.items()}
        self._part_count = len(next(iter(plans.values())).parts)
        involved = (w for name in (*executable.trained, *executable.writers) for w in holders[name])
        idle = WorkerPlan(((),) * self._part_count, {})
        self._plans = {worker: plans.get(worker, idle) for worker in sorted({*plans, *involved})}
        self._costs: dict[tuple[int, ...], GroupCosts] = {}
        self._messages = itertools.count(_FIRST_MESSAGE)

    def joined(self) -> Joined:
        parts = {worker: list(plan.parts) for worker, plan in self._plans.items()}
        timed: list[Timed] = []
        for part in range(self._part_count):
            openings = self._openings(part)
            timed += self._simulate(part, openings)
            for worker, some in openings.items():
                parts[worker][part] = some.instructions()
        plans = {
            worker: self._with_needs(worker, replace(plan, parts=tuple(parts[worker])), timed)
            for worker, plan in self._plans.items()
        }
        return Joined(replace(self._executable, workers=plans), timed)

    def _openings(self, part: int) -> dict[int, Openings]:
        spans = {(span.worker, span.action): span for span in self._executable.timeline}
        return {worker: Openings(worker, plan, part, spans) for worker, plan in self._plans.items()}

    def _simulate(self, part: int, openings: Mapping[int, Openings]) -> list[Timed]:
        """Gives each of the part's collectives a place in its members' instructions."""
        collectives = list(self._broadcasts() if part == 0 else ())
        collectives += self._sums(openings) if part == self._part_count - 1 else ()
        dues = []
        for one in collectives:
            ready = max(openings[worker].ready(one) for worker in one.group)
            seconds = self._costs_of(one.group).seconds(one.exchange, self._nbytes(one))
            dues.append(Due(one.group, ready, seconds))
        timed = []
        for index, start, end in simulate_collectives(dues):
            one = collectives[index]
            for worker in one.group:
                openings[worker].place(one, dues[index].ready)
            timed.append(Timed(one, self._nbytes(one), start, end))
        return timed

    def _sums(self, openings: Mapping[int, Openings]) -> Iterator[Collective]:
        """Buckets decide how sums round, so they follow the program, and never its costs."""
        shared: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in self._executable.trained:
            shared[self._group_of(name)].append(name)
        for group, names in shared.items():
            if len(group) > 1:
                names.sort(key=openings[min(group)].rank)
                yield from self._buckets(Exchange.ALL_REDUCE, group, Role.GRADIENT, names)

    def _broadcasts(self) -> Iterator[Collective]:
        shared: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, writer in self._executable.writers.items():
            shared[writer, *(one for one in self._group_of(name) if one != writer)].append(name)
        for group, names in shared.items():
            if len(group) > 1:
                yield from self._buckets(Exchange.BROADCAST, group, Role.NEXT, names)

    def _group_of(self, name: str) -> tuple[int, ...]:
        """The last replica writes statistics. With it first, they need no group of their own."""
        return tuple(sorted(self._holders[name], reverse=True))

    def _buckets(
        self, exchange: Exchange, group: tuple[int, ...], role: Role, names: Iterable[str]
    ) -> Iterator[Collective]:
        costs = self._costs_of(group)
        by_type: dict[DType, list[str]] = defaultdict(list)
        for name in names:
            by_type[buffer_dtype(self._types[name].dtype, role)].append(name)
        for dtype, some in by_type.items():
            most = costs.bucket_bytes // dtype.itemsize
            stretches = (
                Stretch(name, range(self._types[name].size)[start : start + most])
                for name in some
                for start in range(0, self._types[name].size, most)
            )
            for bucket in chunks(stretches, lambda one: len(one.elements), most):
                message = next(self._messages)
                yield Collective(exchange, group, costs.means, role, tuple(bucket), message)

    def _costs_of(self, group: tuple[int, ...]) -> GroupCosts:
        if group not in self._costs:
            self._costs[group] = group_costs(group, self._target)
        return self._costs[group]

    def _nbytes(self, collective: Collective) -> int:
        dtype = buffer_dtype(self._types[collective.stretches[0].name].dtype, collective.role)
        return dtype.itemsize * sum(len(one.elements) for one in collective.stretches)

    def _with_needs(self, worker: int, plan: WorkerPlan, timed: Iterable[Timed]) -> WorkerPlan:
        """With the tensors that it shares, and the memory that its collectives take."""
        executable, holders = self._executable, self._holders
        trained = tuple(name for name in executable.trained if worker in holders[name])
        written = tuple(name for name in executable.writers if worker in holders[name])
        backlog, share_bytes, groups, peers = Counter(plan.backlog), 0, set(), set(plan.backlog)
        for one, nbytes, _, _ in (one for one in timed if worker in one.collective.group):
            if one.means is Means.NCCL:
                groups.add(one.group)
                continue
            # A member may be a whole round ahead of the next, and a link pads each array.
            size, rank = len(one.group), one.group.index(worker)
            padding = ALIGNMENT * (len(one.stretches) + size)
            backlog |= {one.group[(rank + 1) % size]: nbytes + padding}
            peers.update((one.group[rank - 1], one.group[(rank + 1) % size]))
            if one.exchange.adds:
                share_bytes = max(share_bytes, nbytes // size + ALIGNMENT)
        return replace(
            plan,
            tensors={**plan.tensors, **{n: self._types[n] for n in (*trained, *written)}},
            backlog=backlog,
            share_bytes=share_bytes,
            nccl_bytes=self._link_bytes(worker, peers) + len(groups) * NCCL_GROUP_BYTES,
            trained=trained,
            measured=tuple(  # the holders take turns
                name
                for turn, name in enumerate(executable.trained)
                if holders[name][turn % len(holders[name])] == worker
            ),
            written=written,
        )

    def _link_bytes(self, worker: int, peers: Iterable[int]) -> int:
        """A link that only brings messages has a communicator too."""
        senders = (other for other, plan in self._plans.items() if worker in plan.backlog)
        routes = (self._target.network.route(worker, p) for p in {*itertools.chain(peers, senders)})
        return NCCL_LINK_BYTES * sum(route.rendezvous for route in routes)
