"""Simulate a stage graph under its schedule, and make a plan for every worker from that."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distrt.buffers import Role, buffer_bytes
from distrt.executable import Executable, Feed, Instruction, PassInstruction, Span, WorkerPlan
from distrt.ir.division import divide
from distrt.ir.layout import Sharding, gradient_sharding
from distrt.ir.program import CONTEXT
from distrt.ir.types import TensorType
from distrt.schedule import Action, Phase, Schedule
from distrt.scheduler.choice import CallSpec, Choice, Target
from distrt.scheduler.cost import MESSAGE_SECONDS
from distrt.scheduler.lowering.lower import assign_prepared, assign_slots, lower, message_bytes
from distrt.scheduler.lowering.stages import StageGraph, compile_stages
from distrt.scheduler.passes import PassManager
from distrt.scheduler.schedules import Pass
from distrt.scheduler.search.estimate import around_passes
from distrt.scheduler.simulate import simulate
from distrt.transforms.autodiff import gradient_name
from distrt.transforms.microbatch import whole_name


@dataclass(frozen=True)
class Assembly:
    """A choice, compiled. It has no collectives yet, since those depend on other plans too."""

    spec: CallSpec
    choice: Choice
    target: Target
    graph: StageGraph
    executable: Executable
    after: Sequence[float]  # the seconds of each worker of a replica after its last collective


def assemble(passes: PassManager, choice: Choice, target: Target) -> Assembly:
    spec, placement = passes.spec, choice.placement
    count = choice.microbatches * placement.replicas
    graph, spans = compile_stages(passes, choice, target), passes.spans(count)
    microbatched, whole = passes.microbatched(count), _whole_arrays(passes, count, graph)
    before, after = _around_passes(spec, graph, choice, target)
    for worker, preparation in zip(graph.owners, graph.preparations, strict=True):
        before[worker] += sum(cost.seconds for _, cost in preparation)
    needs = {one: flow.needs for one, flow in graph.flows.items()}

    timeline: list[Span] = []
    plans: dict[int, WorkerPlan] = {}
    shares = [share for share in divide(len(spans), placement.replicas) if share]
    for number, share in enumerate(shares):
        first, schedule = number * placement.workers, _narrowed(choice.schedule, graph, len(share))
        played = simulate(schedule, needs, _durations(graph, choice, target, first), before)
        played = [span._replace(worker=first + span.worker) for span in played]
        timeline += played
        replica = _Replica(graph, schedule, first, spans[share.start : share.stop], whole)
        for worker, instructions in lower(played, graph.flows, target.network.rendezvous).items():
            parts = _parts(instructions, spec.pauses)
            plans[worker] = replica.plan_of(worker - first, parts, tuple(microbatched.chained))

    last = (len(shares) - 1) * placement.workers  # the replica with the batch's last rows
    executable = Executable(
        workers=plans,
        prologue=microbatched.prologue,
        outputs=passes.outputs(count),
        input_gradients=graph.input_gradients,
        feeds={worker: list(map(_fed, plan.parts)) for worker, plan in plans.items()},
        writers={
            statistic.name: last + worker
            for worker, stage in zip(graph.owners, graph.stages, strict=True)
            for statistic, _ in stage.forward.updates
        },
        trained=graph.trained,
        is_random=any(CONTEXT in one.operands for one in passes.program.operations),
        timeline=timeline,
    )
    return Assembly(spec, choice, target, graph, executable, after)


@dataclass(frozen=True)
class _Replica:
    """Its workers are numbered from `first` among all, and from 0 in the methods."""

    graph: StageGraph
    schedule: Schedule
    first: int
    spans: tuple[range, ...]
    whole: Mapping[str, tuple[TensorType, Sharding]]

    def plan_of(
        self, worker: int, parts: Sequence[tuple[PassInstruction, ...]], chained: tuple[str, ...]
    ) -> WorkerPlan:
        graph, sizes = self.graph, set(map(len, self.spans))
        code = {
            (stage, rows): one
            for (stage, rows), one in graph.code.items()
            if graph.owners[stage] == worker and rows in sizes
        }
        slots, slot_bytes = assign_slots(list(itertools.chain(*parts)), code)
        prepared, slot_bytes = assign_prepared(code, slot_bytes)
        passes = [ops for (_, stage), ops in graph.costs.items() if graph.owners[stage] == worker]
        passes += (graph.preparations[stage] for stage, _ in code)
        return WorkerPlan(
            parts=tuple(parts),
            tensors=_tensors_of(graph, worker),
            spans=self.spans,
            code=code,
            slots=slots,
            prepared=prepared,
            whole=self.whole,
            backlog=self._backlog(worker),
            slot_bytes=slot_bytes,
            scratch_bytes=max(one.scratch_bytes for one in code.values()),
            workspace_bytes=max((cost.workspace for ops in passes for _, cost in ops), default=0),
            chained=chained,
        )

    def _backlog(self, worker: int) -> Counter[int]:
        flows, owners = self.graph.flows, self.graph.owners
        backlog: Counter[int] = Counter()
        for (_, stage), flow in flows.items():
            for (_, reader), values in flow.sent.items() if owners[stage] == worker else ():
                earlier = min(stage, reader)
                # Only a backward pass of its own holds the earlier stage back.
                is_held_back = (Phase.BACKWARD, earlier) in flows
                count = self.schedule.in_flight[earlier] if is_held_back else len(self.spans)
                backlog[self.first + owners[reader]] += count * message_bytes(values)
        return backlog


def _narrowed(schedule: Schedule, graph: StageGraph, microbatches: int) -> Schedule:
    """Without the passes that the graph lacks, and the micro-batches that a replica lacks."""
    numbers = {stage: number for number, stage in enumerate(graph.used)}
    return Schedule(
        [
            Action(phase, numbers[stage], microbatch)
            for phase, stage, microbatch in order
            if (phase, numbers.get(stage)) in graph.flows and microbatch < microbatches
        ]
        for order in schedule.orders
    )


def _parts(
    instructions: Sequence[PassInstruction], pauses: bool
) -> list[tuple[PassInstruction, ...]]:
    if not pauses:
        return [tuple(instructions)]
    phases = Phase.FORWARD, Phase.BACKWARD
    return [tuple(one for one in instructions if one.action.phase is phase) for phase in phases]


def _tensors_of(graph: StageGraph, worker: int) -> dict[str, TensorType]:
    stages = (one for one, owner in zip(graph.stages, graph.owners, strict=True) if owner == worker)
    return {value.name: value.type for stage in stages for value in stage.forward.parameters}


def _around_passes(
    spec: CallSpec, graph: StageGraph, choice: Choice, target: Target
) -> tuple[list[float], list[float]]:
    """Each worker's seconds before its first pass, and at the very end."""
    placement, trained, pairs = choice.placement, set(graph.trained), []
    for worker, device in enumerate(placement.devices[: placement.workers]):
        kinds = (kind for name, kind in _tensors_of(graph, worker).items() if name in trained)
        gradients = sum(buffer_bytes(kind, Role.GRADIENT) for kind in kinds)
        pairs.append(around_passes(spec, target.costs, device, gradients))
    return [before for before, _ in pairs], [after for _, after in pairs]


def _durations(graph: StageGraph, choice: Choice, target: Target, first: int) -> dict[Pass, float]:
    """In the replica whose workers are numbered from `first`."""
    durations = {one: 1e-6 + sum(c.seconds for _, c in ops) for one, ops in graph.costs.items()}
    for sender, flow in graph.flows.items():
        for reader, values in flow.sent.items():
            ends = [first + graph.owners[stage] for _, stage in (sender, reader)]
            route = target.network.route(*ends)
            for one, worker in zip((sender, reader), ends, strict=True):
                speed = target.costs.link(choice.placement.devices[worker], route)
                durations[one] += MESSAGE_SECONDS + message_bytes(values) / speed
    return durations


def _whole_arrays(
    passes: PassManager, count: int, graph: StageGraph
) -> dict[str, tuple[TensorType, Sharding]]:
    """The full type and the sharding of all that the driver may send or get back."""
    program, microbatched, outputs = (
        passes.program,
        passes.microbatched(count),
        passes.outputs(count),
    )
    types = {value.name: value.type for value in program.inputs}
    types |= {whole_name(value): value.type for value in microbatched.prologue.outputs}
    types |= {outputs[value.name]: value.type for value in program.outputs}
    whole = {name: (kind, microbatched.shardings[name]) for name, kind in types.items()}
    seeds = {name: [gradient_name(name)] for name in outputs.values()}
    for name, terms in {**seeds, **graph.input_gradients}.items():
        sharding = gradient_sharding(microbatched.shardings[name])
        whole |= dict.fromkeys(terms, (types[name], sharding))
    return whole


def _fed(instructions: Sequence[Instruction]) -> frozenset[str]:
    return frozenset(name for one in instructions if isinstance(one, Feed) for name in one.names)
