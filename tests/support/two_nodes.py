import contextlib

import pytest
import ray
from ray.cluster_utils import Cluster

from distrt.driver.cluster import ray_internals
from distrt.driver.cluster.private_cluster import local_environment
from support.processes import short_home


@contextlib.contextmanager
def two_nodes():
    """A Ray that the user has started: two nodes of two CPUs."""
    with short_home() as home, local_environment(home), pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", str(home))
        ray_internals.forget_token()
        # Ray misses a node after five checks, which are otherwise three seconds apart.
        checks = {"health_check_period_ms": 500}
        head = {"num_cpus": 2, "include_dashboard": False, "_system_config": checks}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            cluster.add_node(num_cpus=2, resources={"far": 4})
            ray.init(cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
