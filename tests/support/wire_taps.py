"""See what a pipeline of two stages, on the driver's node and on a far one, puts on the wire."""

import contextlib

import numpy as np

import distrt
from distrt.driver.cluster.ray_cluster import RayCluster
from support.relay import Relay

X = np.random.default_rng(0).random((4, 64))
NEAR_AND_FAR = {"stages": 2, "microbatches": 1, "placement": "spread", "threads": 1}


def layer():
    """The stages multiply by 3 and by 5."""
    weights = {"a": 3 * np.eye(64), "b": 5 * np.eye(64)}
    return distrt.trace(lambda w, x: x @ w["a"] @ w["b"], weights).eval()


def redirect(monkeypatch, change):
    """Every worker's address becomes `change(address)`."""
    each = RayCluster._each

    def changed(cluster, method, *arguments):
        results = each(cluster, method, *arguments)
        return list(map(change, results)) if method == "listen" else results

    monkeypatch.setattr(RayCluster, "_each", changed)


@contextlib.contextmanager
def relayed_pipeline(monkeypatch, **settings):
    """It has run once."""
    with Relay() as relay:
        redirect(monkeypatch, relay.before)
        with distrt.Pipeline(layer(), **NEAR_AND_FAR, **settings) as pipeline:
            assert np.array_equal(*pipeline.map([X]), X * 3 * 5)
            yield relay, pipeline


def seen_by(relay):
    """The driver's channel to the far worker carries either the input or the output."""
    rows = {"activations": [X[1] * 3], "the driver's arrays": [X[1], X[1] * 3 * 5]}
    return {name for name, some in rows.items() if any(map(relay.has_carried, some))}
