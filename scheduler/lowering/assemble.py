"""Compile a choice into a plan for every worker."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distrt.executable import Feed, Instruction, Span, StageCode, WorkerPlan
from distrt.ir.layout import Sharding, gradient_sharding
from distrt.ir.program import CONTEXT, Operation, Program
from distrt.ir.types import TensorType
from distrt.schedule import Action, Phase, Schedule
from distrt.scheduler.choice import Choice, Target
from distrt.scheduler.cost import MESSAGE_SECONDS, Cost, probe_of
from distrt.scheduler.cuts import follow_cuts
from distrt.scheduler.lowering.lower import assign_slots, lower, message_bytes, trace_flows
from distrt.scheduler.memory import lay_out
from distrt.scheduler.passes import PassManager
from distrt.scheduler.schedules import Pass
from distrt.scheduler.search.estimate import around_passes
from distrt.scheduler.simulate import simulate
from distrt.transforms.autodiff import Differentiated, gradient_name
from distrt.transforms.cut import computing
from distrt.transforms.microbatch import divide, whole_name


@dataclass(frozen=True, eq=False)
class Executable:
    """What the driver needs to make a call. Workers are numbered across replicas."""

    workers: Mapping[int, WorkerPlan]
    prologue: Program
    outputs: Mapping[str, str]  # from the program's names to the collected ones
    input_gradients: Mapping[str, list[str]]  # the collected terms of each
    feeds: Mapping[int, Sequence[frozenset[str]]]  # by worker and part
    reads: Mapping[int, tuple[str, ...]]  # parameters, by worker
    writers: Mapping[str, int]  # the worker whose update of each piece of state counts
    trained: tuple[str, ...]  # the parameters that get a gradient
    is_random: bool


class Assembly:
    """A later program may leave some of the layout's stages empty; the rest are numbered anew."""

    def __init__(self, pieces: PassManager, choice: Choice, target: Target) -> None:
        self.pieces, self.choice, self.target = pieces, choice, target
        self._count = choice.microbatches * choice.placement.replicas
        self._spans = pieces.spans(self._count)
        operations = computing(pieces.microbatched(self._count).program)
        starts = follow_cuts(operations, choice.placement.cuts, target.readers)
        bounds = enumerate(itertools.pairwise([*starts, len(operations)]))
        self.used = [index for index, (start, end) in bounds if start < end]
        self.owners = [choice.placement.owners[index] for index in self.used]
        variants = {
            rows: self._stages(rows, [starts[index] for index in self.used])
            for rows in dict.fromkeys(map(len, self._spans))
        }
        self.stages = variants[len(self._spans[0])]
        self._code = {
            (index, rows): lay_out(stage, choice.schedule.splits_backward)
            for rows, stages in variants.items()
            for index, stage in enumerate(stages)
        }
        self._outputs = pieces.outputs(self._count)
        self._input_gradients: dict[str, list[str]] = {}
        for gradient, name in (pair for stage in self.stages for pair in stage.returned):
            if name in pieces.spec.wanted:
                self._input_gradients.setdefault(name, []).append(gradient.name)
        collected = {*self._outputs.values(), *itertools.chain(*self._input_gradients.values())}
        largest = [self._code[index, len(self._spans[0])] for index in range(len(self.stages))]
        self.flows = trace_flows(self.stages, largest, collected)
        self.trained = tuple(dict.fromkeys(n for stage in self.stages for _, n in stage.terms))
        self.held: dict[int, dict[str, TensorType]] = defaultdict(dict)  # within a replica
        for worker, stage in zip(self.owners, self.stages, strict=True):
            self.held[worker].update((value.name, value.type) for value in stage.forward.parameters)
        self.costs = self._cost(largest)
        self._before, self.after = self._around_passes()
        self.timeline: list[Span] = []
        self.plans: dict[int, WorkerPlan] = {}
        for replica, share in enumerate(divide(len(self._spans), choice.placement.replicas)):
            if share:
                self._lower(
                    replica * choice.placement.workers, self._spans[share.start : share.stop]
                )

    def compiled(self) -> Executable:
        width = self.choice.placement.workers
        last = max(self.plans) // width * width  # the replica with the batch's last rows
        return Executable(
            workers=self.plans,
            prologue=self.pieces.microbatched(self._count).prologue,
            outputs=self._outputs,
            input_gradients=self._input_gradients,
            feeds={w: list(map(_fed, plan.parts)) for w, plan in self.plans.items()},
            reads={worker: tuple(self.held[worker % width]) for worker in self.plans},
            writers={
                state.name: last + worker
                for worker, stage in zip(self.owners, self.stages, strict=True)
                for state, _ in stage.forward.updates
            },
            trained=self.trained,
            is_random=any(CONTEXT in one.operands for one in self.pieces.program.operations),
        )

    def gradient_bytes(self, worker: int) -> tuple[int, int]:
        """Of all the gradients of a replica's worker, and of those that it shares."""
        trained, holders = set(self.trained), Counter(itertools.chain(*self.held.values()))
        sizes = {name: kind.nbytes for name, kind in self.held[worker].items() if name in trained}
        is_replicated = self.choice.placement.replicas > 1
        return sum(sizes.values()), sum(
            n for k, n in sizes.items() if is_replicated or holders[k] > 1
        )

    def _stages(self, rows: int, starts: Sequence[int]) -> list[Differentiated]:
        recomputed = [self.choice.recompute[index] for index in self.used]
        return self.pieces.stages(self._count, starts, recomputed, rows)

    def _cost(self, codes: Sequence[StageCode]) -> dict[Pass, list[tuple[Operation, Cost]]]:
        costs: dict[Pass, list[tuple[Operation, Cost]]] = {one: [] for one in self.flows}
        devices = [self.choice.placement.devices[worker] for worker in self.owners]
        for device in dict.fromkeys(devices):  # all at once, since measuring is done in batches
            found = [
                ((phase, stage), operation)
                for phase, stage in self.flows
                if devices[stage] == device
                for operation in codes[stage].operations[phase]
            ]
            probes = [probe_of(operation, codes[one[1]]) for one, operation in found]
            for (one, operation), cost in zip(
                found, self.target.costs.of(device, probes), strict=True
            ):
                costs[one].append((operation, cost))
        return costs

    def _around_passes(self) -> tuple[list[float], list[float]]:
        placement, spec, costs = self.choice.placement, self.pieces.spec, self.target.costs
        pairs = [
            around_passes(spec, costs, placement.devices[worker], *self.gradient_bytes(worker))
            for worker in range(placement.workers)
        ]
        return [before for before, _ in pairs], [after for _, after in pairs]

    def _durations(self) -> dict[Pass, float]:
        durations = {one: 1e-6 + sum(c.seconds for _, c in ops) for one, ops in self.costs.items()}
        for sender, flow in self.flows.items():
            for reader, values in flow.sent.items():
                for end in (sender, reader):
                    speeds = self.target.costs.speeds(
                        self.choice.placement.devices[self.owners[end[1]]]
                    )
                    durations[end] += MESSAGE_SECONDS + message_bytes(values) / speeds.link
        return durations

    def _lower(self, first: int, spans: tuple[range, ...]) -> None:
        """Make the plans of one replica, whose workers are numbered from `first`."""
        numbers = {stage: number for number, stage in enumerate(self.used)}
        schedule = Schedule(
            [
                Action(phase, numbers[stage], microbatch)
                for phase, stage, microbatch in order
                if (phase, numbers.get(stage)) in self.flows and microbatch < len(spans)
            ]
            for order in self.choice.schedule.orders
        )
        needs = {one: flow.needs for one, flow in self.flows.items()}
        played = simulate(schedule, needs, self._durations(), self._before)
        timeline = [span._replace(worker=first + span.worker) for span in played]
        self.timeline += timeline
        whole, sizes = self._whole_arrays(), set(map(len, spans))
        for worker, instructions in lower(timeline, self.flows, self.target.rendezvous).items():
            code = {
                (stage, rows): one
                for (stage, rows), one in self._code.items()
                if self.owners[stage] == worker - first and rows in sizes
            }
            backlog = self._backlog(worker - first, schedule, len(spans))
            parts = [tuple(instructions)]
            if self.pieces.spec.pauses:
                phases = (Phase.FORWARD, Phase.BACKWARD)
                parts = [
                    tuple(one for one in instructions if one.action.phase is p) for p in phases
                ]
            slots, slot_bytes = assign_slots(list(itertools.chain(*parts)), code)
            self.plans[worker] = WorkerPlan(
                spans=spans,
                code=code,
                parts=tuple(parts),
                slots=slots,
                slot_bytes=slot_bytes,
                scratch_bytes=max(one.scratch_bytes for one in code.values()),
                workspace_bytes=max(
                    (
                        c.workspace
                        for one, ops in self.costs.items()
                        for _, c in ops
                        if self.owners[one[1]] == worker - first
                    ),
                    default=0,
                ),
                whole=whole,
                backlog={first + peer: nbytes for peer, nbytes in backlog.items()},
            )

    def _backlog(self, worker: int, schedule: Schedule, microbatches: int) -> Counter[int]:
        backlog: Counter[int] = Counter()
        for (_, stage), flow in self.flows.items():
            for (_, reader), values in flow.sent.items() if self.owners[stage] == worker else ():
                earlier = min(stage, reader)
                # Only a backward pass of its own holds the earlier stage back.
                is_held_back = (Phase.BACKWARD, earlier) in self.flows
                count = schedule.in_flight[earlier] if is_held_back else microbatches
                backlog[self.owners[reader]] += count * message_bytes(values)
        return backlog

    def _whole_arrays(self) -> dict[str, tuple[TensorType, Sharding]]:
        """The full type and the layout of all that the driver may send or get back."""
        program, piece = self.pieces.program, self.pieces.microbatched(self._count)
        types = {value.name: value.type for value in program.inputs}
        types |= {whole_name(value): value.type for value in piece.prologue.outputs}
        types |= {self._outputs[value.name]: value.type for value in program.outputs}
        whole = {name: (kind, piece.shardings[name]) for name, kind in types.items()}
        seeds = {name: [gradient_name(name)] for name in self._outputs.values()}
        for name, terms in (seeds | self._input_gradients).items():
            whole |= dict.fromkeys(terms, (types[name], gradient_sharding(piece.shardings[name])))
        return whole


def _fed(instructions: Sequence[Instruction]) -> frozenset[str]:
    return frozenset(name for one in instructions if isinstance(one, Feed) for name in one.names)
