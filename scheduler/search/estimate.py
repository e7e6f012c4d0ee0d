"""Cut a program for one schedule, and estimate the result without compiling it."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from distrt.errors import PlanError
from distrt.ir.types import Array
from distrt.schedule import Phase, Schedule
from distrt.scheduler.choice import CallSpec
from distrt.scheduler.cost import MESSAGE_SECONDS, Costs, Device
from distrt.scheduler.schedules import Pass
from distrt.scheduler.search.op_costs import OpCosts
from distrt.scheduler.search.partition import Band, balance, promising_places
from distrt.scheduler.search.traffic import Station, Traffic
from distrt.scheduler.simulate import chain_of, simulate

_FIRST_REACH = 3  # times the mean length of a stage


@dataclass(frozen=True)
class Estimate:
    """A way to cut and recompute for one schedule, and how long a call would then take."""

    cuts: tuple[int, ...]
    recompute: tuple[bool, ...]
    seconds: float = math.inf


def too_many_stages(stages: int, most: int) -> PlanError:
    return PlanError(
        f"cannot cut the program into {stages} stages: after fusion it has room for at most {most}"
    )


def around_passes(
    spec: CallSpec, costs: Costs, device: Device, gradients: float, sharers: int
) -> tuple[float, float]:
    """A worker's seconds before its first pass and at the very end, given bytes of gradients.

    Before, it makes its share of the last step's update and clears them all. At the end, it
    measures its share.
    """
    seconds = gradients / costs.speeds(device).memory  # of one pass over them
    return (1 + (3 + 2 * spec.moments) / sharers) * seconds, seconds / sharers


class Estimator:
    """Estimates every stage that one schedule could have, and picks the best cut.

    Its tables are those of a `Band`, which widens until no longer stage could be better.
    """

    def __init__(
        self,
        op_costs: OpCosts,
        spec: CallSpec,
        traffic: Traffic,
        schedule: Schedule,
        cuts: Sequence[int] | None,
    ) -> None:
        self._op_costs, self._spec, self._costs = op_costs, spec, traffic.costs
        self._schedule, self._traffic, self._cuts = schedule, traffic, cuts
        self._stages_on = Counter(schedule.owners)
        self._crossing = op_costs.forward_bytes + op_costs.backward_bytes

    def fastest(self, recompute: Sequence[bool | None], margin: float = 1.0) -> Estimate | None:
        """None in `recompute` leaves it to need. Returns None if no cut fits in memory."""

        def tables(stage: int) -> tuple[Array, Array]:
            choice, room = recompute[stage], self._room(stage)
            plain, repeated = self._times(self._station(stage), self._links(stage))
            if choice is None and self._most_bytes(stage) * margin <= room:
                return plain, np.broadcast_to(False, plain.shape)
            keeping, repeating = (one * margin <= room for one in self._bytes(stage))
            repeats = ~keeping if choice is None else np.full(plain.shape, choice)
            fits = np.where(repeats, repeating, keeping)
            return np.where(fits, np.where(repeats, repeated, plain), np.inf), repeats

        def floor(stage: int) -> Array:
            fits = self._least_bytes * margin <= self._room(stage)
            return np.where(fits, self._between(self._work(self._station(stage))), np.inf)

        self._choose_places(lambda: self._work(self._station(0)))
        if (found := self._best(tables, floor)) is None:
            return None
        bounds, flags = found
        return Estimate(self._cuts_at(bounds), flags, self._play(bounds, flags))

    def leanest(self, recompute: Sequence[bool | None]) -> Estimate:
        """The cut whose fullest stage is the least full.

        It depends on no time, and only on the ratios of the workers' memory. A refusal can thus
        tell how much memory will do.
        """
        rooms = [min(self._room(stage), 1e30) for stage in range(len(recompute))]
        shares = np.array(rooms) / max(rooms)

        def tables(stage: int) -> tuple[Array, Array]:
            choice, (keeping, repeating) = recompute[stage], self._bytes(stage)
            repeats = repeating < keeping if choice is None else np.full(keeping.shape, choice)
            return np.where(repeats, repeating, keeping) / shares[stage], repeats

        self._choose_places(self._op_costs.memory)
        found = self._best(tables, lambda stage: self._least_bytes / shares[stage])
        if found is None:
            raise too_many_stages(len(recompute), len(self._op_costs.origins))
        return Estimate(self._cuts_at(found[0]), found[1])

    def _choose_places(self, totals: Callable[[], Array]) -> None:
        if self._cuts is None:
            self._places = promising_places(totals(), self._crossing, len(self._schedule.owners))
        else:
            origins = self._op_costs.origins
            inner = (bisect.bisect_left(origins, cut) for cut in self._cuts)
            self._places = np.array([0, *inner, len(origins)])

    def _best(
        self, tables: Callable[[int], tuple[Array, Array]], floor: Callable[[int], Array]
    ) -> tuple[list[tuple[int, int]], tuple[bool, ...]] | None:
        """Where each stage begins and ends, and whether it recomputes.

        `tables` gives a stage's costs and whether it would recompute. `floor` gives a table that
        is nowhere above those costs, and that never falls as a stage grows.
        """
        stages, steps = range(len(self._schedule.owners)), len(self._places) - 1
        is_cut = self._cuts is not None
        width = 1 if is_cut else min(steps, _FIRST_REACH * -(-steps // len(stages)))
        while True:
            band = self._use_band(width)
            costs, repeats = zip(*map(tables, stages), strict=True)
            starts = list(stages) if is_cut else balance(band, costs)
            bounds = list(itertools.pairwise([*starts, steps])) if starts else []
            cells = [band.at(*one) for one in bounds]
            worst = max((costs[stage][at] for stage, at in enumerate(cells)), default=np.inf)
            if is_cut or width == steps:
                break
            kinds = {self._kind(stage): stage for stage in stages}
            beyond = min(floor(stage)[width:, 0].min() for stage in kinds.values())
            if beyond > worst or beyond == np.inf:
                break
            width = min(steps, 2 * width)
        if worst == np.inf:
            return None
        return bounds, tuple(bool(repeats[stage][at]) for stage, at in enumerate(cells))

    def _use_band(self, width: int) -> Band:
        op_costs = self._op_costs
        self._band = Band(len(self._places), width)
        self._tables: dict[tuple[Station, tuple[float, float]], tuple[Array, Array]] = {}
        state, self._gradients = op_costs.held(self._places, self._band)
        state = state + self._between(op_costs.prepared)
        self._held, self._crossed = state + op_costs.scratch, self._at_ends(self._crossing)
        self._saved = self._between(op_costs.kept[Phase.FORWARD])
        is_split = self._schedule.splits_backward
        self._put_off = self._between(op_costs.kept[Phase.BACKWARD]) if is_split else 0
        self._least_bytes = self._held + self._saved
        return self._band

    def _cuts_at(self, bounds: Sequence[tuple[int, int]]) -> tuple[int, ...]:
        if self._cuts is not None:
            return tuple(self._cuts)
        return tuple(self._op_costs.origins[self._places[begin]] for begin, _ in bounds[1:])

    def _between(self, totals: Array) -> Array:
        return self._band.between(totals[self._places])

    def _at_ends(self, amounts: Array) -> Array:
        return amounts[self._places, None] + amounts[self._places][self._band.begins]

    def _station(self, stage: int) -> Station:
        return self._traffic.station(self._schedule.owners[stage], self._op_costs.meets_across)

    def _kind(self, stage: int) -> tuple[Station, float]:
        return self._station(stage), self._room(stage)

    def _work(self, station: Station) -> Array:
        return sum(self._op_costs.seconds(station).values())

    def _links(self, stage: int) -> tuple[float, float]:
        """The speeds to the stage before it, and to the one after."""
        owners = self._schedule.owners
        before, after = owners[max(0, stage - 1)], owners[min(stage + 1, len(owners) - 1)]
        return self._traffic.link(owners[stage], before), self._traffic.link(owners[stage], after)

    def _times(self, station: Station, links: tuple[float, float]) -> tuple[Array, Array]:
        """For one micro-batch, without recomputation and with it."""
        if (station, links) not in self._tables:
            device = station.device
            seconds, count = self._op_costs.seconds(station), self._schedule.microbatches
            sent = (self._crossing + 2 * self._op_costs.tied_bytes / count)[self._places]
            around = sum(self._around(device, 1)) / count
            plain = self._between(self._work(station)) + self._gradients * around
            plain += self._between(self._op_costs.preparation(device)) / count
            plain += sent[self._band.begins] / links[0] + sent[:, None] / links[1]
            self._tables[station, links] = plain, plain + self._between(seconds[Phase.FORWARD])
        return self._tables[station, links]

    def _around(self, device: Device, gradients: float) -> tuple[float, float]:
        return around_passes(self._spec, self._costs, device, gradients, self._op_costs.sharers)

    def _room(self, stage: int) -> float:
        worker = self._schedule.owners[stage]
        return self._traffic.devices[worker].memory / self._stages_on[worker]

    def _in_flight(self, stage: int) -> int:
        return self._schedule.in_flight[stage] if self._spec.seeded else 1

    def _most_bytes(self, stage: int) -> float:
        """A bound that saves making the tables where memory is plentiful."""
        op_costs = self._op_costs
        kept = sum(totals[-1] for totals in op_costs.kept.values()) + 4 * self._crossing.max()
        held = op_costs.state_bytes + op_costs.prepared[-1] + op_costs.scratch
        return float(held + self._nccl_bytes(stage) + (self._in_flight(stage) + 1) * kept)

    def _nccl_bytes(self, stage: int) -> float:
        worker = self._schedule.owners[stage]
        return self._traffic.nccl_bytes(worker) / self._stages_on[worker]

    def _bytes(self, stage: int) -> tuple[Array, Array]:
        """What a stage needs, without recomputation and with it."""
        in_flight, saved, put_off = self._in_flight(stage), self._saved, self._put_off
        # What crosses lies both in a slot and in a link.
        base = self._held + self._nccl_bytes(stage) + 1.5 * in_flight * self._crossed
        return base + in_flight * (saved + put_off), base + saved + 2 * in_flight * put_off

    def _play(self, bounds: Sequence[tuple[int, int]], repeats: Sequence[bool]) -> float:
        """The seconds of a whole call, by the simulator."""
        schedule, starts = self._schedule, [int(self._places[begin]) for begin, _ in bounds]
        durations: dict[Pass, float] = {}
        gradients = [0.0] * len(schedule.orders)
        for stage, bound in enumerate(bounds):
            durations |= self._durations(stage, self._places[list(bound)], repeats[stage])
            gradients[schedule.owners[stage]] += self._gradients[self._band.at(*bound)]
        around = [
            self._around(self._traffic.devices[worker], nbytes)
            for worker, nbytes in enumerate(gradients)
        ]
        before, after = map(list, zip(*around, strict=True))
        for stage, (begin, end) in enumerate(self._places[np.array(bounds)]):
            once = self._op_costs.preparation(self._station(stage).device)
            before[schedule.owners[stage]] += once[end] - once[begin]
        spans = simulate(schedule, chain_of(schedule, bool(self._spec.seeded)), durations, before)
        ends = self._traffic.ends(spans, gradients, self._op_costs.shared(starts, schedule.owners))
        return float(max(end + after[worker] for worker, end in ends.items()))

    def _durations(self, stage: int, ends: Array, repeats: bool) -> dict[Pass, float]:
        """Of the passes of a stage that lies between the two places in `ends`."""
        op_costs = self._op_costs
        seconds, links = op_costs.seconds(self._station(stage)), self._links(stage)
        forward, backward, weight = (
            float(seconds[p][ends[1]] - seconds[p][ends[0]]) for p in Phase
        )
        if repeats:
            backward += forward
        if not self._schedule.splits_backward:
            backward += weight

        def transfers(crossing: Array) -> float:
            return float((crossing / links).sum() + np.count_nonzero(crossing) * MESSAGE_SECONDS)

        return {
            (Phase.FORWARD, stage): forward + transfers(op_costs.forward_bytes[ends]),
            (Phase.BACKWARD, stage): backward + transfers(op_costs.backward_bytes[ends]),
            (Phase.WEIGHT, stage): weight,
        }
