"""Time a pipeline across two Ray nodes of this host, against the same on one of those nodes.

Both are open at once and take turns step by step, so a change in the host's speed meets both.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import ours
import peers

_WARM_UP = 3


def use_tls(folder):
    """One certificate, which is its own CA."""
    certificate, key = str(folder / "node.crt"), str(folder / "node.key")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=node"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    os.environ.update(RAY_USE_TLS="1", RAY_TLS_SERVER_KEY=key)
    os.environ.update(RAY_TLS_SERVER_CERT=certificate, RAY_TLS_CA_CERT=certificate)


@contextlib.contextmanager
def two_nodes(tls):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.environ["RAY_TMPDIR"] = home
        if tls:
            use_tls(Path(home))
        import ray  # only now, since it reads those variables
        from ray.cluster_utils import Cluster

        from distrt.driver.cluster.private_cluster import local_environment

        with local_environment(Path(home)):
            head = {"num_cpus": 3, "resources": {"near": 3}, "include_dashboard": False}
            cluster = Cluster(True, head_node_args=head)
            try:
                cluster.add_node(num_cpus=1, resources={"far": 1})
                ray.init(cluster.address)
                yield
            finally:
                ray.shutdown()
                cluster.shutdown()


def open_on(work, *nodes):
    resources = [{"CPU": 1, node: 1} for node in nodes]
    return ours.open_pipeline(work, stages=2, microbatches=8, resources=resources)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=peers.WORKLOADS, default="gpt")
    parser.add_argument("--pairs", type=int, default=60, help="of steps")
    parser.add_argument("--tls", action="store_true")
    options = parser.parse_args()
    work = peers.WORKLOADS[options.workload]
    batch, seconds = peers.batch_data(work), ([], [])
    with (
        two_nodes(options.tls),
        open_on(work, "near", "far") as apart,
        open_on(work, "near", "near") as together,
    ):
        for pair in range(_WARM_UP + options.pairs):
            losses = []
            for pipeline, times in zip((apart, together), seconds, strict=True):
                start = time.perf_counter()
                losses.append(pipeline.train_step(*batch).loss)
                times.append(time.perf_counter() - start)
            if pair < _WARM_UP and abs(losses[0] - losses[1]) > 2e-4:
                raise SystemExit(f"the losses differ: {losses}")
        link = str(apart.plan(*batch)).splitlines()[-1]
    two, one = (times[_WARM_UP:] for times in seconds)
    ratios = [b / a for a, b in zip(two, one, strict=True)]
    low, ratio, high = statistics.quantiles(ratios)
    row = {
        "work": f"{options.workload}, two nodes of one host{', TLS' * options.tls}",
        "against": "one node",
        "ours_s": statistics.median(two),
        "peer_s": statistics.median(one),
        "ratio": ratio,
        "target": 1 / 1.1,
        "note": f"{link}; half of the pairs gave {low:.2f} to {high:.2f}",
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
