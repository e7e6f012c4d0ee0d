"""Ctrl-C and SIGTERM, at one function call of the driver after another."""

import functools
import gc
import inspect
import itertools
import signal
import sys
import threading

import pytest

from distrt import ops
from distrt.driver.cluster.interrupts import point_of_no_return, uninterrupted
from support.hooks import hook
from support.models import assert_same, gradients, mlp
from support.runs import batch, open_run, train, undisturbed


def is_interrupted(action, at, number=signal.SIGINT):
    """The signal comes as it enters a function of the driver or the API, the `at`th time."""
    calls = itertools.count()

    def profile(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith(("distrt.driver", "distrt.api"))
        # A generator may be entered to be finalized, where Python drops every exception.
        is_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_ours and is_function and next(calls) == at:
            signal.raise_signal(number)

    sys.setprofile(profile)
    try:
        action()
    except (KeyboardInterrupt, SystemExit):
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("max_failures", [0, "auto"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_step_happens_whole_or_not_at_all(max_failures, number):
    layer, pipeline = open_run(stages=2, max_failures=max_failures)
    twin, calm = open_run(stages=2)
    with pipeline, calm:
        train(pipeline, 1)
        for at in itertools.count(0, 3):
            if not is_interrupted(lambda: train(pipeline, pipeline.step + 1), at, number):
                break
            train(calm, pipeline.step)
            assert_same(layer.state_dict(), twin.state_dict(), 0)
            assert gradients(layer.parameters()) == {}
        assert at > 50


def test_an_eager_update_happens_whole_or_not_at_all():
    (layer, pipeline), (twin, calm) = open_run(stages=2), open_run(stages=2)
    with pipeline, calm:
        for one in (layer, twin):
            ops.cross_entropy(one(batch(0)[0]), batch(0)[1]).backward()
        for at in itertools.count(0, 2):
            if not is_interrupted(pipeline._optimizer.step, at):
                break
            if calm.step < pipeline.step:
                calm._optimizer.step()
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
    def action():
        point_of_no_return()
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    uninterrupted(action)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.fixture
def handle_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield functools.partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


def test_a_handler_that_saves_and_returns_sees_whole_steps(handle_sigterm, tmp_path):
    def save(*_):
        saved.append(pipeline.step)
        pipeline.save(tmp_path / str(len(saved)))

    handle_sigterm(save)
    saved, (layer, pipeline) = [], open_run(stages=2)
    with pipeline:
        assert signal.getsignal(signal.SIGTERM) is save
        for at in range(0, 90, 9):
            is_interrupted(lambda: train(pipeline, pipeline.step + 1), at, signal.SIGTERM)
    assert_same(layer.state_dict(), expected := undisturbed(10, stages=2)[1], 0)
    assert len(saved) == 10
    layer, pipeline = open_run(stages=2)
    with pipeline:
        for number in range(1, 11):
            pipeline.restore(tmp_path / str(number))
            train(pipeline, 10)
            assert_same(layer.state_dict(), expected, 0)


def test_a_call_that_a_handler_lets_go_on_is_repeated(handle_sigterm):
    def signal_once(x):
        if not seen:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            assert handled.wait(60)
        seen.append(x)

    seen, handled = [], threading.Event()
    handle_sigterm(lambda *_: handled.set())
    case, middle = mlp(), hook(forward=signal_once)
    plain = case.fn
    case.fn = lambda p, x: middle(plain(p, x))
    assert_same(case.run(stages=2, microbatches=1), mlp().reference())
    assert len(seen) == 2


def test_sigterm_has_distrts_handler_only_while_a_pipeline_is_open(handle_sigterm):
    gc.collect()  # pipelines that were never closed
    handle_sigterm(signal.SIG_DFL)
    with open_run()[1]:
        with open_run()[1]:
            pass
        with pytest.raises(SystemExit, match="143"):
            signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
