"""Seat the workers in what has been reserved for the task or actor that opens the pipeline.

That is what it holds itself, as a Tune trial holds its whole first bundle, and the free parts of
its placement group. None of it is ours to remove.
"""

from __future__ import annotations

import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from distrt.config import Config
from distrt.driver.cluster import ray_internals
from distrt.driver.cluster.packing import Amounts, arrange, covers, most_cores_each, show, without
from distrt.driver.cluster.ray_connection import Connection
from distrt.driver.cluster.ray_placement import (
    GLANCE_SECONDS,
    SETTLING_SECONDS,
    Place,
    Site,
    in_neighbourly_order,
)
from distrt.driver.cluster.resources import (
    WorkerSpec,
    fewest_workers,
    has_free_threads,
    lent_worker_specs,
    shard_count,
)
from distrt.errors import ClusterError

logger = logging.getLogger(__name__)

_HELD = -1  # the room after the bundles
_PATIENCE_SECONDS = 10.0  # at first, for a process to start in a bundle that looked free
_LOCK = threading.RLock()
_OPEN: set[Loan] = set()  # Ray does not know how they have shared out what this process holds


def find_loan(connection: Connection, config: Config) -> Loan | None:
    """None if the workers should reserve room of their own. Call it on the user's thread."""
    if not ray_internals.is_task_or_actor():
        return None
    loan = Loan(connection, config)
    misses_gpus = (
        config.device == "auto"
        and not any(seat.device == "gpu" for seat in loan.wanted)
        and connection.call(ray.cluster_resources).get("GPU")
    )
    if not loan.is_confined:
        suits = not misses_gpus and config.placement == "pack"
        return loan if suits and loan.can_hold(loan.wanted[: fewest_workers(config)]) else None
    if misses_gpus:
        logger.warning(
            "Using CPUs: the cluster has GPUs, but this placement group has none. "
            "Add one to its bundles, or set device='cpu'."
        )
    return loan


class Loan(Site):
    def __init__(self, connection: Connection, config: Config) -> None:
        super().__init__(connection)
        context = ray.get_runtime_context()
        self._node, self._cards = context.get_node_id(), context.get_accelerator_ids()["GPU"]
        self._held: Amounts = context.get_assigned_resources()
        self._group = ray.util.get_current_placement_group()
        # As under Tune and Serve, which count on all that a trial or replica starts being in it.
        self.is_confined = bool(
            self._group and context.should_capture_child_tasks_in_placement_group
        )
        self._shares_cores, self._shards = has_free_threads(config), shard_count(config)
        self._sizes = [*self._bundles_left(), self._held]
        self.wanted = lent_worker_specs(config, self._sizes)

    def can_hold(self, seats: Sequence[WorkerSpec]) -> bool:
        """Beside this process's other pipelines, once everybody else has left the group."""
        return bool(_arrange(seats, len(seats), self._not_lent()))

    def fill(self, seats: Sequence[WorkerSpec], step: int, seconds: float) -> list[Any]:
        """Nothing claims a bundle but an actor, and another process of the group may be quicker."""
        patience, deadline = _PATIENCE_SECONDS, time.monotonic() + seconds
        while True:
            actors = super().fill(seats, step, max(0.0, deadline - time.monotonic()))
            pings = [a.ping.remote() for a, p in zip(actors, self.places, strict=True) if p.group]
            if not pings or time.monotonic() + patience > deadline:
                return actors
            if not ray.wait(pings, num_returns=len(pings), timeout=patience)[1]:
                return actors
            for actor in actors:
                self._call(ray.kill, actor)
            self.keep(0)
            for ping in pings:
                with contextlib.suppress(RayError):  # or Ray would print its error
                    ray.get(ping, timeout=SETTLING_SECONDS)
            time.sleep(random.SystemRandom().uniform(0, patience / 4))  # unlike its rival
            patience *= 2

    def take(self, seats: Sequence[WorkerSpec], step: int, seconds: float) -> None:
        start = time.monotonic()
        while True:
            if not self.can_hold(seats[:step]):
                raise ClusterError(self._never_fits(seats[:step]))
            nodes, free = self._nodes(), self._free_in_bundles()
            with _LOCK:
                most = self._not_lent()
                rooms = [*map(_least, most, free), most[_HELD]]
                chosen, waited = (
                    _arrange(seats, step, rooms, self._shards),
                    time.monotonic() - start,
                )
                is_all = len(chosen) == len(_arrange(seats, step, most, self._shards))
                if chosen and (is_all or waited > SETTLING_SECONDS):
                    self._occupy(seats[: len(chosen)], chosen, rooms, nodes)
                    return
            if not chosen and waited > seconds:
                raise ClusterError(
                    "the placement group did not have room for the workers in time. "
                    + _figures(seats[:step], "Free in it", rooms)
                )
            time.sleep(GLANCE_SECONDS)

    def keep(self, count: int) -> None:
        with _LOCK:
            super().keep(count)
            if not self.places:
                _OPEN.discard(self)

    def _occupy(
        self,
        seats: Sequence[WorkerSpec],
        chosen: Sequence[int],
        rooms: Sequence[Amounts],
        nodes: Sequence[str],
    ) -> None:
        _OPEN.add(self)
        shares_cores = self._shares_cores and all(seat.device == "cpu" for seat in seats)
        for seat, room in zip(seats, chosen, strict=True):
            if shares_cores:
                seat = replace(seat, threads=max(1, int(rooms[room]["CPU"] / chosen.count(room))))
            if room < len(nodes):
                self.places.append(Place(seat, nodes[room], self._group, room))
            else:
                card = min(sorted(self._cards), key=_load_of) if seat.device == "gpu" else None
                self.places.append(Place(seat, self._node, card=card))
        self.places = in_neighbourly_order(self.places, self._shards)
        is_one_room = shares_cores and len(set(chosen)) == 1
        self.cores = math.floor(rooms[chosen[0]]["CPU"]) if is_one_room else 0

    def _bundles_left(self) -> list[Amounts]:
        """Ray does not say which bundle holds this process, so the first that could is taken."""
        bundles = list(self._table(self._group)["bundles"].values()) if self._group else []
        for index, node in enumerate(self._nodes()):
            if node == self._node and covers(bundles[index], self._held):
                bundles[index] = without(bundles[index], self._held)
                break
        return bundles

    def _nodes(self) -> list[str]:
        return list(self._table(self._group)["bundles_to_node_id"].values()) if self._group else []

    def _free_in_bundles(self) -> list[Amounts]:
        count = len(self._sizes) - 1
        return self._call(ray_internals.free_by_bundle, self._group, count) if count else []

    def _not_lent(self) -> list[Amounts]:
        rooms = list(self._sizes)
        for place in _lent():
            if place.group in (None, self._group):
                rooms[place.bundle] = without(rooms[place.bundle], place.seat.resources)
        return rooms

    def _never_fits(self, seats: Sequence[WorkerSpec]) -> str:
        rooms = self._not_lent()
        left_over = seats[len(_arrange(seats, 1, rooms)) :] or seats
        missing = [{name: n for name, n in seat.resources.items() if n} for seat in left_over]
        text = (
            "the workers can never fit in what is reserved for this trial, replica, task or actor. "
            f"{_figures(seats, 'Its bundles have', rooms)} Use fewer workers, or reserve {missing} "
            "more, through Tune's with_resources or Serve's placement_group_bundles."
        )
        if _lent():
            text += " Other pipelines of this process hold the rest, until they close."
        if any("GPU" in asked for asked in missing) and any(room.get("GPU") for room in rooms):
            text += " For workers to share a card, give a fraction, as in resources={'GPU': 0.5}."
        return text


def _lent() -> list[Place]:
    with _LOCK:
        return [place for loan in list(_OPEN) for place in loan.places]


def _load_of(card: str) -> float:
    return sum(place.seat.resources["GPU"] for place in _lent() if place.card == card)


def _least(one: Amounts, other: Amounts) -> Amounts:
    return {name: min(amount, other.get(name, 0)) for name, amount in one.items()}


def _arrange(
    seats: Sequence[WorkerSpec], step: int, rooms: Sequence[Amounts], shards: int = 1
) -> list[int]:
    return arrange([seat.resources for seat in seats], step, rooms, most_cores_each, (), shards)


def _figures(seats: Sequence[WorkerSpec], title: str, rooms: Sequence[Amounts]) -> str:
    asks = [seat.resources for seat in seats]
    names = sorted({name for asked in asks for name in asked if asked[name]})
    rooms = [room for room in rooms if any(map(room.get, names))] or [{}]
    return f"They ask for: {show(asks, names)}. {title}: {show(rooms, names)}."
