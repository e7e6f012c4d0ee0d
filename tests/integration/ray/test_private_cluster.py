import contextlib
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import ray

import distrt
from distrt import ops
from distrt.driver.cluster import ray_internals
from distrt.driver.cluster.ray_cluster import RayCluster
from distrt.driver.cluster.ray_session import ray_session
from distrt.driver.cluster.resources import fewer_workers
from distrt.errors import ClusterError, ParameterLostError, StalledError, WorkerLostError
from support import language
from support.hooks import hook
from support.models import Case, assert_same, gradients, mlp, normal, tied_gpt
from support.processes import eventually, is_running
from support.runs import open_run, train, undisturbed

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("private_ray")]


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """On a busy machine, a sound worker may be too slow to be kept."""
    monkeypatch.setattr("distrt.driver.cluster.ray_cluster._EMPTYING_SECONDS", 5.0)


@pytest.fixture
def _impatience(monkeypatch):
    """For tests in which a worker will never stop, however long it is waited for."""
    monkeypatch.setattr("distrt.driver.session._SECONDS_TO_STOP", 2.0)


def test_two_open_pipelines_keep_their_messages_apart(caplog):
    cases = tied_gpt(), tied_gpt(seed=1)
    layers = [case.layer() for case in cases]
    with (
        cases[0].pipeline(layers[0], cluster=None, stages=2, threads=2) as first,
        cases[1].pipeline(layers[1], cluster=None, stages=3) as second,
    ):
        output = layers[0](*cases[0].inputs)
        second.forward_backward(cases[1].inputs, cases[1].targets)
        cases[0].loss(output, *cases[0].targets).backward()
        assert "shared memory" in str(first.plan(cases[0].inputs, cases[0].targets))
        assert [worker.threads for worker in first.workers] == [2, 2]  # as BLAS reports them
        assert len({os.getpid(), *(w.pid for w in first.workers + second.workers)}) == 6
        assert all(worker.peak_bytes > 0 for worker in second.workers)
    for case, layer in zip(cases, layers, strict=True):
        assert_same(gradients(layer.parameters()), case.reference()[1])
    assert ray.is_initialized()


def test_an_error_a_stop_and_a_death_each_end_the_step():
    class OwnError(Exception):
        pass

    def check(x):
        if np.isnan(x).any():
            raise OwnError("not a number")

    checked, (x, y) = hook(forward=check), normal(1, x=(4, 3), y=(4, 3)).values()
    weights = normal(0, a=(3, 3), b=(3, 3))
    case = Case(lambda p, x: checked(ops.tanh(x @ p["a"]) @ p["b"]), weights, (x,), (y,))
    layer = case.layer()
    settings = {"cuts": ["b"], "microbatches": 4, "timeout": 5, "max_failures": 0}
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0)  # after which only workers have them
    pipeline = case.pipeline(layer, cluster=None, optimizer=optimizer, **settings)
    with pytest.raises(ParameterLostError, match="such as 'b'"), pipeline:  # noqa: PT012
        pipeline.train_step(x, y)
        bad = np.where(np.arange(4)[:, None] == 2, np.nan, x)
        with pytest.raises(OwnError, match=r"(?s)not a number.*stage 1, micro-batch 2"):
            pipeline.forward_backward(bad, y)
        layer(x)  # or the next call would stall before its job, as it clears up the failed one
        pid = pipeline.workers[1].pid
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(StalledError, match=r"(?s)0 waits for worker 1.*1 does not answer"):
                pipeline.forward_backward(x, y)
        finally:
            os.kill(pid, signal.SIGCONT)
        pipeline.forward_backward(x, y)
        assert_same(gradients(layer.parameters()), case.reference()[1])
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerLostError, match="worker 1"):
            pipeline.forward_backward(x, y)
    assert_same(layer.parameters()["a"].numpy(), weights["a"])
    with pytest.raises(WorkerLostError, match="'b' was lost"):
        layer.state_dict()
    layer.set_state_dict(weights)
    assert_same(ops.mse_loss(layer(x), y).item(), case.reference()[0])


@pytest.mark.parametrize("resources", [{"CPU": 999}, {"licence": 1}])
def test_asking_for_too_much_says_what_there_is_and_reserves_nothing(resources):
    ((name, amount),) = resources.items()
    with pytest.raises(ClusterError, match=f"ask for: .*{amount} {name}.*Its nodes have: .* CPU"):
        mlp().pipeline(cluster=None, stages=2, resources=resources)
    groups = ray.util.placement_group_table
    eventually(lambda: all(group["state"] == "REMOVED" for group in groups().values()))


def test_another_cluster_cannot_be_joined_at_the_same_time():
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for address in ("127.0.0.1:1", f"192.0.2.1:{port}"):  # neither is contacted
        with pytest.raises(ClusterError, match="is connected to"):
            mlp().pipeline(cluster=address)
    with ray_session(f"localhost:{port}", 60) as connection:
        assert connection.is_private


def test_a_shard_that_is_killed_inside_a_collective_costs_no_step(tmp_path):
    def linger(x):
        while (tmp_path / str(os.getpid())).exists():
            time.sleep(0.01)

    def steps(pipeline, count):
        return [pipeline.train_step(x, y).loss for _ in range(count)]

    @contextlib.contextmanager
    def training(**settings):
        layer = case.layer()
        optimizer = distrt.optim.AdamW(layer.parameters(), lr=0.1)
        mesh = {"stages": 1, "microbatches": 2, "tensor_parallel": 2}
        with case.pipeline(layer, optimizer=optimizer, **mesh, **settings) as pipeline:
            yield layer, pipeline

    def kill_the_one_that_waits():
        try:
            eventually(lambda: (status := cluster.statuses()[1]) and status.waiting_for == 0, 30)
            doing.append(cluster.statuses()[1].doing)
            os.kill(pids[1], signal.SIGKILL)
        finally:
            (tmp_path / str(pids[0])).unlink()

    held, (x, y) = hook(forward=linger), normal(1, x=(4, 4), y=(4, 4)).values()
    weights, doing = normal(0, a=(4, 9), b=(9, 4)), []
    case = Case(lambda p, x: ops.tanh(held(x) @ p["a"]) @ p["b"], weights, (x,), (y,))
    with training() as (unbroken, pipeline):
        expected = steps(pipeline, 4)
    with training(cluster=None) as (layer, pipeline):
        losses, pids = steps(pipeline, 2), [worker.pid for worker in pipeline.workers]
        cluster = pipeline._session.rpc.cluster
        (tmp_path / str(pids[0])).touch()
        threading.Thread(target=kill_the_one_that_waits).start()
        losses += steps(pipeline, 2)
        assert doing[0].startswith("all_reduce")
        assert pipeline.workers[1].pid != pids[1]
    assert_same((losses, layer.state_dict()), (expected, unbroken.state_dict()), 0)


@pytest.mark.usefixtures("_impatience")
def test_training_goes_on_after_each_stage_is_killed_and_one_is_stopped(tmp_path):
    settings = {"cuts": ["b"], "schedule": "1f1b"}
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 5}
    layer, pipeline = open_run(cluster=None, timeout=4, **saving, **settings)
    faults = [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
    with pipeline:
        losses, pids = train(pipeline, 3), set()
        for worker, fault in faults:
            before = [one.pid for one in pipeline.workers]
            os.kill(before[worker], fault)
            losses += train(pipeline, pipeline.step + 3)
            after = [one.pid for one in pipeline.workers]
            assert after[1 - worker] == before[1 - worker]
            assert not is_running(before[worker])
            pids.update(after)
    assert_same((losses, layer.state_dict()), undisturbed(12, **settings), 0)
    eventually(lambda: not any(map(is_running, pids)), 30)


@pytest.mark.slow
@pytest.mark.usefixtures("_impatience")
def test_a_worker_that_is_stuck_in_a_kernel_is_replaced(tmp_path):
    def stick(_):
        if (tmp_path / "stick").exists():
            (tmp_path / "stick").unlink()
            threading.Event().wait()

    stuck, (x, y) = hook(forward=stick), normal(1, x=(4, 3), y=(4, 3)).values()
    weights = normal(0, a=(3, 3), b=(3, 3))
    case = Case(lambda p, x: stuck(ops.tanh(x @ p["a"]) @ p["b"]), weights, (x,), (y,))
    with case.pipeline(cluster=None, cuts=["b"], max_failures=1, timeout=4) as pipeline:
        pipeline.forward_backward(x, y)
        first, second = (worker.pid for worker in pipeline.workers)
        (tmp_path / "stick").touch()
        assert_same(pipeline.forward_backward(x, y).loss, case.reference()[0])
        assert pipeline.workers[0].pid == first
        assert not is_running(second)


def test_a_kept_process_frees_its_memory_threads_and_descriptors():
    layer = distrt.trace(lambda p, x: x @ p["w"], {"w": np.ones((4096, 4096), np.float32)})
    with distrt.Pipeline(layer, stages=1) as pipeline:
        layer(np.ones((1, 4096), np.float32))
        session, process = pipeline._session, psutil.Process(pipeline.workers[0].pid)
        cluster, full, used = session.rpc.cluster, process.memory_info().rss, []
        for _ in range(4):
            cluster.restart(cluster._config, 1, 60)
            assert cluster.workers[0].pid == process.pid
            used.append((process.num_threads(), process.num_fds()))
        assert process.memory_info().rss < full - (56 << 20)  # of 64 MiB
        assert np.all(np.subtract(used[-1], used[0]) < 3)  # Ray's own come and go
        os.kill(process.pid, signal.SIGKILL)
        with contextlib.suppress(WorkerLostError):
            pipeline.close()


@pytest.mark.parametrize(
    "moment",
    [*(pytest.param(one, marks=pytest.mark.slow) for one in ("open", "connect")), "serve"],
)
def test_a_death_during_a_restart_is_a_lost_worker(monkeypatch, moment):
    config = distrt.Config(stages=2)
    with contextlib.closing(RayCluster(config)) as cluster:
        each, victim, calls = cluster._each, cluster.workers[0].pid, []

        def disturbed(method, *arguments):
            results = each(method, *arguments) if method == "listen" else None
            calls.append(method)
            if len(calls) == {"open": 1, "connect": 2, "serve": 4}[moment]:
                os.kill(victim, signal.SIGKILL)
            return results or each(method, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(cluster, "_each", disturbed)
            with pytest.raises(WorkerLostError):
                cluster.restart(config, 2, 60)
        if moment == "serve":
            cluster.restart(fewer_workers(config, ["cpu"] * 2, 1), 1, 60)
            assert len(cluster.workers) == 1


def test_a_large_output_does_not_outlive_its_call():
    layer = distrt.trace(lambda p, x: ops.tanh(x @ p["a"]), normal(0, a=(64, 64))).eval()
    x = np.ones((50_000, 64))
    with distrt.Pipeline(layer, stages=1, microbatches=8) as pipeline, distrt.no_grad():
        layer(x)
        first = pipeline.workers[0].peak_bytes
        layer(x)
        assert pipeline.workers[0].peak_bytes < first + x.nbytes / 2


def test_the_clusters_folder_is_closed_to_others():
    folder = ray_internals.temp_folder()
    assert folder.parent.stat().st_mode & 0o077 == 0


def test_a_worker_that_is_killed_in_a_stream_changes_no_token():
    options = {"max_new_tokens": 20, "temperature": 1.0}
    with language.pipeline(language.layer(), cluster=None, stages=2) as pipeline:
        language.train(pipeline)
        expected, tokens = pipeline.generate(language.PROMPTS, **options), [[], [], [], [], []]
        for count, (index, token) in enumerate(pipeline.stream(language.PROMPTS, **options)):
            tokens[index].append(token)
            if count == 30:
                os.kill(pipeline.workers[1].pid, signal.SIGKILL)
        assert tokens == [one.tokens for one in expected]
        assert pipeline._session.recovery.failures == 1
