"""Add the instructions that keep copies equal: of tied weights, replicas and statistics."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

from distrt.buffers import Role, buffer_bytes
from distrt.chunks import chunks
from distrt.executable import (
    AllReduce,
    Broadcast,
    Collective,
    Contribute,
    Executable,
    Instruction,
    Region,
    Run,
    WorkerPlan,
)
from distrt.ir.types import TensorType
from distrt.scheduler.choice import Target

_BUCKET_BYTES = 1 << 23  # tensors are exchanged together, up to this size
_MOST_ELEMENTS = 1 << 22  # a larger one goes in pieces, so that no link or sum holds a whole copy
_FIRST_MESSAGE = 1 << 40  # past every message between stages


def holders_in(executable: Executable) -> dict[str, tuple[int, ...]]:
    """The workers that read each tensor."""
    holders: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for worker in sorted(executable.workers):
        for name in executable.workers[worker].tensors:
            holders[name] += (worker,)
    return dict(holders)


def with_collectives(
    executable: Executable, holders: Mapping[str, Sequence[int]], target: Target
) -> Executable:
    """`holders` may include workers that have a copy only for the sake of other plans."""
    types = {name: t for plan in executable.workers.values() for name, t in plan.tensors.items()}
    messages = itertools.count(_FIRST_MESSAGE)

    def pieces(name: str, order: tuple[int, ...]) -> Iterator[Collective]:
        elements = range(types[name].size)
        step = _MOST_ELEMENTS if len(order) > 1 else len(elements) + 1
        for start in range(0, len(elements) or 1, step):
            yield Collective(name, order, next(messages), elements[start : start + step])

    gradients: list[Collective] = []
    statistics: list[Collective] = []
    for turn, name in enumerate(executable.trained):
        first = turn % len(holders[name])  # they take turns at adding, and at measuring
        order = *holders[name][first:], *holders[name][:first]
        gradients += pieces(name, order)
    for name, writer in executable.writers.items():
        order = writer, *(worker for worker in holders[name] if worker != writer)
        statistics += pieces(name, order)
    lowering = _Lowering(gradients, statistics, types, target)
    idle = WorkerPlan(((),) * len(next(iter(executable.workers.values())).parts), {})
    involved = (worker for one in (*gradients, *statistics) for worker in one.holders)
    plans = {
        worker: lowering.plan_of(worker, executable.workers.get(worker, idle))
        for worker in sorted({*executable.workers, *involved})
    }
    return replace(executable, workers=plans)


class _Lowering:
    """Every worker takes the buckets in one order, so that none waits for another in a circle."""

    def __init__(
        self,
        gradients: Sequence[Collective],
        statistics: Sequence[Collective],
        types: Mapping[str, TensorType],
        target: Target,
    ) -> None:
        self._gradients, self._statistics = gradients, statistics
        self._types, self._target = types, target
        self._reduced, self._broadcast = self._buckets(gradients), self._buckets(statistics)

    def plan_of(self, worker: int, plan: WorkerPlan) -> WorkerPlan:
        gradients, statistics = _held(worker, self._gradients), _held(worker, self._statistics)
        reduced = list(filter(None, (_held(worker, bucket) for bucket in self._reduced)))
        broadcast = list(filter(None, (_held(worker, bucket) for bucket in self._broadcast)))
        parts = [list(part) for part in plan.parts]
        parts[-1], early = _with_early_terms(plan, self._gaining_by_overlap(worker, gradients))
        parts[0] += map(Broadcast, broadcast)
        for bucket in reduced:
            late = tuple(one for one in bucket if one.holders[0] != worker and one not in early)
            parts[-1] += [Contribute(late), AllReduce(bucket)] if late else [AllReduce(bucket)]
        terms = (one for bucket in reduced for one in bucket if one.holders[0] == worker)
        return replace(
            plan,
            parts=tuple(map(tuple, parts)),
            tensors={
                **plan.tensors,
                **{one.name: self._types[one.name] for one in (*gradients, *statistics)},
            },
            backlog=Counter(plan.backlog) | self._backlog(worker, [*reduced, *broadcast]),
            workspace_bytes=max([plan.workspace_bytes, *map(self._nbytes, terms)]),
            trained=_names(gradients),
            measured=_names(one for one in gradients if one.holders[0] == worker),
            written=_names(statistics),
        )

    def _buckets(self, collectives: Iterable[Collective]) -> list[list[Collective]]:
        """Where both ends of a link must meet, each has one tensor."""
        shared = (one for one in collectives if len(one.holders) > 1)
        return list(chunks(shared, self._nbytes, -1 if self._target.rendezvous else _BUCKET_BYTES))

    def _gaining_by_overlap(self, worker: int, gradients: Iterable[Collective]) -> list[Collective]:
        """Only a link with a thread of its own carries a term while its sender computes."""
        links = frozenset() if self._target.rendezvous else self._target.background_links
        return [one for one in gradients if (worker, one.holders[0]) in links]

    def _backlog(self, worker: int, buckets: Iterable[Sequence[Collective]]) -> Counter[int]:
        most: Counter[int] = Counter()
        for bucket in buckets:
            sent: Counter[int] = Counter()
            for one in bucket:
                for peer in one.holders[1:] if one.holders[0] == worker else one.holders[:1]:
                    sent[peer] += self._nbytes(one)
            most |= sent
        return most

    def _nbytes(self, collective: Collective) -> int:
        piece = self._types[collective.name].with_shape([len(collective.elements)])
        return buffer_bytes(piece, Role.GRADIENT)


def _names(collectives: Iterable[Collective]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one.name for one in collectives))


def _held(worker: int, collectives: Iterable[Collective]) -> tuple[Collective, ...]:
    return tuple(one for one in collectives if worker in one.holders)


def _with_early_terms(
    plan: WorkerPlan, wanted: Sequence[Collective]
) -> tuple[list[Instruction], Set[Collective]]:
    """The last part, with each term sent as soon as it is whole; and the terms so sent."""
    instructions = plan.parts[-1]
    ends = dict(_term_ends(plan)) if wanted else {}
    sends: dict[int, dict[int, list[Collective]]] = defaultdict(dict)  # by instruction and op
    for one in wanted:
        if one.name in ends:
            position, stop = ends[one.name]
            sends[position].setdefault(stop, []).append(one)
    result: list[Instruction] = []
    for position, instruction in enumerate(instructions):
        for stop, pieces in sorted(sends[position].items()):
            assert isinstance(instruction, Run)
            result += [replace(instruction, stop=stop), Contribute(tuple(pieces))]
            instruction = replace(instruction, start=stop)
        result.append(instruction)
    return result, {one for one in wanted if one.name in ends}


def _term_ends(plan: WorkerPlan) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each addition to a gradient in the last part: its instruction, and where it ends in that."""
    for position, one in enumerate(plan.parts[-1]):
        if isinstance(one, Run):
            phase, stage, microbatch = one.action
            code = plan.code[stage, len(plan.spans[microbatch])]
            for stop, operation in enumerate(code.operations[phase], 1):
                place = code.places[operation.results[0].name]
                if place.region is Region.GRADIENT:
                    yield str(place.key), (position, stop)
