"""Play a schedule against the stage graph. This both validates it and predicts its timeline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from distrt.errors import PlanError
from distrt.plan import Action, Phase
from distrt.scheduler.schedules import Schedule

Task: TypeAlias = tuple[Phase, int]
"""One pass of one stage, for any micro-batch."""


@dataclass(frozen=True)
class Span:
    action: Action
    worker: int
    start: float
    end: float


def simulate(
    schedule: Schedule,
    needs: Mapping[Task, Sequence[Task]],
    seconds: Mapping[Task, float],
    microbatches: int,
) -> list[Span]:
    """When each action runs. `needs` lists every task, with those whose results it reads."""
    _check_complete(schedule, needs, microbatches)
    queues = [list(reversed(order)) for order in schedule.orders]
    clocks = [0.0] * len(queues)
    done: dict[Action, Span] = {}

    def awaited(action: Action) -> list[Action]:
        return [Action(*task, action.microbatch) for task in needs[action[:2]]]

    while any(queues):
        before = len(done)
        for worker, queue in enumerate(queues):
            while queue and all(other in done for other in awaited(queue[-1])):
                action = queue.pop()
                start = max([clocks[worker], *(done[other].end for other in awaited(action))])
                clocks[worker] = start + seconds[action[:2]]
                done[action] = Span(action, worker, start, clocks[worker])
        if len(done) == before:
            blockers = {
                worker: next(other for other in awaited(queue[-1]) if other not in done)
                for worker, queue in enumerate(queues)
                if queue
            }
            raise _deadlock(queues, blockers)
    return sorted(done.values(), key=lambda span: span.start)


def _check_complete(
    schedule: Schedule, needs: Mapping[Task, Sequence[Task]], microbatches: int
) -> None:
    given = Counter(action for order in schedule.orders for action in order)
    required = Counter(Action(*task, one) for task in needs for one in range(microbatches))
    for action in required - given:
        raise PlanError(f"the schedule leaves out {action}")
    for action in given - required:
        fault = "repeats" if action in required else "has no use for"
        raise PlanError(f"the schedule {fault} {action}")
    owners: dict[int, int] = {}
    for worker, order in enumerate(schedule.orders):
        for action in order:
            if owners.setdefault(action.stage, worker) != worker:
                raise PlanError(f"the schedule gives stage {action.stage} to two workers")


def _deadlock(queues: Sequence[Sequence[Action]], blockers: Mapping[int, Action]) -> PlanError:
    owners = {action: worker for worker, queue in enumerate(queues) for action in queue}
    path = [min(blockers)]
    while (following := owners[blockers[path[-1]]]) not in path:
        path.append(following)
    lines = (
        f"\n  worker {worker} is at {queues[worker][-1]}, and waits for {blockers[worker]}"
        for worker in path[path.index(following) :]
    )
    return PlanError(f"the schedule would never finish:{''.join(lines)}")
