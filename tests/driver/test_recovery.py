import contextlib
import itertools

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.driver.cluster.inprocess import InProcessCluster
from distrt.driver.state.journal import Journal, KeptCall
from distrt.errors import (
    ClusterError,
    ClusterLostError,
    ParameterLostError,
    RestoredError,
    StalledError,
    WorkerLostError,
)
from distrt.kernels.cpu.backend import CpuBackend
from distrt.scheduler.schedules import SCHEDULES
from support.hooks import hook
from support.models import Case, assert_same, mlp, normal
from support.runs import batch, open_run, train, undisturbed


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_death_at_every_instruction_of_a_step_its_commit_and_a_save(reaper, tmp_path, schedule):
    settings = {"workers": 2, "schedule": schedule, "max_failures": 1000}
    expected, (layer, pipeline) = undisturbed(3, **settings), open_run(**settings)
    with pipeline:
        pipeline.save(tmp_path / "start")
        for tick in itertools.count(1):
            pipeline.restore(tmp_path / "start")
            losses, failures = train(pipeline, 1), pipeline._session.recovery.failures
            reaper.kill_in(tick)
            losses += train(pipeline, 2)
            pipeline.save(tmp_path / "middle")
            reaper.kill_in()
            assert_same((losses + train(pipeline, 3), layer.state_dict()), expected, 0)
            if pipeline._session.recovery.failures == failures:
                break
    assert tick > 20


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("seed", range(4))
def test_deaths_before_any_checkpoint_during_recovery_and_while_closing(reaper, monkeypatch, seed):
    monkeypatch.setattr(Journal, "is_full", property(lambda journal: len(journal.changes) > 8))
    settings = {"stages": 2, "replicas": 1 + seed % 2, "max_failures": 12}
    expected, (layer, pipeline) = undisturbed(12, **settings), open_run(**settings)
    reaper.kill_in(*np.random.default_rng(seed).integers(1, 350, 8))
    with pipeline:
        losses = train(pipeline, 12)
        assert len(pipeline._session.recovery.journal.changes) < 15
        reaper.kill_in(1)
    assert pipeline._session.recovery.failures > 4
    assert_same((losses, layer.state_dict()), expected, 0)


def test_one_death_too_many_is_an_error_and_shows_no_stale_weights(reaper):
    layer, pipeline = open_run(stages=2, max_failures=1)
    with pytest.raises(ParameterLostError, match="were lost"), pipeline:  # noqa: PT012
        train(pipeline, 3)
        reaper.kill_in(5, 40)
        with pytest.raises(WorkerLostError, match="max_failures=1"):
            train(pipeline, 4)
        with pytest.raises(WorkerLostError):
            layer.state_dict()
    with pytest.raises(WorkerLostError, match="was lost"):
        layer.state_dict()


def test_the_survivors_get_a_new_plan(reaper, monkeypatch, caplog):
    def restart(cluster, config, count, seconds, real=InProcessCluster.restart):
        if count > 2:
            raise ClusterError("no room")
        real(cluster, config, count, seconds)

    monkeypatch.setattr(InProcessCluster, "restart", restart)
    layer, pipeline = open_run(cuts=["a", "b", "c"], max_failures=1)
    with pipeline:
        losses = train(pipeline, 3)
        reaper.kill_in(9)
        losses += train(pipeline, 6)
        assert len(pipeline.workers) == 2
    assert "again for 2 workers" in caplog.text
    assert_same((losses, layer.state_dict()), undisturbed(6))


def test_map_survives_a_death(reaper):
    layer, pipeline = open_run(stages=2, max_failures=1)
    with pipeline, distrt.no_grad():
        expected = [layer.eval()(batch(number)[0]).numpy() for number in range(8)]
        reaper.kill_in(30)
        outputs = list(pipeline.map(batch(number)[0] for number in range(8)))
        assert pipeline._session.recovery.failures == 1
    assert_same(np.array(outputs), np.array(expected), 0)


@pytest.mark.parametrize("tick", [8, 12, 40])
def test_a_death_too_many_during_the_replay_shows_no_earlier_weights(reaper, tick):
    """With replicas, a survivor has every weight as of some earlier step."""
    layer, pipeline = open_run(stages=1, replicas=2, max_failures=1)
    with pytest.raises(ParameterLostError), pipeline:  # noqa: PT012
        train(pipeline, 6)
        reaper.kill_in(1, tick + 10)
        with pytest.raises(WorkerLostError, match="max_failures=1"):
            train(pipeline, 7)
        with pytest.raises(WorkerLostError):
            train(pipeline, 7)
    for name in ("table", "a", "b", "c", "seen_mean"):
        with pytest.raises(ParameterLostError, match="was lost"):
            layer.parameters()[name].numpy()
    layer.set_state_dict(weights := open_run()[0].state_dict())
    assert_same(layer.state_dict(), weights, 0)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_accumulation_assignments_and_skipped_steps_are_replayed(reaper, precision):
    def run(*ticks):
        layer, pipeline = open_run(stages=2, max_failures=2, precision=precision)
        with pipeline:
            reaper.kill_in(*ticks)
            start, results = reaper.count, []
            for step in range(3):
                pipeline.forward_backward(*batch(step))
                layer.parameters()["a"].grad = np.full((4, 4), np.inf if step == 1 else step)
                results.append(pipeline.train_step(*batch(10 + step)))
                layer.set_state_dict({"c": np.eye(4) / (step + 1)}, strict=False)
            state = [one.loss for one in results], pipeline.step, layer.state_dict()
            return state, reaper.count - start, pipeline._session.recovery.failures

    expected, ticks, _ = run()
    assert expected[1] == 2
    for tick in range(ticks // 7, ticks, ticks // 7):
        state, _, failures = run(tick, tick + 25)
        assert failures >= 1
        assert_same(state, expected, 0)


@pytest.mark.parametrize("last", [3, 5], ids=["closing", "going on"])
def test_ctrl_c_during_a_recovery_costs_neither_weights_nor_a_failure(reaper, monkeypatch, last):
    def restart(*arguments, real=InProcessCluster.restart):
        monkeypatch.setattr(InProcessCluster, "restart", real)
        raise KeyboardInterrupt

    expected, (layer, pipeline) = undisturbed(last, stages=2), open_run(stages=2, max_failures=1)
    with pipeline:
        losses = train(pipeline, 3)
        monkeypatch.setattr(InProcessCluster, "restart", restart)
        reaper.kill_in(5)
        with pytest.raises(KeyboardInterrupt):
            train(pipeline, 4)
        losses += train(pipeline, last)
    assert_same((losses, layer.state_dict()), expected, 0)


def test_by_default_any_number_of_deaths_is_survived(reaper):
    layer, pipeline = open_run(stages=2)
    with pipeline:
        losses = []
        for step in range(1, 9):
            reaper.kill_in(7)
            losses += train(pipeline, step)
        assert pipeline._session.recovery.failures == 8
        reaper.kill_in(1)  # after the last step
    assert_same((losses, layer.state_dict()), undisturbed(8, stages=2), 0)


def test_a_batch_that_kills_its_worker_every_time_costs_only_itself():
    def crash(x):
        if np.isnan(x).any():
            raise WorkerLostError("a worker died")

    deadly, (x, y) = hook(forward=crash), normal(1, x=(4, 3), y=(4, 3)).values()
    case = Case(lambda p, x: deadly(x @ p["a"]) @ p["b"], normal(0, a=(3, 3), b=(3, 3)), (x,), (y,))

    def run(is_disturbed):
        layer = case.layer()
        optimizer = distrt.optim.Adam(layer.parameters())
        with case.pipeline(layer, optimizer=optimizer, cuts=["b"]) as pipeline:
            pipeline.train_step(x, y)
            if is_disturbed:
                with pytest.raises(RestoredError, match="4 times in a row"):
                    pipeline.train_step(x * np.nan, y)
            pipeline.train_step(x, y)
        return layer.state_dict()

    assert_same(run(True), run(False), 0)


def test_an_update_that_fails_on_one_worker_is_done_again_on_all(monkeypatch):
    def update(*arguments, real=CpuBackend.update):
        if next(calls) == 3:
            raise MemoryError
        real(*arguments)

    expected, calls = undisturbed(4, stages=2), itertools.count()
    monkeypatch.setattr(CpuBackend, "update", update)
    layer, pipeline = open_run(stages=2)
    with pipeline:
        losses = train(pipeline, 4)
        assert pipeline._session.recovery.failures == 1
    assert_same((losses, layer.state_dict()), expected, 0)


def test_closing_without_a_cluster_rebuilds_the_weights_in_this_process(
    reaper, monkeypatch, tmp_path
):
    def restart(*arguments):
        raise ClusterLostError("the head is gone")

    monkeypatch.setattr(InProcessCluster, "restart", restart)
    layer, pipeline = open_run(stages=2, checkpoint_dir=tmp_path)
    with pytest.raises(ClusterLostError), pipeline:  # noqa: PT012
        train(pipeline, 5)
        reaper.kill_in(3)
        train(pipeline, 6)
    assert_same(layer.state_dict(), undisturbed(5)[1])
    with open_run(checkpoint_dir=tmp_path)[1] as resumed:
        assert_same(train(resumed, 7), undisturbed(7)[0][5:])


def test_only_the_first_wait_for_room_is_long_at_each_recovery(reaper, monkeypatch):
    def restart(cluster, config, count, seconds, real=InProcessCluster.restart):
        waits.append(seconds)
        if count > 2:
            raise ClusterError("no room")
        real(cluster, config, count, seconds)

    waits = []
    monkeypatch.setattr(InProcessCluster, "restart", restart)
    with open_run(stages=3, timeout=77)[1] as pipeline:
        for step in (2, 4):
            reaper.kill_in(9)
            train(pipeline, step)
    assert waits == [77, 10, 77]


def test_survivors_take_shards_only_if_they_need_them(reaper, monkeypatch):
    def restart(cluster, config, count, seconds, real=InProcessCluster.restart):
        if count > 2:
            raise ClusterError("no room")
        real(cluster, config, count, seconds)

    monkeypatch.setattr(InProcessCluster, "restart", restart)
    case = mlp(depth=1, width=120)
    for limit, shards in ((None, 1), ("200KiB", 2)):
        with case.pipeline(stages=1, tensor_parallel=3, memory_limit=limit) as pipeline:
            loss = pipeline.forward_backward(case.inputs, case.targets).loss
            reaper.kill_in(1)
            assert_same(pipeline.forward_backward(case.inputs, case.targets).loss, loss)
            assert len(pipeline.workers) == 2
            assert pipeline.plan(case.inputs, case.targets).tensor_parallel == shards


def test_fewer_workers_divide_a_coupled_batch_as_before(reaper, monkeypatch):
    def restart(cluster, config, count, seconds, real=InProcessCluster.restart):
        if count > 1:
            raise ClusterError("no room")
        real(cluster, config, count, seconds)

    def fn(p, x):
        hidden = x @ p["fc0.w"]
        return (hidden - hidden.mean(0)) @ p["fc1.w"]

    monkeypatch.setattr(InProcessCluster, "restart", restart)
    case = mlp(rows=16)
    case.fn = fn
    with case.pipeline(stages=2, batch_coupling="per_microbatch") as pipeline:
        before = pipeline.forward_backward(case.inputs, case.targets).loss
        reaper.kill_in(1)
        assert_same(pipeline.forward_backward(case.inputs, case.targets).loss, before)
        assert len(pipeline.workers) == 1


@pytest.mark.deadline
def test_an_endless_loop_ends_in_an_error_and_the_run_goes_on():
    def fn(p, x, bound):
        start = x @ p["a"]
        return ops.while_loop(lambda h: h.max() < bound, lambda h: [ops.tanh(h)], [start])[0]

    def run(*bounds):
        layer, x = distrt.trace(fn, {"a": np.eye(2)}), np.ones((2, 2))
        optimizer = distrt.optim.Adam(layer.parameters())
        settings = {"cluster": "inprocess", "microbatches": 1, "timeout": 2}
        with distrt.Pipeline(layer, loss=ops.mse_loss, optimizer=optimizer, **settings) as pipeline:
            for bound in bounds:
                with pytest.raises(StalledError) if bound > 0 else contextlib.nullcontext():
                    pipeline.train_step((x, np.float64(bound)), 2 * x)
        return layer.state_dict()

    assert_same(run(-9, 9, -9), run(-9, -9), 0)


@pytest.mark.parametrize("is_eager", [False, True])
def test_new_workers_sum_the_norm_in_the_same_order(reaper, monkeypatch, is_eager):
    """The snapshot falls between a backward pass and its update, which the replay begins with."""

    def is_full(journal):
        return any(isinstance(change, KeptCall) for change in journal.changes)

    def run(*ticks):
        layer = case.layer()
        optimizer = distrt.optim.SGD(reversed(layer.parameters().values()), 1)
        with case.pipeline(layer, optimizer=optimizer, stages=1, clip_norm=0.01) as pipeline:
            for step in range(8):
                if step == 1:
                    reaper.kill_in(*ticks)
                if is_eager:
                    case.loss(layer(*case.inputs), *case.targets).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                else:
                    pipeline.train_step(case.inputs, case.targets)
        return layer.state_dict()

    case = mlp(rows=6, width=24)
    monkeypatch.setattr(Journal, "is_full", property(is_full))
    assert_same(run(1), run(), 0)
