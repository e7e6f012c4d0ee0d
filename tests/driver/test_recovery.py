import itertools

import numpy as np
import pytest

import distrt
from distrt.driver.cluster.inprocess import InProcessCluster
from distrt.driver.state import journal
from distrt.errors import ClusterError, WorkerLostError
from distrt.scheduler.schedules import SCHEDULES
from support.models import assert_same
from support.runs import batch, open_run, train, undisturbed


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_death_at_every_instruction_of_a_step_its_commit_and_a_save(reaper, tmp_path, schedule):
    settings = {"workers": 2, "schedule": schedule, "max_failures": 1000}
    expected, (layer, pipeline) = undisturbed(3, **settings), open_run(**settings)
    with pipeline:
        pipeline.save(tmp_path / "start")
        for tick in itertools.count(1):
            pipeline.restore(tmp_path / "start")
            losses, failures = train(pipeline, 1), pipeline._session.failures
            reaper.kill_in(tick)
            losses += train(pipeline, 2)
            pipeline.save(tmp_path / "middle")
            reaper.kill_in()
            assert_same((losses + train(pipeline, 3), layer.state_dict()), expected, 0)
            if pipeline._session.failures == failures:
                break
    assert tick > 20


@pytest.mark.parametrize("seed", range(6))
def test_deaths_before_any_checkpoint_during_recovery_and_while_closing(reaper, monkeypatch, seed):
    monkeypatch.setattr(journal, "MOST_STEPS", 3)
    settings = {"stages": 2, "replicas": 1 + seed % 2, "max_failures": 12}
    expected, (layer, pipeline) = undisturbed(12, **settings), open_run(**settings)
    reaper.kill_in(*np.random.default_rng(seed).integers(1, 350, 8))
    with pipeline:
        losses = train(pipeline, 12)
        assert len(pipeline._session.recovery.journal.entries) < 25
        reaper.kill_in(1)
    assert pipeline._session.failures > 4
    assert_same((losses, layer.state_dict()), expected, 0)


def test_one_death_too_many_is_an_error_and_shows_no_stale_weights(reaper):
    layer, pipeline = open_run(stages=2, max_failures=1)
    with pipeline:
        train(pipeline, 3)
        reaper.kill_in(5, 40)
        with pytest.raises(WorkerLostError, match="max_failures=1"):
            train(pipeline, 4)
        with pytest.raises(WorkerLostError):
            layer.state_dict()
    with pytest.raises(WorkerLostError, match="was lost"):
        layer.state_dict()


def test_the_survivors_get_a_new_plan(reaper, monkeypatch, caplog):
    def restart(cluster, config, count, real=InProcessCluster.restart):
        if count > 2:
            raise ClusterError("no room")
        real(cluster, config, count)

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
        assert pipeline._session.failures == 1
    assert_same(np.array(outputs), np.array(expected), 0)


@pytest.mark.parametrize("tick", [8, 12, 40])
def test_a_death_too_many_during_the_replay_shows_no_earlier_weights(reaper, tick):
    """With replicas, a survivor has every weight as of some earlier step."""
    layer, pipeline = open_run(stages=1, replicas=2, max_failures=1)
    with pipeline:
        train(pipeline, 6)
        reaper.kill_in(1, tick + 10)
        with pytest.raises(WorkerLostError, match="max_failures=1"):
            train(pipeline, 7)
        with pytest.raises(WorkerLostError):
            train(pipeline, 7)
    for weight in layer.parameters().values():
        with pytest.raises(WorkerLostError, match="was lost"):
            weight.numpy()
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
                layer.set_state_dict({"c": np.eye(4) / (step + 1)})
            state = [one.loss for one in results], pipeline.step, layer.state_dict()
            return state, reaper.count - start, pipeline._session.failures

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
