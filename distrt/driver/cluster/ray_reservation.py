"""Reserve room for the workers in a Ray cluster, in placement groups of their own.

A group cannot shrink, so each set of workers that a plan may do without has its own. Only the first
is waited for, with nothing held meanwhile, so pipelines that start at once cannot block each other.
"""

import logging
import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import ray
from ray import cloudpickle as ray_pickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrt.config import Config
from distrt.driver.cluster import keeper, ray_internals
from distrt.driver.cluster.packing import (
    Amounts,
    arrange,
    covers,
    fewest_rooms,
    joined,
    most_rooms,
    show,
    total,
)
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
    asks_for_gpu,
    has_free_threads,
    shard_count,
    sparing_a_cpu,
    worker_specs,
)
from distrt.errors import ClusterError, DeviceError, WorkerLostError
from distrt.host import usable_cores

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_QUIET_SECONDS = 5.0  # of waiting, before the user is told what for
_GRANT_SECONDS = 2.0  # for what was free a moment ago; after that, somebody else was quicker


class Reservation(Site):
    def __init__(self, connection: Connection, config: Config) -> None:
        super().__init__(connection)
        self._is_private, self._placement = connection.is_private, config.placement
        self._shards = shard_count(config)
        self._groups: list[Any] = []
        self._keeper: Any = None
        self.wanted = self._call(_wanted, config, self._is_private)
        is_on_cpus = all(seat.device == "cpu" for seat in self.wanted)
        if self._is_private and is_on_cpus and has_free_threads(config):
            self.cores = usable_cores()

    def take(self, seats: Sequence[WorkerSpec], step: int, seconds: float) -> None:
        first = [seat.resources for seat in seats[:step]]
        # A cluster that others manage may still grow, or come free.
        if self._is_private and not covers(self._call(ray.cluster_resources), total(first)):
            raise ClusterError(f"the cluster is too small. {self._call(_shortage, first)}")
        together = self._shards if self._can_join(first) else 1
        group, start, has_warned = (
            self._make_group(joined(first, together)),
            time.monotonic(),
            False,
        )
        while not self._is_ready(group, _LOOK_SECONDS):
            if (waited := time.monotonic() - start) > seconds:
                raise ClusterError(
                    f"the cluster did not provide the workers within {seconds:g} s. "
                    + self._call(_shortage, first)
                )
            if waited > _QUIET_SECONDS and not has_warned:
                message = "Waiting up to %g s for room for the workers. %s"
                logger.warning(message, seconds, self._call(_shortage, first))
                has_warned = True
        sets = [self._places_in(group, seats[:step], together)]
        sets += self._take_what_is_free(seats[step:], step, sets[0])
        nodes = list(dict.fromkeys(some[0].node for some in sets))
        sets.sort(key=lambda some: nodes.index(some[0].node))
        self.places = [place for some in sets for place in some]
        self.keep(len(self.places))

    def keep(self, count: int) -> None:
        super().keep(count)
        used, groups = {place.group for place in self.places}, self._groups
        self._groups = [group for group in groups if group in used]
        ending, self._keeper = (None, self._keeper) if used else (self._keeper, None)
        for group in groups:
            if group not in used:
                self._call(ray.util.remove_placement_group, group)
        if ending:
            self._call(ray.kill, ending)

    def _can_join(self, asks: Sequence[Amounts]) -> bool:
        """Whether each stage's shards can have one bundle, and thus one node, with no wait."""
        if self._shards == 1 or self._is_private or len(asks) % self._shards:
            return False
        bundles = joined(asks, self._shards)
        if any(one.get("GPU", 0) > 1 and one["GPU"] % 1 for one in bundles):  # Ray has no such
            return False
        deadline = time.monotonic() + SETTLING_SECONDS
        while time.monotonic() < deadline:
            rooms = list(self._call(ray_internals.free_by_node).values())
            if arrange(bundles, len(bundles), rooms, fewest_rooms):
                return True
            time.sleep(GLANCE_SECONDS)
        return False

    def _take_what_is_free(
        self, seats: Sequence[WorkerSpec], step: int, taken: Sequence[Place]
    ) -> list[list[Place]]:
        """Each set is asked for on the nodes where it fits, so no autoscaler adds one for it."""
        asks = [seat.resources for seat in seats]
        nodes = self._free_nodes(seats, step, taken) if seats else []
        starts = range(0, len(nodes), step)
        groups = [self._make_group(asks[at : at + step], nodes[at : at + step]) for at in starts]
        deadline = time.monotonic() + _GRANT_SECONDS
        return [
            self._places_in(group, seats[at : at + step])
            for at, group in zip(starts, groups, strict=True)
            if self._is_ready(group, deadline - time.monotonic())
        ]

    def _free_nodes(
        self, seats: Sequence[WorkerSpec], step: int, taken: Sequence[Place]
    ) -> list[str]:
        asks, deadline = [seat.resources for seat in seats], time.monotonic() + SETTLING_SECONDS
        prefer = fewest_rooms if self._placement == "pack" else most_rooms
        # No plan is made before the first batch, for which Ray Data needs a CPU.
        leaves_a_cpu = not self._is_private and all(seat.device == "cpu" for seat in seats)
        while True:
            free = self._call(ray_internals.free_by_node)
            nodes, rooms = list(free), list(free.values())
            tenants = [nodes.index(place.node) for place in taken if place.node in free]
            chosen = arrange(asks, step, rooms, prefer, tenants, self._shards)
            if (len(chosen) == len(asks) and not leaves_a_cpu) or time.monotonic() > deadline:
                break
            time.sleep(GLANCE_SECONDS)
        spare = total(rooms).get("CPU", 0) - 1
        while leaves_a_cpu and chosen and total(asks[: len(chosen)])["CPU"] > spare:
            del chosen[-step:]
        return [nodes[room] for room in chosen]

    def _make_group(self, asks: Sequence[Amounts], nodes: Sequence[str] = ()) -> Any:
        options = {
            "bundles": [dict(asked) for asked in asks],
            "strategy": self._placement.upper(),
            "bundle_label_selector": [{"ray.io/node-id": node} for node in nodes] or None,
        }
        if not ray_internals.is_task_or_actor():
            self._groups.append(self._call(partial(ray.util.placement_group, **options)))
            return self._groups[-1]
        self._keeper = self._keeper or self._call(_start_keeper)
        try:
            self._groups.append(self._call(ray.get, self._keeper.make_group.remote(**options)))
        except RayError as error:
            raise WorkerLostError("the actor that reserves the workers' room died") from error
        return self._groups[-1]

    def _is_ready(self, group: Any, seconds: float) -> bool:
        try:
            return bool(self._call(group.wait, max(seconds, GLANCE_SECONDS)))
        except ClusterError:
            raise
        except Exception as error:  # a bare one, if the group has been removed
            raise WorkerLostError(f"the workers' reservation was lost: {error}") from error

    def _places_in(self, group: Any, seats: Sequence[WorkerSpec], together: int = 1) -> list[Place]:
        nodes = self._table(group)["bundles_to_node_id"]
        bundles = (index // together for index in range(len(seats)))
        places = [Place(s, nodes[at], group, at) for s, at in zip(seats, bundles, strict=True)]
        return in_neighbourly_order(places, self._shards)


def _wanted(config: Config, is_private: bool) -> list[WorkerSpec]:
    """From all that the cluster has, so that busy GPUs are waited for, and not passed over."""
    totals = ray.cluster_resources()
    cpus, gpus = int(totals.get("CPU", 0)), int(totals.get("GPU", 0))
    if is_private and not gpus and asks_for_gpu(config):
        from distrt.kernels.cuda.backend import device_count

        device_count()  # which says what is missing
        raise DeviceError("CuPy sees a GPU, but Ray found none on this machine")
    seats = worker_specs(config, cpus, gpus, is_private)
    threads = sum(seat.threads for seat in seats)
    if is_private and threads > cpus:
        logger.warning("The workers have %d threads, but there are only %d cores.", threads, cpus)
    feeds_on_ray = "ray.data" in sys.modules and not is_private
    return sparing_a_cpu(config, seats, cpus) if feeds_on_ray else seats


def _start_keeper() -> Any:
    ray_pickle.register_pickle_by_value(keeper)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "lifetime": "detached", "scheduling_strategy": here}
    return ray.remote(**options)(keeper.Keeper).remote(os.getpid())


def _shortage(asks: Sequence[Amounts]) -> str:
    asked, nodes = total(asks), [node["Resources"] for node in ray.nodes() if node["Alive"]]
    names = sorted(asked)
    text = (
        f"The workers ask for: {show(asks, names)}. Its nodes have: {show(nodes, names)}. "
        f"Free in all: {show([ray.available_resources()], names)}."
    )
    if asked.get("GPU", 0) > total(nodes).get("GPU", 0) > 0:
        text += " For workers to share the cards, give a fraction, as in resources={'GPU': 0.5}."
    elif ray_internals.is_task_or_actor():
        text += " Workers can also use what this task or actor holds, if that is enough for all."
    return text
