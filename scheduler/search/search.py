"""Search for the fastest way to run a call. Whatever the user set is held fixed."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distrt.config import Config
from distrt.errors import BatchCoupledError, PlanError
from distrt.schedule import Schedule
from distrt.scheduler.choice import Choice, Placement, Target
from distrt.scheduler.cost import Device
from distrt.scheduler.passes import PassManager
from distrt.scheduler.schedules import SCHEDULES, fill_drain
from distrt.scheduler.search.estimate import Estimate, Estimator
from distrt.scheduler.search.op_costs import OpCosts, origins

logger = logging.getLogger(__name__)

_MOST_MICROBATCHES = 256
_WORTH_IT = 0.98  # a later, more intricate option must beat this share of the best time
# Cores vary from moment to moment. A worker's threads even that out, but workers wait for the
# slower, which the simulator does not see.
_WAITING = 1.1


class Search:
    def __init__(
        self, passes: PassManager, config: Config, target: Target, cuts: tuple[int, ...] | None
    ) -> None:
        self._passes, self._config, self._target, self._cuts = passes, config, target, cuts
        self._spec = passes.spec
        self._op_costs: dict[int, OpCosts] = {}
        self._most_stages = len(origins(passes.program))
        self._most_pieces = self._spec.batch

    def obvious(self) -> Choice | None:
        """A choice that needs no costs: an earlier one for a like call, or the only one."""
        if (hint := self._target.hint) and self._can_split(
            hint.microbatches, hint.placement.replicas
        ):
            return hint
        shapes = self._shapes()
        counts = list(self._counts(*shapes[0])) if self._config.microbatches != "auto" else []
        if len(shapes) > 1 or len(counts) != 1:
            return None
        options = self._schedules(shapes[0][0], counts[0])
        if len(options) > 1 or (self._cuts is None and len(options[0][1].owners) > 1):
            return None
        repeats = tuple(map(bool, self._recompute(options[0][1])))
        return self._choice(*options[0], *shapes[0], Estimate((), repeats, 0))

    def fastest(self, margin: float) -> Choice | None:
        """The best of those estimated to fit with `margin` times the memory that they need."""
        best, best_seconds = None, math.inf
        for workers, replicas in self._shapes():
            before = math.inf
            handicap = _WAITING if self._target.cores and workers * replicas > 1 else 1.0
            for count in self._counts(workers, replicas):
                now = math.inf
                for name, schedule in self._schedules(workers, count):
                    estimator = self._estimator(schedule, workers, replicas)
                    if estimate := estimator.fastest(self._recompute(schedule), margin):
                        now = min(now, estimate.seconds)
                        if estimate.seconds * handicap < best_seconds * _WORTH_IT:
                            best = self._choice(name, schedule, workers, replicas, estimate)
                            best_seconds = estimate.seconds * handicap
                if now > before * _WORTH_IT:  # thinner micro-batches have stopped paying
                    break
                before = now
        return best

    def leanest(self) -> Choice:
        workers, replicas = max(self._shapes())
        *_, count = self._counts(workers, replicas)
        name, schedule = self._schedules(workers, count)[0]
        estimate = self._estimator(schedule, workers, replicas).leanest(self._recompute(schedule))
        return self._choice(name, schedule, workers, replicas, estimate)

    def _shapes(self) -> list[tuple[int, int]]:
        """Workers in a pipeline, and replicas of it."""
        config, placement, seats = self._config, self._target.placement, len(self._target.devices)
        if placement is not None:
            return [(placement.workers, placement.replicas)]
        depths = [config._worker_count] if config._worker_count else _ladder(seats)
        shapes = [
            (workers, replicas)
            for workers in depths
            for replicas in (
                {1, seats // workers} if config.replicas == "auto" else [config.replicas]
            )
        ]
        if config.replicas != "auto" and not config._worker_count:
            shapes.append((seats // config.replicas, config.replicas))
        possible = [
            (workers, replicas)
            for workers, replicas in sorted(set(shapes), key=lambda one: (one[0] * one[1], one[1]))
            if workers * replicas <= seats
            and self._schedules(workers, 1)
            and (config.replicas != "auto" or self._can_split(1, replicas))
        ]
        if not possible:
            raise PlanError(
                f"cannot cut the program into {config._stage_count or config._worker_count or 2} "
                f"stages: after fusion it has room for at most {self._most_stages}"
            )
        return possible

    def _counts(self, workers: int, replicas: int) -> Iterator[int]:
        """Micro-batches for each replica, rising."""
        most = -(-self._spec.batch // replicas)
        if isinstance(self._config.schedule, Schedule):
            yield self._config.schedule.microbatches
            return
        if self._config.microbatches != "auto":
            yield min(self._config.microbatches, most)
            return
        counts = [count for count in _ladder(min(most, _MOST_MICROBATCHES)) if count >= workers]
        # With coupling accepted the count changes the result, so speed must not decide it.
        if self._config.batch_coupling == "per_microbatch":
            counts = [min(most, 4 * workers if workers > 1 else 1)]
        counts = [1] * (workers == 2 and len(counts) > 1) + counts
        for position, count in enumerate(counts or [most]):
            if count > 1 and not self._can_split(count, replicas):
                if not position:
                    yield 1
                return
            yield count

    def _can_split(self, count: int, replicas: int) -> bool:
        count = min(count * replicas, self._spec.batch)
        if count <= self._most_pieces:
            try:
                self._passes.microbatched(count)
            except BatchCoupledError as error:
                if self._config.microbatches == "auto":
                    logger.warning("Using one micro-batch: %s", str(error).splitlines()[0])
                self._most_pieces = 1
        return count <= self._most_pieces

    def _schedules(self, workers: int, count: int) -> list[tuple[str, Schedule]]:
        config, placement = self._config, self._target.placement
        if isinstance(config.schedule, Schedule):
            named = [("custom", config.schedule)]
        elif config.schedule == "auto":  # GPipe is never faster than 1F1B
            named = [(n, make(workers, count)) for n, make in SCHEDULES.items() if n != "gpipe"]
        else:
            named = [(config.schedule, SCHEDULES[config.schedule](workers, count))]

        def suits(owners: tuple[int, ...]) -> bool:
            if placement is not None:
                return owners == placement.owners
            if config._stage_count is None and config.schedule == "auto" and workers == 1:
                return len(owners) == 1
            has_room = self._cuts is not None or len(owners) <= self._most_stages
            return has_room and config._stage_count in (None, len(owners))

        named = [(name, schedule) for name, schedule in named if suits(schedule.owners)]
        if named and not self._spec.is_scheduled:
            return [("gpipe", fill_drain(named[0][1].owners, count))]
        return named[:1] if workers == 1 else named

    def _recompute(self, schedule: Schedule) -> Sequence[bool | None]:
        setting = self._config.recompute
        if isinstance(setting, tuple):
            return setting
        return [None if setting == "auto" else bool(setting)] * len(schedule.owners)

    def _devices(self, used: int) -> tuple[Device, ...]:
        target = self._target
        if target.placement is not None:
            return target.placement.devices
        threads = target.cores // used
        return tuple(replace(d, threads=threads or d.threads) for d in target.devices[:used])

    def _estimator(self, schedule: Schedule, workers: int, replicas: int) -> Estimator:
        count, costs = (
            min(schedule.microbatches * replicas, self._spec.batch),
            self._target.costs,
        )
        if count not in self._op_costs:
            self._op_costs[count] = OpCosts(self._passes, count, costs)
        devices = self._devices(workers * replicas)
        return Estimator(
            self._op_costs[count], self._spec, costs, schedule, devices, replicas, self._cuts
        )

    def _choice(
        self, name: str, schedule: Schedule, workers: int, replicas: int, estimate: Estimate
    ) -> Choice:
        cuts = estimate.cuts if self._cuts is None else self._cuts
        placement = Placement(cuts, schedule.owners, replicas, self._devices(workers * replicas))
        return Choice(placement, schedule.microbatches, name, schedule, estimate.recompute)


def _ladder(top: int) -> list[int]:
    """The powers of two below `top`, and `top`."""
    return [*(1 << power for power in range((top - 1).bit_length())), top]
