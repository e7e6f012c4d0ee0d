"""Workers die in process: one that is killed fails every order from then on."""

import itertools
import threading

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.driver import journal
from distrt.driver.inprocess import InProcessCluster
from distrt.errors import ClusterError, RestoredError, WorkerLostError
from distrt.scheduler.schedules import SCHEDULES
from distrt.workers.watch import Watch
from distrt.workers.worker import Worker
from support.models import assert_same
from support.runs import batch, open_run, train, undisturbed


class Reaper:
    """Counts instructions and commands, and kills whichever worker reaches a chosen one."""

    def __init__(self, monkeypatch):
        self.count, self.deaths, self._dead, self._lock = 0, set(), set(), threading.Lock()
        advance, obey = Watch.advance, Worker._obey
        monkeypatch.setattr(Watch, "advance", lambda w, *a: self._tick(w) or advance(w, *a))
        monkeypatch.setattr(Worker, "_obey", lambda w, c: self._tick(w._watch) or obey(w, c))
        monkeypatch.setattr("distrt.workers.transport.inprocess.POLL_SECONDS", 0.002)

    def kill_in(self, *ticks):
        self.deaths = {self.count + tick for tick in ticks}

    def _tick(self, watch):
        with self._lock:
            self.count += 1
            if self.count in self.deaths:
                self._dead.add(watch)
        if watch in self._dead:
            raise WorkerLostError("a worker died")


@pytest.fixture
def reaper(monkeypatch):
    return Reaper(monkeypatch)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_death_at_every_instruction_of_a_step_its_commit_and_a_save(reaper, tmp_path, schedule):
    settings = {"workers": 2, "schedule": schedule, "max_failures": 1000}
    expected, (layer, pipeline) = undisturbed(3, **settings), open_run(**settings)
    with pipeline:
        pipeline.save(tmp_path / "start")
        for tick in itertools.count(1):
            pipeline.restore(tmp_path / "start")
            losses, failures = train(pipeline, 1), pipeline._runner.failures
            reaper.kill_in(tick)
            losses += train(pipeline, 2)
            pipeline.save(tmp_path / "middle")
            reaper.kill_in()
            assert_same((losses + train(pipeline, 3), layer.state_dict()), expected, 0)
            if pipeline._runner.failures == failures:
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
        assert len(pipeline._runner.recovery.journal.entries) < 25
        reaper.kill_in(1)
    assert pipeline._runner.failures > 4
    assert_same((losses, layer.state_dict()), expected, 0)


def test_eager_code_is_told_the_restored_step_and_carries_on(reaper):
    def run(tick):
        layer, pipeline = open_run(stages=2, max_failures=1)
        optimizer, errors = pipeline._optimizer, []
        with pipeline:
            while pipeline.step < 4:
                if pipeline.step == 2 and tick and not errors:
                    before = layer.state_dict()
                    reaper.kill_in(tick)
                try:
                    optimizer.zero_grad()
                    ids, labels = batch(pipeline.step)
                    ops.cross_entropy(layer.eval()(ids), labels).backward()
                    optimizer.step()
                except RestoredError as error:
                    errors.append(str(error))
                    assert_same(layer.state_dict(), before, 0)
        return layer.state_dict(), errors

    expected, _ = run(0)
    for tick in range(1, 28, 3):
        weights, (error,) = run(tick)
        assert "restored to step 2" in error
        assert_same(weights, expected, 0)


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
        assert pipeline._runner.failures == 1
    assert_same(np.array(outputs), np.array(expected), 0)
