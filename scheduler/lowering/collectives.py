"""Add the collectives that keep copies equal: of tied weights, replicas and statistics.

No plan can deadlock in them. A worker starts one only after its last send and receive, and all
workers take them in the one order that the simulator gives.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from distrt.buffers import Role, buffer_dtype
from distrt.chunks import chunks
from distrt.executable import Collective, Exchange, Executable, Means, Stretch, WorkerPlan
from distrt.ir.slices import Portion, holders_of
from distrt.ir.types import DType, TensorType
from distrt.scheduler.choice import Target
from distrt.scheduler.groups import (
    NCCL_GROUP_BYTES,
    NCCL_LINK_BYTES,
    GroupCosts,
    group_costs,
    ring_backlog,
    ring_share_bytes,
)
from distrt.scheduler.lowering.openings import Openings
from distrt.scheduler.simulate import Due, simulate_collectives

_FIRST_MESSAGE = 1 << 40  # past every message between stages

Holders: TypeAlias = Mapping[str, Mapping[int, Portion]]  # by tensor and worker


class Timed(NamedTuple):
    """A collective, and when the simulator expects it to run."""

    collective: Collective
    nbytes: int
    start: float
    end: float


class Joined(NamedTuple):
    executable: Executable
    collectives: Sequence[Timed]


def holders_in(executable: Executable) -> Holders:
    """The workers that read each tensor."""
    holders: dict[str, dict[int, Portion]] = defaultdict(dict)
    for worker, plan in sorted(executable.workers.items()):
        for name, kind in plan.tensors.items():
            holders[name][worker] = plan.portions.get(name) or Portion.whole(kind.shape)
    return dict(holders)


def with_collectives(executable: Executable, holders: Holders, target: Target) -> Joined:
    """`holders` may include workers that have a copy only for the sake of other plans."""
    return _Lowering(executable, holders, target).joined()


class _Lowering:
    def __init__(self, executable: Executable, holders: Holders, target: Target) -> None:
        self._executable, self._holders, self._target = executable, holders, target
        plans = executable.workers
        self._dtypes = {n: kind.dtype for one in plans.values() for n, kind in one.tensors.items()}
        self._divided = {name for plan in plans.values() for name in plan.portions}
        # The last replica writes statistics. With it first, they need no group of their own.
        self._groups = {
            name: [tuple(reversed(some)) for some in holders_of(holders[name]).values()]
            for name in (*executable.trained, *executable.writers)
        }
        self._part_count = len(next(iter(plans.values())).parts)
        involved = (worker for name in self._groups for worker in holders[name])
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
            for group in self._groups[name]:
                shared[group].append(name)
        for group, names in shared.items():
            if len(group) > 1:
                names.sort(key=openings[min(group)].rank)
                yield from self._buckets(Exchange.ALL_REDUCE, group, Role.GRADIENT, names)

    def _broadcasts(self) -> Iterator[Collective]:
        shared: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, writer in self._executable.writers.items():
            (group,) = self._groups[name]  # since a statistic is never divided
            shared[writer, *(one for one in group if one != writer)].append(name)
        for group, names in shared.items():
            if len(group) > 1:
                yield from self._buckets(Exchange.BROADCAST, group, Role.NEXT, names)

    def _buckets(
        self, exchange: Exchange, group: tuple[int, ...], role: Role, names: Iterable[str]
    ) -> Iterator[Collective]:
        costs = self._costs_of(group)
        by_type: dict[DType, list[str]] = defaultdict(list)
        for name in names:
            by_type[buffer_dtype(self._dtypes[name], role)].append(name)
        for dtype, some in by_type.items():
            most = costs.bucket_bytes // dtype.itemsize
            sizes = {name: self._holders[name][group[0]].size for name in some}
            stretches = (
                Stretch(name, range(size)[start : start + most])
                for name, size in sizes.items()
                for start in range(0, size, most)
            )
            for bucket in chunks(stretches, lambda one: len(one.elements), most):
                message = next(self._messages)
                yield Collective(exchange, group, costs.means, role, tuple(bucket), message)

    def _costs_of(self, group: tuple[int, ...]) -> GroupCosts:
        if group not in self._costs:
            self._costs[group] = group_costs(group, self._target)
        return self._costs[group]

    def _nbytes(self, collective: Collective) -> int:
        dtype = buffer_dtype(self._dtypes[collective.stretches[0].name], collective.role)
        return dtype.itemsize * sum(len(one.elements) for one in collective.stretches)

    def _with_needs(self, worker: int, plan: WorkerPlan, timed: Iterable[Timed]) -> WorkerPlan:
        """With the tensors that it shares, and the memory that its collectives take."""
        executable, holders = self._executable, self._holders
        trained = tuple(name for name in executable.trained if worker in holders[name])
        written = tuple(name for name in executable.writers if worker in holders[name])
        held = {name: holders[name][worker] for name in (*trained, *written)}
        backlog, share_bytes, peers = Counter(plan.backlog), plan.share_bytes, set(plan.backlog)
        groups = {one.members for one in plan.groups.values() if one.means is Means.NCCL}
        for one, nbytes, _, _ in (one for one in timed if worker in one.collective.group):
            if one.means is Means.NCCL:
                groups.add(one.group)
                continue
            size, rank = len(one.group), one.group.index(worker)
            ring = one.exchange, size, nbytes
            backlog |= {one.group[(rank + 1) % size]: ring_backlog(*ring, len(one.stretches))}
            peers.update((one.group[rank - 1], one.group[(rank + 1) % size]))
            share_bytes = max(share_bytes, ring_share_bytes(*ring, self._target.devices[worker]))
        return replace(
            plan,
            tensors={
                **plan.tensors,
                **{name: TensorType(one.shape, self._dtypes[name]) for name, one in held.items()},
            },
            portions={**plan.portions, **{n: held[n] for n in self._divided.intersection(held)}},
            backlog=backlog,
            share_bytes=share_bytes,
            nccl_bytes=self._link_bytes(worker, peers) + len(groups) * NCCL_GROUP_BYTES,
            trained=trained,
            measured=tuple(  # the holders of a portion take turns
                name
                for turn, name in enumerate(executable.trained)
                if any(group[-1 - turn % len(group)] == worker for group in self._groups[name])
            ),
            written=written,
        )

    def _link_bytes(self, worker: int, peers: Iterable[int]) -> int:
        """A link that only brings messages has a communicator too."""
        senders = (other for other, plan in self._plans.items() if worker in plan.backlog)
        routes = (self._target.network.route(worker, p) for p in {*itertools.chain(peers, senders)})
        return NCCL_LINK_BYTES * sum(route.rendezvous for route in routes)
