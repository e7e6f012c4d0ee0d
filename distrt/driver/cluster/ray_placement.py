"""The places that workers have in a Ray cluster, and the actors that are put in them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle as ray_pickle
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from distrt.driver.cluster import bootstrap
from distrt.driver.cluster.packing import neighbourly
from distrt.driver.cluster.ray_connection import Connection
from distrt.driver.cluster.resources import WorkerSpec

# What has just been taken or given up, as by another pipeline, takes a moment to show in Ray.
SETTLING_SECONDS, GLANCE_SECONDS = 0.5, 0.1


@dataclass(frozen=True)
class Place:
    """With no `group` it lies in what this process holds, and the actor asks Ray for nothing."""

    seat: WorkerSpec
    node: str
    group: Any = None
    bundle: int = -1
    card: str | None = None  # one of this process's GPUs


class Site(ABC):
    """Where the workers' resources come from. `wanted` are the most workers that it could hold."""

    wanted: list[WorkerSpec]
    cores = 0  # that the workers may share out among themselves

    def __init__(self, connection: Connection) -> None:
        self._call = connection.call
        self.places: list[Place] = []
        ray_pickle.register_pickle_by_value(bootstrap)
        self._class: Any = ray.remote(concurrency_groups={"control": 1})(bootstrap.Bootstrap)

    def fill(self, seats: Sequence[WorkerSpec], step: int, seconds: float) -> list[Any]:
        """Take places, and return a new actor for each."""
        self.take(seats, step, seconds)
        return [self.create_actor(worker) for worker in range(len(self.places))]

    @abstractmethod
    def take(self, seats: Sequence[WorkerSpec], step: int, seconds: float) -> None:
        """Wait for places for the first `step` seats, and add as many such sets as are free."""

    def keep(self, count: int) -> None:
        """Give up all places after the first `count`."""
        self.places = self.places[:count]

    def is_whole(self) -> bool:
        """As far as Ray knows, which may take many seconds to miss a node."""
        tables = {group: self._table(group) for group in {p.group for p in self.places} - {None}}
        return bool(self.places) and all(
            tables[place.group]["state"] != "REMOVED"
            and tables[place.group]["bundles_to_node_id"][place.bundle] == place.node
            for place in self.places
            if place.group
        )

    def create_actor(self, worker: int) -> Any:
        place = self.places[worker]
        asked = dict(place.seat.resources if place.group else {})
        options = self._class.options(
            num_cpus=asked.pop("CPU", 0),
            num_gpus=asked.pop("GPU", None),
            memory=asked.pop("memory", None),
            resources=asked,
            scheduling_strategy=PlacementGroupSchedulingStrategy(place.group, place.bundle)
            if place.group
            else NodeAffinitySchedulingStrategy(place.node, soft=False),
        )
        return self._call(options.remote)

    def _table(self, group: Any) -> Any:
        return self._call(ray.util.placement_group_table, group)


def in_neighbourly_order(places: Sequence[Place], shards: int) -> list[Place]:
    asks, nodes = [one.seat.resources for one in places], [one.node for one in places]
    return [places[index] for index in neighbourly(asks, nodes, shards)]
