"""Run the passes in order: from a full-batch program to a plan for every worker."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from distrt.config import Config
from distrt.errors import BatchCoupledError, PlanError
from distrt.ir.layout import Layout, gradient_layout
from distrt.ir.program import CONTEXT, Program, Value
from distrt.ir.types import BFLOAT16, FLOAT16, TensorType
from distrt.kernels.backend import aligned
from distrt.ops.reverse import influenced_by
from distrt.plan import Feed, Instruction, Phase, StageCode, WorkerPlan
from distrt.scheduler.cost import CPU_CORE, Speeds, seconds
from distrt.scheduler.cuts import follow_cuts, resolve_cuts
from distrt.scheduler.lower import Flow, assign_slots, lower, trace_flows
from distrt.scheduler.memory import lay_out
from distrt.scheduler.partition import partition
from distrt.scheduler.report import Plan, StageSummary
from distrt.scheduler.schedules import SCHEDULES, Schedule
from distrt.scheduler.simulate import Span, Task, simulate
from distrt.transforms.autodiff import Differentiated, differentiate, gradient_name
from distrt.transforms.cut import computing, cut
from distrt.transforms.fuse import fuse
from distrt.transforms.microbatch import Batching, Microbatched, divide, microbatch, whole_name
from distrt.transforms.precision import lower_precision
from distrt.transforms.recover import recover
from distrt.transforms.simplify import simplify

logger = logging.getLogger(__name__)

_MICROBATCHES_PER_STAGE = 4  # leaves at most a fifth of the time idle


@dataclass(frozen=True)
class Request:
    """One kind of call."""

    program: Program
    wanted: frozenset[str] = frozenset()  # parameters and inputs that get gradients
    seeded: frozenset[str] = frozenset()  # outputs whose gradients the driver supplies
    pauses: bool = False  # between the forward and the backward passes, as eager calls do
    unbatched: frozenset[str] = frozenset()  # inputs that are known to have no batch axis
    moments: int = 0  # arrays of optimizer state for each weight


@dataclass(frozen=True)
class Target:
    """The workers that a plan is for, and what earlier plans have fixed."""

    workers: int
    speeds: Speeds = CPU_CORE
    rendezvous: bool = False  # whether some link blocks until both ends arrive
    cuts: tuple[int, ...] | None = None
    holders: Mapping[str, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Compiled:
    """What the driver needs to make a call."""

    workers: Mapping[int, WorkerPlan]
    cuts: tuple[int, ...]
    prologue: Program
    outputs: Mapping[str, str]  # from the program's names to the collected ones
    input_gradients: Mapping[str, list[str]]  # the collected terms of each
    feeds: Mapping[int, Sequence[frozenset[str]]]  # by worker and part
    reads: Mapping[int, tuple[str, ...]]  # parameters, by worker
    writes: Mapping[int, tuple[str, ...]]  # state, by worker
    trained: tuple[str, ...]  # the parameters that get a gradient
    is_random: bool
    summary: Plan


def compile_call(request: Request, config: Config, target: Target) -> Compiled:
    cuts = target.cuts
    if cuts is None and config.cuts is not None:
        cuts = resolve_cuts(request.program, config.cuts)
    barriers = cuts if cuts and config.cuts else ()
    program = fuse(recover(simplify(request.program), barriers), barriers)
    if config.precision:
        program = lower_precision(program, FLOAT16 if config.precision == "float16" else BFLOAT16)
    batching, pieces = _split_batch(program, request, config, target.workers)
    largest = pieces[len(batching.spans[0])]
    cuts, starts = _choose_starts(largest.program, request, config, target, cuts, batching)
    ends = [*starts[1:], len(computing(largest.program))]
    workers = [w for w, (start, end) in enumerate(zip(starts, ends, strict=True)) if start < end]
    starts = [starts[worker] for worker in workers]

    outputs = {
        whole.name: piece.name
        for whole, piece in zip(program.outputs, largest.program.outputs, strict=True)
    }
    seeded = {outputs[name] for name in request.seeded}
    variants = {
        rows: differentiate(cut(piece.program, starts), request.wanted, seeded)
        for rows, piece in pieces.items()
    }
    stages = variants[len(batching.spans[0])]
    input_gradients: dict[str, list[str]] = {}
    for gradient, name in (pair for stage in stages for pair in stage.returned):
        if name in request.wanted:
            input_gradients.setdefault(name, []).append(gradient.name)
    flows = trace_flows(stages, {*outputs.values(), *itertools.chain(*input_gradients.values())})

    name = "gpipe" if request.pauses or not seeded else config.schedule.replace("auto", "1f1b")
    timeline = _play(name, stages, workers, flows, len(batching.spans), target.speeds)
    whole = _whole_arrays(program, largest, outputs, input_gradients)
    lists = lower(timeline, flows, target.rendezvous)
    plans = {
        worker: _worker_plan(
            lists[worker],
            {(index, rows): lay_out(variant[index]) for rows, variant in variants.items()},
            batching,
            request.pauses,
            whole,
            _backlog(index, workers, flows, len(batching.spans), name),
        )
        for index, worker in enumerate(workers)
    }
    by_worker = dict(zip(workers, stages, strict=True))
    return Compiled(
        workers=plans,
        cuts=cuts,
        prologue=largest.prologue,
        outputs=outputs,
        input_gradients=input_gradients,
        feeds={worker: [_fed(part) for part in plan.parts] for worker, plan in plans.items()},
        reads={w: tuple(v.name for v in s.forward.parameters) for w, s in by_worker.items()},
        writes={w: tuple(v.name for v, _ in s.forward.updates) for w, s in by_worker.items()},
        trained=tuple(dict.fromkeys(name for stage in stages for _, name in stage.terms)),
        is_random=any(CONTEXT in operation.operands for operation in program.operations),
        summary=_summarize(name, by_worker, plans, flows, timeline, request, target),
    )


def _split_batch(
    program: Program, request: Request, config: Config, workers: int
) -> tuple[Batching, dict[int, Microbatched]]:
    """The micro-batches, and the program for each of their at most two sizes."""
    rows = {
        value.name: value.type.shape[0]
        for value in program.inputs
        if value.type.ndim and value.name not in request.unbatched
    }
    batch = next(iter(rows.values()), 1)
    batched = frozenset(name for name, size in rows.items() if size == batch)

    def split_into(count: int) -> tuple[Batching, dict[int, Microbatched]]:
        spans = divide(batch, max(1, min(count, batch)))
        batching = Batching(spans, batched, config.batch_coupling == "per_microbatch")
        sizes = dict.fromkeys(map(len, spans))
        return batching, {n: microbatch(program, batching, n, request.wanted) for n in sizes}

    if config.microbatches != "auto":
        return split_into(config.microbatches)
    try:
        return split_into(_MICROBATCHES_PER_STAGE * workers if workers > 1 else 1)
    except BatchCoupledError as error:
        logger.warning("Using one micro-batch: %s", str(error).splitlines()[0])
        return split_into(1)


def _choose_starts(
    program: Program,
    request: Request,
    config: Config,
    target: Target,
    cuts: tuple[int, ...] | None,
    batching: Batching,
) -> tuple[tuple[int, ...], list[int]]:
    """The cuts as the user would give them, and as each worker's first position."""
    operations = computing(program)
    if cuts is not None:
        return cuts, follow_cuts(operations, cuts, target.holders)
    stages = min(target.workers, len(operations))
    if stages < target.workers and config.worker_count is not None:
        raise PlanError(
            f"cannot cut the program into {target.workers} stages: "
            f"after fusion it has room for at most {stages}"
        )
    sources = (v for v in (*program.inputs, *program.parameters) if v.name in request.wanted)
    active = influenced_by(operations, sources)
    starts = partition(program, active, stages, len(batching.spans), target.speeds)
    return tuple(operations[start].origin.index for start in starts[1:]), starts


def _play(
    name: str,
    stages: Sequence[Differentiated],
    workers: Sequence[int],
    flows: Mapping[Task, Flow],
    microbatches: int,
    speeds: Speeds,
) -> list[Span]:
    orders = dict(zip(workers, SCHEDULES[name](len(stages), microbatches).orders, strict=True))
    schedule = Schedule(
        tuple(  # frozen stages have no backward pass
            tuple(action for action in orders.get(worker, ()) if action[:2] in flows)
            for worker in range(max(workers) + 1)
        )
    )
    durations = {}
    for (phase, index), flow in flows.items():
        program = stages[index].forward if phase is Phase.FORWARD else stages[index].backward
        operations = program.operations if program else ()
        work = sum(seconds(operation, speeds) for operation in operations)
        durations[phase, index] = speeds.call + work + _sent_bytes(flow) / speeds.link
    return simulate(schedule, {task: f.needs for task, f in flows.items()}, durations, microbatches)


def _whole_arrays(
    program: Program,
    pieces: Microbatched,
    outputs: Mapping[str, str],
    input_gradients: Mapping[str, Sequence[str]],
) -> dict[str, tuple[TensorType, Layout]]:
    """The full type and the layout of all that the driver may send or get back."""
    types = {value.name: value.type for value in program.inputs}
    types |= {whole_name(value): value.type for value in pieces.prologue.outputs}
    types |= {outputs[value.name]: value.type for value in program.outputs}
    whole = {name: (kind, pieces.layouts[name]) for name, kind in types.items()}
    gradients = {**{name: [gradient_name(name)] for name in outputs.values()}, **input_gradients}
    for name, terms in gradients.items():
        whole |= dict.fromkeys(terms, (types[name], gradient_layout(pieces.layouts[name])))
    return whole


def _worker_plan(
    instructions: Sequence[Instruction],
    code: Mapping[tuple[int, int], StageCode],
    batching: Batching,
    pauses: bool,
    whole: Mapping[str, tuple[TensorType, Layout]],
    backlog: Mapping[int, int],
) -> WorkerPlan:
    parts = [tuple(instructions)]
    if pauses:
        parts = [tuple(one for one in instructions if one.action.phase is p) for p in Phase]
    sizes: dict[int, int] = {}
    for (stage, _), variant in code.items():
        sizes[stage] = max(sizes.get(stage, 0), variant.slot_bytes)
    slots, slot_bytes = assign_slots(list(itertools.chain(*parts)), sizes)
    scratch_bytes = max(variant.scratch_bytes for variant in code.values())
    return WorkerPlan(
        batching.spans, code, tuple(parts), slots, slot_bytes, scratch_bytes, whole, backlog
    )


def _backlog(
    stage: int, workers: Sequence[int], flows: Mapping[Task, Flow], microbatches: int, name: str
) -> dict[int, int]:
    in_flight = microbatches if name == "gpipe" else min(microbatches, len(workers))
    backlog: Counter[int] = Counter()
    for phase in Phase:
        for (_, reader), values in flows.get((phase, stage), Flow()).sent.items():
            backlog[workers[reader]] += in_flight * _message_bytes(values)
    return dict(backlog)


def _message_bytes(values: Sequence[Value]) -> int:
    return sum(aligned(value.type.nbytes) for value in values)


def _sent_bytes(flow: Flow) -> int:
    return sum(map(_message_bytes, flow.sent.values()))


def _fed(instructions: Sequence[Instruction]) -> frozenset[str]:
    return frozenset(name for one in instructions if isinstance(one, Feed) for name in one.names)


def _summarize(
    schedule: str,
    stages: Mapping[int, Differentiated],
    plans: Mapping[int, WorkerPlan],
    flows: Mapping[Task, Flow],
    timeline: Sequence[Span],
    request: Request,
    target: Target,
) -> Plan:
    microbatches = len(next(iter(plans.values())).spans)
    summaries, peaks = [], [0] * target.workers
    for index, (worker, stage) in enumerate(stages.items()):
        operations, parameters = computing(stage.forward), stage.forward.parameters
        trained = {name for _, name in stage.terms}
        peaks[worker] = (
            plans[worker].slot_bytes
            + plans[worker].scratch_bytes
            + sum(plans[worker].backlog.values())
            + sum(
                v.type.nbytes * (2 + request.moments if v.name in trained else 1)
                for v in parameters
            )
        )
        sent = sum(_sent_bytes(flow) for task, flow in flows.items() if task[1] == index)
        summaries.append(
            StageSummary(
                worker=worker,
                first=operations[0].origin.index,
                last=operations[-1].origin.index,
                begins_at=operations[0].origin.path or operations[0].describe(),
                parameters=tuple(value.name for value in parameters),
                parameter_count=sum(value.type.size for value in parameters),
                seconds=sum(span.end - span.start for span in timeline if span.worker == worker),
                sent_bytes=microbatches * sent,
            )
        )
    predicted = max(span.end for span in timeline)
    return Plan(tuple(summaries), microbatches, schedule, predicted, tuple(peaks))
