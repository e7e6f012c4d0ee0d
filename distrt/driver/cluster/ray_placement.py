"""Find room for the workers in a Ray cluster, and put an actor in each place."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray
from ray import cloudpickle as ray_pickle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrt.config import Config
from distrt.driver.cluster import bootstrap
from distrt.driver.cluster.resources import WorkerSpec, asks_for_gpu, worker_specs
from distrt.errors import ClusterError, DeviceError

logger = logging.getLogger(__name__)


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


def await_room(
    group: Any, bundles: Sequence[Mapping[str, float]], seconds: float, is_private: bool
) -> None:
    # A cluster that others manage may still grow, or come free.
    hopeless = is_private and not _might_fit(bundles, ray.cluster_resources())
    if hopeless or not group.wait(seconds):
        raise _no_room(bundles, "" if hopeless else f" within {seconds:g} s")


def create_actors(group: Any, bundles: Sequence[Mapping[str, float]]) -> Iterator[Any]:
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    ray_pickle.register_pickle_by_value(bootstrap)
    actor_class: Any = ray.remote(concurrency_groups={"control": 1})(bootstrap.Bootstrap)
    for bundle, index in zip(bundles, neighbourly(bundles, nodes), strict=True):
        custom = {k: v for k, v in bundle.items() if k not in ("CPU", "GPU", "memory")}
        options = actor_class.options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU"),
            memory=bundle.get("memory"),
            resources=custom,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        yield options.remote()


def neighbourly(bundles: Sequence[Mapping[str, float]], nodes: Mapping[int, str]) -> list[int]:
    """A bundle for each worker. Equal bundles are swapped so that neighbours share a node."""
    order = list(dict.fromkeys(nodes[index] for index in range(len(bundles))))
    equals: dict[Any, list[int]] = defaultdict(list)
    for index in sorted(range(len(bundles)), key=lambda index: order.index(nodes[index])):
        equals[frozenset(bundles[index].items())].append(index)
    return [equals[frozenset(bundle.items())].pop(0) for bundle in bundles]


def _might_fit(bundles: Sequence[Mapping[str, float]], totals: Mapping[str, float]) -> bool:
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
