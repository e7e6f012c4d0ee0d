import numpy as np
import pytest

from distrt import ops
from distrt.driver.state import journal
from distrt.errors import RestoredError
from support.models import assert_same
from support.runs import batch, open_run


def loss_of(layer, number):
    ids, labels = batch(number)
    return ops.cross_entropy(layer(ids), labels)


def test_a_step_that_is_run_again_after_the_error_counts_once(reaper):
    """With two batches to a step, dropout, running statistics, and no extra zero_grad."""

    def run(tick):
        layer, pipeline = open_run(stages=2, max_failures=1)
        optimizer, errors = pipeline._optimizer, []
        with pipeline:
            while pipeline.step < 3:
                if pipeline.step == 1 and tick and not errors:
                    reaper.kill_in(tick)
                try:
                    loss_of(layer, pipeline.step).backward()
                    loss_of(layer, 10 + pipeline.step).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                except RestoredError as error:
                    errors.append(str(error))
            assert pipeline._session.failures == bool(tick)
        return layer.state_dict(), errors

    expected, told = run(0)[0], []
    for tick in range(1, 80, 8):
        weights, errors = run(tick)
        assert_same(weights, expected, 0)
        told += errors
    assert "restored to step 1" in told[0]


def test_the_update_itself_survives_a_death(reaper):
    def run(*ticks):
        layer, pipeline = open_run(stages=2, max_failures=1)
        with pipeline:
            loss_of(layer, 0).backward()
            reaper.kill_in(*ticks)
            pipeline._optimizer.step()
            assert (pipeline.step, pipeline._session.failures) == (1, len(ticks))
        return layer.state_dict()

    assert_same(run(1), run(), 0)


def test_a_backward_pass_across_a_recovery_is_refused(reaper):
    layer, pipeline = open_run(stages=2, max_failures=1)
    with pipeline:
        loss_of(layer, 0).backward()
        loss = loss_of(layer, 1)
        reaper.kill_in(1)
        layer.state_dict()
        with pytest.raises(RestoredError, match="restored to step 0"):
            loss.backward()
        assert all(weight.grad is None for weight in layer.parameters().values())


def test_an_eager_loop_keeps_a_bounded_number_of_batches(monkeypatch):
    monkeypatch.setattr(journal, "MOST_STEPS", 2)
    layer, pipeline = open_run(stages=2, max_failures=1)
    with pipeline:
        for step in range(12):
            loss_of(layer, step).backward()
            pipeline._optimizer.step()
        assert len(pipeline._session.recovery.journal.entries) < 9


def test_statistics_move_once_if_a_save_falls_between_forward_and_backward(reaper, tmp_path):
    layer, pipeline = open_run(stages=2, max_failures=1)
    with pipeline:
        loss = loss_of(layer, 0)
        pipeline.save(tmp_path)
        loss.backward()
        expected = layer.state_dict()
        reaper.kill_in(1)
        assert_same(layer.state_dict(), expected, 0)
        assert pipeline._session.failures == 1
        assert np.any(expected["seen_mean"])


@pytest.mark.parametrize("between", ["save", "a full journal", "a recovery", "an assignment"])
@pytest.mark.parametrize("first_is_eager", [True, False])
def test_statistics_move_once_whatever_falls_within_a_step_that_is_run_again(
    reaper, monkeypatch, tmp_path, between, first_is_eager
):
    if between == "a full journal":
        monkeypatch.setattr(journal, "MOST_STEPS", 1)

    def begin(layer, pipeline):
        if first_is_eager:
            loss_of(layer, 1).backward()
        else:
            pipeline.forward_backward(*batch(1))
        return loss_of(layer, 2)

    def run(is_disturbed):
        layer, pipeline = open_run(stages=2, max_failures=1)
        with pipeline:
            pipeline.train_step(*batch(0))
            loss = begin(layer, pipeline) if is_disturbed else None
            if between == "an assignment":
                layer.parameters()["seen_mean"].set_value(np.arange(4.0))
            if is_disturbed:
                if between == "save":
                    pipeline.save(tmp_path)
                reaper.kill_in(1)
                if between == "a recovery":
                    layer.state_dict()
                with pytest.raises(RestoredError, match="restored to step 1"):
                    (loss if between == "a recovery" else loss_of(layer, 3)).backward()
            begin(layer, pipeline).backward()
            pipeline._optimizer.step()
        return layer.state_dict()

    assert_same(run(True), run(False), 0)
