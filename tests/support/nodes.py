"""A Ray cluster as a user would have started it, on this machine alone."""

import contextlib
import importlib.util
import signal

import pytest
import ray
from ray.cluster_utils import Cluster

from distrt.driver.cluster import ray_internals
from distrt.driver.cluster.private_cluster import local_environment
from support.processes import ROOT, eventually, short_home


@contextlib.contextmanager
def users_cluster(cpus, **system):
    """This process joins its head. `system` holds settings of Ray's."""
    with short_home() as home, local_environment(home), pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", str(home))
        ray_internals.forget_token()
        # Ray misses a node after five checks, which are otherwise three seconds apart.
        system |= {"health_check_period_ms": 300, "health_check_initial_delay_ms": 1000}
        head = {"num_cpus": cpus, "include_dashboard": False, "_system_config": system}
        head["no_monitor"] = True  # the autoscaler's process, which has no nodes to add
        handler = signal.getsignal(signal.SIGTERM)  # Ray leaves its own, which acts only once
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def two_nodes():
    with users_cluster(2) as cluster:
        cluster.add_node(num_cpus=2, resources={"far": 4})
        yield cluster


def groups(*states):
    """The bundles of each placement group that is in one of `states`."""
    tables = ray.util.placement_group_table().values()
    return [list(one["bundles"].values()) for one in tables if one["state"] in states]


def await_free(**amounts):
    eventually(lambda: all(ray.available_resources().get(n, 0) == amounts[n] for n in amounts), 60)


def await_nothing_held():
    eventually(lambda: not groups("PENDING", "CREATED", "RESCHEDULING"), 60)
    free, total = ray.available_resources, ray.cluster_resources
    eventually(lambda: all(free().get(name) == total().get(name) for name in ("CPU", "GPU")), 60)


def example(name):
    """Under a name that no other process can import, so that Ray sends its code."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
