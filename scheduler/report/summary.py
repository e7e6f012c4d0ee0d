"""Say what an assembled plan will do and need."""

from collections import Counter

from distrt.config import Config
from distrt.executable import TIE_GROUP_BYTES
from distrt.scheduler.cost import CALL_SECONDS
from distrt.scheduler.lowering.assemble import Assembly
from distrt.scheduler.lowering.lower import message_bytes
from distrt.scheduler.report.plan import Plan, StageSummary
from distrt.transforms.cut import computing

_COSTLIEST = 10


def summarize(assembly: Assembly, config: Config) -> Plan:
    choice, placement, target = assembly.choice, assembly.choice.placement, assembly.target
    microbatches = len(assembly.plans[min(assembly.plans)].spans)
    seconds: Counter[str] = Counter()
    for operation, cost in (pair for pairs in assembly.costs.values() for pair in pairs):
        seconds[operation.describe()] += cost.seconds * microbatches  # type: ignore[assignment]
    ends = (
        span.end + assembly.after[span.worker % placement.workers] for span in assembly.timeline
    )
    used, seats = len(placement.devices), len(target.devices)
    fewer = f"{used} of the {seats} workers {'is' if used == 1 else 'are'} faster than all would be"
    return Plan(
        stage_summaries=tuple(_stage(assembly, i, microbatches) for i in range(len(assembly.used))),
        microbatches=microbatches,
        schedule=choice.name,
        replicas=placement.replicas,
        predicted_seconds=max(ends) + CALL_SECONDS,
        is_measured=target.costs.is_measured,
        peak_bytes=tuple(_peak_bytes(assembly, worker) for worker in range(seats)),
        costliest=tuple(seconds.most_common(_COSTLIEST)),
        config=_repeating(assembly, config),
        _spans=tuple(assembly.timeline),
        notes=(fewer,) * (used < seats),
    )


def _stage(assembly: Assembly, index: int, microbatches: int) -> StageSummary:
    forward, worker = assembly.stages[index].forward, assembly.owners[index]
    operations = computing(forward)
    flows = [flow for (_, stage), flow in assembly.flows.items() if stage == index]
    spans = [one for one in assembly.timeline if (one.action.stage, one.worker) == (index, worker)]
    return StageSummary(
        worker=worker,
        first=operations[0].origin.index,
        last=operations[-1].origin.index,
        begins_at=operations[0].origin.path or operations[0].describe(),
        parameters=tuple(value.name for value in forward.parameters),
        parameter_count=sum(value.type.size for value in forward.parameters),
        seconds=sum(span.end - span.start for span in spans),
        sent_bytes=microbatches * sum(message_bytes(v) for f in flows for v in f.sent.values()),
        recompute=assembly.choice.recompute[assembly.used[index]],
    )


def _peak_bytes(assembly: Assembly, worker: int) -> int:
    if worker not in assembly.plans:
        return 0
    plan, own = assembly.plans[worker], worker % assembly.choice.placement.workers
    gradients, shared = assembly.gradient_bytes(own)
    passes = [one for one in assembly.flows if assembly.owners[one[1]] == own]
    collected = {value.name for one in passes for value in assembly.flows[one].collected}
    largest = max((kind.nbytes for kind in assembly.held[own].values()), default=0)
    return (
        sum(kind.nbytes for kind in assembly.held[own].values())
        + gradients * (1 + assembly.pieces.spec.moments)
        + min(shared, max(largest, TIE_GROUP_BYTES))
        + min(shared, largest)
        + plan.slot_bytes
        + plan.scratch_bytes
        + sum(plan.backlog.values())
        + sum(one.results[0].type.nbytes for code in plan.code.values() for one in code.constants)
        + sum(plan.whole[name][0].nbytes for name in collected)
        + plan.workspace_bytes
    )


def _repeating(assembly: Assembly, config: Config) -> Config:
    choice, placement = assembly.choice, assembly.choice.placement
    is_named = assembly.pieces.spec.is_scheduled and choice.name != "custom"
    threads = [device.threads for device in placement.devices[: placement.workers]]
    return config.replace(
        stages=len(placement.owners),
        workers=placement.workers,
        cuts=placement.cuts,
        replicas=placement.replicas,
        microbatches="auto" if choice.name == "custom" else choice.microbatches,
        schedule=choice.name if is_named else config.schedule,
        recompute=choice.recompute,
        threads=threads if assembly.target.cores else config.threads,
    )
