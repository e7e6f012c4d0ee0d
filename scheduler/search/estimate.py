"""Cut a program for one schedule, and estimate the result without compiling it."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distrt.ir.types import Array
from distrt.schedule import Phase, Schedule
from distrt.scheduler.choice import CallSpec
from distrt.scheduler.cost import MESSAGE_SECONDS, Costs, Device
from distrt.scheduler.schedules import Pass
from distrt.scheduler.search.op_costs import OpCosts
from distrt.scheduler.search.partition import balance, promising_places
from distrt.scheduler.simulate import chain_of, simulate


@dataclass(frozen=True)
class Estimate:
    """A way to cut and recompute for one schedule, and how long a call would then take."""

    cuts: tuple[int, ...]
    recompute: tuple[bool, ...]
    seconds: float


def around_passes(
    spec: CallSpec, costs: Costs, device: Device, gradients: float, shared: float
) -> tuple[float, float]:
    """A worker's seconds before its first pass and after its last, given bytes of gradients.

    Before, it makes the last step's update and clears them. After, it exchanges and measures them.
    The factors count passes over memory; an exchange, unlike an activation, misses every cache.
    """
    speeds = costs.speeds(device)
    return (
        gradients * (4 + 2 * spec.moments) / speeds.memory,
        (gradients + 8 * shared) / speeds.memory + 2.5 * shared / speeds.link,
    )


class Estimator:
    """Estimates every stage that one schedule could have, and picks the best cut.

    Tables are indexed by the places at which a stage begins and ends.
    """

    def __init__(
        self,
        op_costs: OpCosts,
        spec: CallSpec,
        costs: Costs,
        schedule: Schedule,
        devices: Sequence[Device],
        replicas: int,
        cuts: Sequence[int] | None,
    ) -> None:
        self._op_costs, self._spec, self._costs = op_costs, spec, costs
        self._schedule, self._devices, self._replicas = schedule, devices, replicas
        self._is_cut = cuts is not None
        self._stages_on = Counter(schedule.owners)
        self._crossing = op_costs.forward_bytes + op_costs.backward_bytes
        if cuts is None:
            totals = sum(op_costs.seconds(devices[0]).values())
            self._places = promising_places(totals, self._crossing, len(schedule.owners))
        else:
            inner = (bisect.bisect_left(op_costs.origins, cut) for cut in cuts)
            self._places = np.array([0, *inner, len(op_costs.origins)])
        self._state, self._gradients = op_costs.held(self._places)
        self._tables: dict[Device, tuple[Array, Array]] = {}

    def fastest(self, recompute: Sequence[bool | None], margin: float = 1.0) -> Estimate | None:
        """None in `recompute` leaves it to need. Returns None if no cut fits in memory."""
        tables, repeats = [], []
        for stage, choice in enumerate(recompute):
            plain, repeated = self._times(self._devices[self._schedule.owners[stage]])
            if choice is None and self._most_fullness(stage) * margin <= 1:
                tables.append(plain)
                repeats.append(np.broadcast_to(False, plain.shape))
                continue
            keeping, repeating = (one * margin <= 1 for one in self._fullness(stage))
            repeats.append(~keeping if choice is None else np.full(plain.shape, choice))
            fits = np.where(repeats[-1], repeating, keeping)
            tables.append(np.where(fits, np.where(repeats[-1], repeated, plain), np.inf))
        return self._estimate(tables, repeats)

    def leanest(self, recompute: Sequence[bool | None]) -> Estimate:
        """The cut whose fullest stage is the least full."""
        tables, repeats = [], []
        for stage, choice in enumerate(recompute):
            keeping, repeating = self._fullness(stage)
            repeats.append(
                repeating < keeping if choice is None else np.full(keeping.shape, choice)
            )
            tables.append(np.where(repeats[-1], repeating, keeping))
        estimate = self._estimate(tables, repeats)
        assert estimate is not None
        return estimate

    def _between(self, totals: Array) -> Array:
        return totals[self._places] - totals[self._places, None]

    def _at_ends(self, amounts: Array) -> Array:
        return amounts[self._places] + amounts[self._places, None]

    def _times(self, device: Device) -> tuple[Array, Array]:
        """For one micro-batch, without recomputation and with it."""
        if device not in self._tables:
            seconds, count = self._op_costs.seconds(device), self._schedule.microbatches
            sent = self._at_ends(self._crossing + 2 * self._op_costs.tied_bytes / count)
            around = sum(around_passes(self._spec, self._costs, device, 1, 0)) / count
            plain = self._between(sum(seconds.values())) + self._gradients * around
            plain += sent / self._costs.speeds(device).link
            self._tables[device] = plain, plain + self._between(seconds[Phase.FORWARD])
        return self._tables[device]

    def _room(self, stage: int) -> float:
        worker = self._schedule.owners[stage]
        return self._devices[worker].memory / self._stages_on[worker]

    def _in_flight(self, stage: int) -> int:
        return self._schedule.in_flight[stage] if self._spec.seeded else 1

    def _most_fullness(self, stage: int) -> float:
        """A bound that saves making the tables where memory is plentiful."""
        kept = sum(totals[-1] for totals in self._op_costs.kept.values()) + 4 * self._crossing.max()
        most = self._state[0, -1] + self._op_costs.scratch + (self._in_flight(stage) + 1) * kept
        return float(most / self._room(stage))

    def _fullness(self, stage: int) -> tuple[Array, Array]:
        """The share of its memory that a stage needs, without recomputation and with it."""
        op_costs, in_flight = self._op_costs, self._in_flight(stage)
        saved = self._between(op_costs.kept[Phase.FORWARD])
        is_split = self._schedule.splits_backward
        put_off = self._between(op_costs.kept[Phase.BACKWARD]) if is_split else 0
        # What crosses lies both in a slot and in a link.
        base = self._state + op_costs.scratch + 1.5 * in_flight * self._at_ends(self._crossing)
        keeping = base + in_flight * (saved + put_off)
        repeating = base + saved + 2 * in_flight * put_off
        room = min(self._room(stage), 1e30)
        return keeping / room, repeating / room

    def _estimate(self, tables: Sequence[Array], repeats: Sequence[Array]) -> Estimate | None:
        chosen = list(range(len(tables))) if self._is_cut else balance(tables)
        if chosen is None:
            return None
        bounds = list(zip(chosen, [*chosen[1:], len(self._places) - 1], strict=True))
        if any(table[one] == np.inf for table, one in zip(tables, bounds, strict=True)):
            return None
        flags = [bool(table[one]) for table, one in zip(repeats, bounds, strict=True)]
        starts = self._places[chosen].tolist()
        cuts = () if self._is_cut else tuple(self._op_costs.origins[place] for place in starts[1:])
        return Estimate(cuts, tuple(flags), self._play(bounds, starts, flags))

    def _play(
        self, bounds: Sequence[tuple[int, int]], starts: Sequence[int], repeats: Sequence[bool]
    ) -> float:
        """The seconds of a whole call, by the simulator."""
        schedule = self._schedule
        durations: dict[Pass, float] = {}
        gradients = [0.0] * len(schedule.orders)
        for stage, bound in enumerate(bounds):
            durations |= self._durations(stage, self._places[list(bound)], repeats[stage])
            gradients[schedule.owners[stage]] += self._gradients[bound]
        shared = gradients if self._replicas > 1 else self._op_costs.tied(starts, schedule.owners)
        around = [
            around_passes(self._spec, self._costs, self._devices[w], gradients[w], shared[w])
            for w in range(len(schedule.orders))
        ]
        before, after = zip(*around, strict=True)
        spans = simulate(schedule, chain_of(schedule, bool(self._spec.seeded)), durations, before)
        return float(max(span.end + after[span.worker] for span in spans))

    def _durations(self, stage: int, ends: Array, repeats: bool) -> dict[Pass, float]:
        """Of the passes of a stage that lies between the two places in `ends`."""
        op_costs, device = self._op_costs, self._devices[self._schedule.owners[stage]]
        seconds, link = op_costs.seconds(device), self._costs.speeds(device).link
        forward, backward, weight = (
            float(seconds[p][ends[1]] - seconds[p][ends[0]]) for p in Phase
        )
        if repeats:
            backward += forward
        if not self._schedule.splits_backward:
            backward += weight

        def transfers(crossing: Array) -> float:
            return float(crossing.sum() / link + np.count_nonzero(crossing) * MESSAGE_SECONDS)

        return {
            (Phase.FORWARD, stage): forward + transfers(op_costs.forward_bytes[ends]),
            (Phase.BACKWARD, stage): backward + transfers(op_costs.backward_bytes[ends]),
            (Phase.WEIGHT, stage): weight,
        }
