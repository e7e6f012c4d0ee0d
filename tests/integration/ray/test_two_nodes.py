import contextlib
import os
import shutil
import signal
import socket
from dataclasses import replace

import numpy as np
import pytest
import ray
from safetensors.numpy import save_file

import distrt
from distrt.api.weight_files import open_safetensors
from distrt.deferred import cast
from distrt.driver.cluster import ray_cluster
from distrt.errors import ClusterError, WorkerLostError
from distrt.importers.trace import traced_model
from distrt.ir.types import FLOAT64
from distrt.protocol import Read, Save, Write
from support import wire_taps
from support.models import assert_same, gradients, mlp, tied_gpt
from support.nodes import two_nodes
from support.orders import orders_to
from support.processes import eventually, is_running
from support.runs import batch, open_run, train, undisturbed

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def nodes():
    with two_nodes() as cluster:
        yield cluster


def test_neighbours_share_a_node_and_the_gradients_are_exact(nodes):
    case = tied_gpt()
    layer = case.layer()
    # Once a test has imported Ray Data, the first worker would reserve no CPU by default.
    settings = {"stages": 4, "placement": "spread", "resources": {"CPU": 1}}
    with case.pipeline(layer, cluster=None, **settings) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        first, second, third, fourth = (worker.node_id for worker in pipeline.workers)
        plan = str(pipeline.plan(case.inputs, case.targets))
    assert first == second != third == fourth
    assert "0 and 1 are linked by shared memory" in plan
    assert "1 and 2 are linked by tcp" in plan
    assert_same(gradients(layer.parameters()), case.reference()[1])
    assert ray.is_initialized()
    eventually(lambda: ray.available_resources().get("CPU") == 4)


def test_shards_share_a_node_even_when_workers_are_spread(nodes):
    settings = {"stages": 1, "tensor_parallel": 2, "placement": "spread", "resources": {"CPU": 1}}
    with mlp().pipeline(cluster=None, **settings) as pipeline:
        first, second = (worker.node_id for worker in pipeline.workers)
    assert first == second
    eventually(lambda: ray.available_resources().get("CPU") == 4)


def test_resources_choose_the_node_and_the_threads(nodes):
    resources = [{"CPU": 2, "far": 1}, {"CPU": 1}]
    with mlp().pipeline(cluster=nodes.address, resources=resources) as pipeline:
        far = next(node["NodeID"] for node in ray.nodes() if "far" in node["Resources"])
        assert [(w.node_id == far, w.threads) for w in pipeline.workers] == [(True, 2), (False, 1)]


def test_a_worker_larger_than_any_node_times_out_with_the_figures(nodes):
    with pytest.raises(ClusterError, match=r"within 1 s.*ask for: 3 CPU.*have: 2 CPU; 2 CPU"):
        mlp().pipeline(cluster=None, stages=1, threads=3, timeout=1)
    eventually(lambda: ray.available_resources().get("CPU") == 4)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_far_worker_reads_a_models_file_only_if_it_is_the_same(nodes, tmp_path, is_replaced):
    weights = {name: np.full((8, 8), 0.5, "float32") for name in "ab"}
    save_file(weights, path := tmp_path / "w.safetensors")
    stored = {name: cast(one, FLOAT64) for name, one in open_safetensors(path).items()}
    model = traced_model(lambda w, x: x @ w["a"] @ w["b"], weights)
    layer = distrt.Layer(replace(model, parameters=stored))
    if is_replaced:  # by one with the same size, header and time
        save_file({name: 0 * one for name, one in weights.items()}, other := tmp_path / "other")
        shutil.copystat(path, other)
        other.replace(path)
    resources = [{"CPU": 1, "far": 1}] * 2
    with distrt.Pipeline(layer, resources=resources) as pipeline, orders_to(pipeline) as sent:
        assert (layer(np.ones((2, 8))).numpy() == 16).all()
    assert sent[Write] == ({0, 1} if is_replaced else set())


@pytest.mark.slow
def test_without_tls_arrays_cross_in_the_clear_and_a_silent_death_is_noticed(nodes, monkeypatch):
    with wire_taps.relayed_pipeline(monkeypatch, max_failures=0) as (relay, pipeline):
        assert wire_taps.seen_by(relay) == {"activations", "the driver's arrays"}
        relay.is_silent, here = True, ray.get_runtime_context().get_node_id()
        (far,) = (worker for worker in pipeline.workers if worker.node_id != here)
        os.kill(far.pid, signal.SIGKILL)
        with pytest.raises(WorkerLostError, match="died"):
            next(pipeline.map([wire_taps.X]))
        with contextlib.suppress(WorkerLostError):
            pipeline.close()


@pytest.mark.slow
def test_ray_carries_the_orders_to_a_node_that_lets_nothing_else_in(nodes, monkeypatch, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        wire_taps.redirect(monkeypatch, lambda one: replace(one, remote=closed.getsockname()))
        monkeypatch.setattr(ray_cluster, "_CHANNEL_SECONDS", 0.3)
        with distrt.Pipeline(wire_taps.layer(), resources=[{"CPU": 1, "far": 1}]) as pipeline:
            assert np.array_equal(*pipeline.map([wire_taps.X]), wire_taps.X * 3 * 5)
    assert "a call through Ray, since the driver cannot reach worker 0" in caplog.text


@pytest.mark.slow
def test_a_ring_across_two_nodes_survives_a_killed_replica(nodes):
    layer, pipeline = open_run(cluster=None, stages=1, replicas=3, microbatches=1)
    with pipeline:
        losses = train(pipeline, 2)
        assert len({worker.node_id for worker in pipeline.workers}) == 2
        assert "0, 1 and 2 all-reduce" in str(pipeline.plan(*batch(0)))
        os.kill(pipeline.workers[1].pid, signal.SIGKILL)
        losses += train(pipeline, 4)
        assert pipeline._session.recovery.failures == 1
    assert_same((losses, layer.state_dict()), undisturbed(4, stages=1, microbatches=1))


def take_a_snapshot_through_the_driver(pipeline):
    """Only the workers on the driver's node can write its scratch files."""
    session, here = pipeline._session, ray.get_runtime_context().get_node_id()
    far = {number for number, worker in enumerate(pipeline.workers) if worker.node_id != here}
    with orders_to(pipeline) as sent, session.lock:
        session.recovery.renew()
    assert far
    assert (sent[Read], sent[Save]) == (far, {0, 1, 2} - far)
    journal = session.recovery.journal
    assert not journal.changes  # so the first steps cannot be replayed
    for name in ("table", "a", "b", "c"):
        sources = journal.base.sources[name].values()
        assert {one.file.is_scratch for source in sources for one in source.ranges} == {True}


def test_a_cut_link_and_then_a_removed_node_are_survived(nodes):
    width = 256  # at which the weights and their moments, 4.5 MiB, are worth scratch files
    layer, pipeline = open_run(width, cluster=None, stages=3, max_failures=3, timeout=5)
    with pipeline:
        losses = train(pipeline, 2)

        def cut(bootstrap):
            for link in bootstrap._actor._worker._links.values():
                if link.name == "tcp":
                    link._stream.connection.shutdown(socket.SHUT_RDWR)

        ray.get(pipeline._session.rpc.cluster._actors[2].__ray_call__.remote(cut))
        losses += train(pipeline, 3)
        take_a_snapshot_through_the_driver(pipeline)
        losses += train(pipeline, 4)
        pids = [worker.pid for worker in pipeline.workers]
        nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)
        eventually(lambda: not all(map(is_running, pids)))
        losses += train(pipeline, 6)
        assert (len(pipeline.workers), pipeline._session.recovery.failures) == (2, 2)
    assert_same((losses, layer.state_dict()), undisturbed(6, width=width))
