"""Turn a simulated schedule into one instruction list per worker."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from distrt.executable import Collect, Feed, PassInstruction, Receive, Run, Send, Span, StageCode
from distrt.ir.program import Value
from distrt.ir.types import TensorType
from distrt.kernels.backend import aligned
from distrt.schedule import Action, Phase
from distrt.scheduler.schedules import Pass
from distrt.transforms.autodiff import Differentiated


@dataclass
class Flow:
    """What enters and leaves one pass."""

    fed: list[Value] = field(default_factory=list)
    collected: list[Value] = field(default_factory=list)
    sent: dict[Pass, list[Value]] = field(default_factory=lambda: defaultdict(list))
    needs: list[Pass] = field(default_factory=list)


def trace_flows(
    stages: Sequence[Differentiated], codes: Sequence[StageCode], collected: Set[str]
) -> dict[Pass, Flow]:
    """The stage graph. What no stage makes is fed by the driver."""
    programs = {(Phase.FORWARD, index): stage.forward for index, stage in enumerate(stages)}
    programs |= {(Phase.BACKWARD, i): s.backward for i, s in enumerate(stages) if s.backward}
    flows = {task: Flow() for task in programs}
    makers = {value: task for task, program in programs.items() for value in program.outputs}
    received: dict[Pass, set[Value]] = {}
    for task, program in programs.items():
        flow, forward = flows[task], stages[task[1]].forward
        at_hand = {*forward.inputs, *forward.outputs} if task[0] is Phase.BACKWARD else set()
        if task[0] is Phase.BACKWARD:
            flow.needs.append((Phase.FORWARD, task[1]))
        wanted = [value for value in program.inputs if value not in at_hand]
        # Stages name their private values alike, but never put those out to one another.
        senders = {value: makers[value] for value in wanted if makers.get(value, task) != task}
        flow.fed += [value for value in wanted if value not in senders]
        for value, sender in _relayed(senders, received).items():
            flows[sender].sent[task].append(value)
            if sender not in flow.needs:
                flow.needs.append(sender)
        received[task] = set(senders) if task[0] is Phase.FORWARD else set()
        made = {value for operation in program.operations for value in operation.results}
        flow.collected += [v for v in program.outputs if v.name in collected and v in made]
    for index, code in enumerate(codes):
        if Phase.WEIGHT in code.operations:
            flows[Phase.WEIGHT, index] = Flow(needs=[(Phase.BACKWARD, index)])
    return flows


def _relayed(
    senders: Mapping[Value, Pass], received: Mapping[Pass, Set[Value]]
) -> dict[Value, Pass]:
    """Each value comes from the latest of these senders that has it.

    Otherwise the maker of a mask that all stages read would need a link to each of them.
    """
    earlier = sorted(set(senders.values()) & received.keys(), key=lambda one: -one[1])
    return {
        value: next((one for one in earlier if value in received[one]), maker)
        for value, maker in senders.items()
    }


def message_bytes(values: Sequence[Value]) -> int:
    return sum(aligned(value.type.nbytes) for value in values)


def lower(
    timeline: Sequence[Span], flows: Mapping[Pass, Flow], rendezvous: bool = False
) -> dict[int, list[PassInstruction]]:
    """Each worker's instructions.

    A message is normally received just before it is needed. Links such as NCCL's instead block
    until both ends arrive; with `rendezvous`, both ends take their order from one global list,
    which cannot deadlock.
    """
    workers = {span.action.stage: span.worker for span in timeline}
    starts = {span.action: span.start for span in timeline}
    lanes: dict[int, list[Span]] = defaultdict(list)
    for span in timeline:
        lanes[span.worker].append(span)
    messages = itertools.count()
    events: list[tuple[float, int, int, PassInstruction]] = []  # time, order at that time, worker
    for span in timeline:
        action, flow = span.action, flows[span.action[:2]]
        if flow.fed:
            events.append((span.start, 2, span.worker, Feed(action, _names(flow.fed))))
        events.append((span.start, 2, span.worker, Run(action)))
        for task, values in flow.sent.items():
            reader, names, number = Action(*task, action.microbatch), _names(values), next(messages)
            peer = workers[reader.stage]
            departure = span.end
            if rendezvous and reader.phase is Phase.FORWARD:  # its arrival takes a whole slot
                departure = _last_pause(lanes[span.worker], starts[reader])
            events.append((departure, 0, span.worker, Send(action, names, peer, number)))
            arrival = (departure, 0) if rendezvous else (starts[reader], 1)
            events.append((*arrival, peer, Receive(reader, names, span.worker, number)))
        if flow.collected:
            events.append((span.end, 0, span.worker, Collect(action, _names(flow.collected))))
    lists: dict[int, list[PassInstruction]] = defaultdict(list)
    for _, _, worker, instruction in sorted(events, key=lambda event: event[:2]):
        lists[worker].append(instruction)
    return dict(lists)


def _last_pause(lane: Sequence[Span], time: float) -> float:
    """The latest moment up to `time` at which this worker is in no pass."""
    latest = lane[bisect.bisect_left(lane, time, key=lambda span: span.start) - 1]
    return latest.start if latest.end > time else time


def assign_slots(
    instructions: Sequence[PassInstruction], code: Mapping[tuple[int, int], StageCode]
) -> tuple[dict[tuple[int, int], int], int]:
    """The offset of each stage and micro-batch, and the bytes of all slots."""
    sizes: dict[int, int] = defaultdict(int)
    for (stage, _), variant in code.items():
        sizes[stage] = max(sizes[stage], variant.slot_bytes)
    last = {one.action[1:]: position for position, one in enumerate(instructions)}
    offsets: dict[tuple[int, int], int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    total = 0
    for position, instruction in enumerate(instructions):
        key, stage = instruction.action[1:], instruction.action.stage
        if key not in offsets:
            if not free[stage]:
                free[stage].append(total)
                total += sizes[stage]
            offsets[key] = free[stage].pop()
        if last[key] == position:
            free[stage].append(offsets[key])
    return offsets, total


def assign_prepared(
    code: Mapping[tuple[int, int], StageCode], start: int
) -> tuple[dict[tuple[int, int], int], int]:
    """The offset of each code's prepared values, from `start` on, and where they end.

    Micro-batches of two sizes share them if they would make the same.
    """
    offsets: dict[tuple[int, int], int] = {}
    for key, one in code.items():
        twins = (k for k in offsets if k[0] == key[0] and _recipe(code[k]) == _recipe(one))
        if twin := next(twins, None):
            offsets[key] = offsets[twin]
        else:
            offsets[key], start = start, start + one.prepared_bytes
    return offsets, start


def assign_cache(arrays: Mapping[str, TensorType]) -> dict[str, range]:
    """One after another, so that steps of every size agree."""
    ends = itertools.accumulate((aligned(kind.nbytes) for kind in arrays.values()), initial=0)
    return dict(zip(arrays, itertools.starmap(range, itertools.pairwise(ends)), strict=True))


def _recipe(code: StageCode) -> list[object]:
    steps = [
        (one.op, [code.places[value.name] for value in (*one.operands, *one.results)])
        for one in code.preparation
    ]
    read = {place.key for _, places in steps for place in places}
    return [*steps, *((o.op, o.results) for o in code.constants if o.results[0].name in read)]


def _names(values: Sequence[Value]) -> tuple[str, ...]:
    return tuple(value.name for value in values)
