"""Find room for the workers in a Ray cluster, and put an actor in each place."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray import cloudpickle as ray_pickle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrt.config import Config
from distrt.driver.cluster import bootstrap
from distrt.driver.cluster.ray_connection import Connection
from distrt.driver.cluster.resources import WorkerSpec, asks_for_gpu, worker_specs
from distrt.errors import ClusterError, DeviceError

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0


def find_worker_specs(config: Config, is_private: bool, count: int | None) -> list[WorkerSpec]:
    totals = ray.cluster_resources()
    cpus, gpus = int(totals.get("CPU", 0)), int(totals.get("GPU", 0))
    if is_private and not gpus and asks_for_gpu(config):
        from distrt.kernels.cuda.backend import device_count

        device_count()  # which says what is missing
        raise DeviceError("CuPy sees a GPU, but Ray found none on this machine")
    seats = worker_specs(config, cpus, gpus, is_private, count)
    threads = sum(seat.threads for seat in seats)
    if is_private and threads > cpus:
        logger.warning("The workers have %d threads, but there are only %d cores.", threads, cpus)
    return seats


class Group:
    """A placement group, with a bundle for each worker."""

    def __init__(self, connection: Connection, seats: Sequence[WorkerSpec], placement: str) -> None:
        self._connection, self._call = connection, connection.call
        self._bundles = [dict(seat.resources) for seat in seats]
        self._group = self._call(ray.util.placement_group, self._bundles, placement.upper())
        self._places: list[int] = []
        self._nodes: Mapping[int, str] = {}
        ray_pickle.register_pickle_by_value(bootstrap)
        self._class: Any = ray.remote(concurrency_groups={"control": 1})(bootstrap.Bootstrap)

    def await_room(self, seconds: float) -> None:
        bundles, deadline = self._bundles, time.monotonic() + seconds
        # A cluster that others manage may still grow, or come free.
        if self._connection.is_private and not self._call(_might_fit, bundles):
            raise self._call(_no_room, bundles, "")
        while not self._call(self._group.wait, _LOOK_SECONDS):
            if time.monotonic() > deadline:
                raise self._call(_no_room, bundles, f" within {seconds:g} s")
        self._nodes = self._table()["bundles_to_node_id"]
        self._places = neighbourly(bundles, self._nodes)

    def is_whole(self) -> bool:
        """As far as Ray knows, which may take many seconds to miss a node."""
        table = self._table()
        return bool(table["state"] == "CREATED" and table["bundles_to_node_id"] == self._nodes)

    def create_actor(self, worker: int) -> Any:
        bundle = self._bundles[worker]
        options = self._class.options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU"),
            memory=bundle.get("memory"),
            resources={k: v for k, v in bundle.items() if k not in ("CPU", "GPU", "memory")},
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, self._places[worker]),
        )
        return self._call(options.remote)

    def remove(self) -> None:
        self._call(ray.util.remove_placement_group, self._group)

    def _table(self) -> Any:
        return self._call(ray.util.placement_group_table, self._group)


def neighbourly(bundles: Sequence[Mapping[str, float]], nodes: Mapping[int, str]) -> list[int]:
    """A bundle for each worker. Equal bundles are swapped so that neighbours share a node."""
    order = list(dict.fromkeys(nodes[index] for index in range(len(bundles))))
    equals: dict[Any, list[int]] = defaultdict(list)
    for index in sorted(range(len(bundles)), key=lambda index: order.index(nodes[index])):
        equals[frozenset(bundles[index].items())].append(index)
    return [equals[frozenset(bundle.items())].pop(0) for bundle in bundles]


def _might_fit(bundles: Sequence[Mapping[str, float]]) -> bool:
    totals = ray.cluster_resources()
    names = {name for bundle in bundles for name in bundle}
    return all(sum(b.get(n, 0) for b in bundles) <= totals.get(n, 0) + 1e-9 for n in names)


def _no_room(bundles: Sequence[Mapping[str, float]], when: str) -> ClusterError:
    names = sorted({name for bundle in bundles for name in bundle})

    def show(resources: Mapping[str, float]) -> str:
        return ", ".join(f"{resources.get(name, 0):g} {name}" for name in names)

    nodes = [node for node in ray.nodes() if node["Alive"]]
    return ClusterError(
        f"the cluster did not provide the workers{when}. "
        f"They ask for: {'; '.join(map(show, bundles))}. "
        f"Its nodes have: {'; '.join(show(node['Resources']) for node in nodes)}. "
        f"Free in all: {show(ray.available_resources())}."
    )
