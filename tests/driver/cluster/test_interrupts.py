"""Ctrl-C, at one function call of the driver after another."""

import inspect
import itertools
import signal
import sys

import pytest

from distrt import ops
from distrt.driver.cluster.interrupts import held_back
from support.models import assert_same, gradients
from support.runs import batch, open_run, train


def is_interrupted(action, at):
    """Ctrl-C comes as the action enters a function of the driver or the API, the `at`th time."""
    calls = itertools.count()

    def profile(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith(("distrt.driver", "distrt.api"))
        # A generator may be entered to be finalized, where Python drops every exception.
        is_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_ours and is_function and next(calls) == at:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("max_failures", [0, 1])
def test_a_step_happens_whole_or_not_at_all(max_failures):
    layer, pipeline = open_run(stages=2, max_failures=max_failures)
    twin, undisturbed = open_run(stages=2)
    with pipeline, undisturbed:
        train(pipeline, 1)
        for at in itertools.count(0, 3):
            if not is_interrupted(lambda: train(pipeline, pipeline.step + 1), at):
                break
            train(undisturbed, pipeline.step)
            assert_same(layer.state_dict(), twin.state_dict(), 0)
            assert gradients(layer.parameters()) == {}
        assert at > 50


def test_an_eager_update_happens_whole_or_not_at_all():
    (layer, pipeline), (twin, undisturbed) = open_run(stages=2), open_run(stages=2)
    with pipeline, undisturbed:
        for one in (layer, twin):
            ops.cross_entropy(one(batch(0)[0]), batch(0)[1]).backward()
        for at in itertools.count(0, 2):
            if not is_interrupted(pipeline._optimizer.step, at):
                break
            if undisturbed.step < pipeline.step:
                undisturbed._optimizer.step()
            assert_same(layer.state_dict(), twin.state_dict(), 0)
        assert at > 20


def test_closing_keeps_the_weights():
    for at in itertools.count(0, 13):
        layer, pipeline = open_run(stages=2)
        with pipeline:
            train(pipeline, 1)
            expected, was_interrupted = layer.state_dict(), is_interrupted(pipeline.close, at)
        assert_same(layer.state_dict(), expected, 0)
        assert pipeline not in layer.engine_map().values()
        if not was_interrupted:
            break
    assert at > 20


def test_a_second_ctrl_c_acts_at_once_and_the_handler_is_put_back():
    with held_back(through_waits=True):
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
