import os
import signal
from pathlib import Path

import numpy as np
import pytest
import ray

import distrt
from distrt import ops
from distrt.errors import ClusterError, StalledError, WorkerLostError
from support.hooks import hook
from support.models import Case, assert_same, gradients, mlp, normal, tied_gpt
from support.processes import eventually, is_running
from support.runs import open_run, train, undisturbed

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("private_ray")]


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
    with case.pipeline(layer, cluster=None, cuts=["b"], microbatches=4, timeout=8) as pipeline:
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


@pytest.mark.parametrize("resources", [{"CPU": 9999}, {"licence": 1}])
def test_asking_for_too_much_says_what_there_is_and_reserves_nothing(resources):
    ((name, amount),) = resources.items()
    with pytest.raises(ClusterError, match=f"ask for: .*{amount} {name}.*Its nodes have: .* CPU"):
        mlp().pipeline(cluster=None, stages=2, resources=resources)
    groups = ray.util.placement_group_table
    eventually(lambda: all(group["state"] == "REMOVED" for group in groups().values()))


def test_another_cluster_cannot_be_joined_at_the_same_time():
    with pytest.raises(ClusterError, match="is connected to"):
        mlp().pipeline(cluster="127.0.0.1:1")


def test_training_goes_on_after_each_stage_is_killed_and_one_is_stopped(tmp_path):
    settings = {"cuts": ["b"], "schedule": "1f1b"}
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 5}
    layer, pipeline = open_run(cluster=None, timeout=6, **saving, **settings)
    faults = [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
    with pipeline:
        losses, pids = train(pipeline, 3), []
        for worker, fault in faults:
            pids += [one.pid for one in pipeline.workers]
            os.kill(pipeline.workers[worker].pid, fault)
            losses += train(pipeline, pipeline.step + 3)
    assert_same((losses, layer.state_dict()), undisturbed(12, **settings), 0)
    eventually(lambda: not any(map(is_running, pids)), 30)


def test_the_planner_uses_one_worker_where_that_is_fastest():
    case = mlp(rows=1)
    with case.pipeline(cluster=None) as pipeline:
        plan = pipeline.plan(case.inputs, case.targets)
        assert plan.stages == 1
        assert len(pipeline.workers) == 1 or "is faster than all" in str(plan)
        assert_same(pipeline.forward_backward(case.inputs, case.targets).loss, case.reference()[0])


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's /proc")
def test_weights_leave_no_shared_pages_in_a_worker():
    layer = distrt.trace(lambda p, x: x @ p["w"], {"w": np.ones((4096, 4096), np.float32)})
    with distrt.Pipeline(layer, stages=1, timeout=float("inf")) as pipeline:
        assert np.all(layer(np.ones((1, 4096), np.float32)).numpy() == 4096)
        assert np.all(layer.state_dict()["w"] == 1)
        status = Path(f"/proc/{pipeline.workers[0].pid}/status").read_text()
    assert int(status.split("RssShmem:")[1].split()[0]) < 32 << 10  # KiB, of 64 MiB each way
