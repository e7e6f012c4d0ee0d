import _thread
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import (
    ArgumentError,
    ClosedError,
    IndexRangeError,
    OutOfMemoryError,
    ShapeError,
    StalledError,
)
from distrt.workers.worker import Worker
from support.hooks import hook
from support.models import Case, assert_same, gradients, mlp, normal, normalised, tied_gpt


def hooked(**callbacks):
    """The hook is in the second stage of `cuts=["b"]`."""
    middle = hook(**callbacks)
    x, y = normal(1, x=(4, 3), y=(4, 3)).values()
    weights = normal(0, a=(3, 3), b=(3, 3))
    return Case(lambda p, x: middle(ops.tanh(x @ p["a"]) @ p["b"]), weights, (x,), (y,))


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_error_names_its_place_and_leaves_no_gradient(phase):
    calls = []

    def fail_once(x):
        calls.append(x)
        if len(calls) == 7:
            raise ZeroDivisionError("boom")

    case = hooked(**{phase: fail_once})
    layer = case.layer()
    with case.pipeline(layer, cuts=["b"], microbatches=4) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        with pytest.raises(ZeroDivisionError, match=f"(?s)boom.*{phase}.*stage 1, micro-batch 2"):
            pipeline.forward_backward(case.inputs, case.targets)
        pipeline.forward_backward(case.inputs, case.targets)
    twice = {name: 2 * gradient for name, gradient in case.reference()[1].items()}
    assert_same(gradients(layer.parameters()), twice)


@pytest.mark.parametrize(
    ("settings", "role"),
    [
        ({"cuts": [1], "replicas": 2}, "stage 1 on worker 3"),
        ({"workers": 2, "schedule": "zero_bubble_v"}, "stage 1 and stage 2 on worker 1"),
    ],
)
def test_running_out_of_memory_names_the_stages_and_their_worker(monkeypatch, settings, role):
    def run(worker, *arguments):
        if role.endswith(f"worker {worker._index}"):
            raise MemoryError("no room")
        return with_room(worker, *arguments)

    with_room = Worker._run
    monkeypatch.setattr(Worker, "_run", run)
    with pytest.raises(OutOfMemoryError, match=rf"^{role} ran out of memory \(no room\)"):
        mlp().run(microbatches=2, **settings)


def test_an_op_that_runs_out_of_memory_is_named():
    with pytest.raises(OutOfMemoryError, match=r"memory at .*hook\d+.*stage 1, micro-batch 0"):
        hooked(forward=lambda x: np.empty(1 << 60, np.uint8)).run(cuts=["b"], microbatches=2)


def test_a_token_out_of_range_changes_no_parameter():
    case = tied_gpt()
    layer = case.layer()
    optimizer = distrt.optim.AdamW(layer.parameters())
    with case.pipeline(layer, optimizer=optimizer, stages=2) as pipeline:
        with pytest.raises(IndexRangeError):
            pipeline.train_step(case.inputs[0] + 5, case.targets)
        assert pipeline.step == 0
    assert_same((layer.state_dict(), gradients(layer.parameters())), (case.weights, {}), 0)


def test_a_step_that_is_not_finite_commits_nothing(caplog):
    case = normalised()
    layer = case.layer()
    optimizer = distrt.optim.AdamW(layer.parameters())
    with case.pipeline(layer, optimizer=optimizer, stages=2) as pipeline:
        result = pipeline.train_step(case.inputs, case.targets[0] * np.inf)
        assert (result.skipped, result.step) == (True, 0)
        assert "Skipping" in caplog.text
        assert_same(layer.state_dict(), case.weights, 0)
        assert_same(pipeline.train_step(case.inputs, case.targets).loss, case.reference()[0])


@pytest.mark.deadline
def test_a_slow_stage_is_waited_for():
    hooked(forward=lambda x: time.sleep(0.4)).check(cuts=["b"], microbatches=4, timeout=1.2)


@pytest.mark.deadline
def test_a_stuck_stage_is_reported_with_who_waits_on_whom():
    gate = threading.Event()
    case = hooked(forward=lambda x: gate.wait(60))
    with case.pipeline(cuts=["b"], microbatches=2, timeout=1) as pipeline:
        with pytest.raises(StalledError) as error:
            pipeline.forward_backward(case.inputs, case.targets)
        gate.set()
        assert_same(pipeline.forward_backward(case.inputs, case.targets).loss, case.reference()[0])
    assert error.match("worker 0 waits for worker 1, at the backward pass of stage 0")
    assert error.match(r"worker 1 is stuck at .*hook\d+.*stage 1, micro-batch 0")


def test_an_interrupt_leaves_the_last_committed_state():
    calls, gate = [], threading.Event()

    def interrupt(x):
        calls.append(x)
        if len(calls) == 3:
            _thread.interrupt_main()
            gate.wait(60)

    def weights_after(case, interrupted):
        layer = case.layer()
        optimizer = distrt.optim.Adam(layer.parameters())
        with case.pipeline(layer, optimizer=optimizer, cuts=["b"], microbatches=2) as pipeline:
            pipeline.train_step(case.inputs, case.targets)
            if interrupted:
                with pytest.raises(KeyboardInterrupt):
                    pipeline.train_step(case.inputs, case.targets)
                gate.set()
            pipeline.train_step(case.inputs, case.targets)
        return layer.state_dict()

    assert_same(weights_after(hooked(backward=interrupt), True), weights_after(hooked(), False), 0)


def test_a_closed_pipeline_says_so_and_the_layer_goes_on():
    case = mlp()
    layer = case.layer()
    with case.pipeline(layer, stages=2) as pipeline:
        output = layer(*case.inputs)
        with pytest.raises(ArgumentError, match="open pipeline"):
            case.pipeline(layer)
    pipeline.close()
    with pytest.raises(ClosedError):
        pipeline.forward_backward(case.inputs, case.targets)
    with pytest.raises(ClosedError, match="forward pass again"):
        output.sum().backward()
    assert_same(layer(*case.inputs).numpy(), output.numpy())


def test_calls_from_several_threads_are_all_counted():
    case = tied_gpt()
    layer = case.layer()

    def work(number):
        if number % 2:
            pipeline.forward_backward(case.inputs, case.targets)
        else:
            case.loss(layer(*case.inputs), *case.targets).backward()

    with case.pipeline(layer, stages=2) as pipeline, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    assert_same(gradients(layer.parameters()), {n: 12 * g for n, g in case.reference()[1].items()})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"loss": None}, ArgumentError, "expected a loss"),
        ({"loss": lambda output, y: output - y}, ShapeError, r"one .* number, got float64\[8, 6\]"),
        ({"loss": "mse"}, ArgumentError, "expected loss to be a function"),
        ({"microbatch": 2}, distrt.errors.ConfigError, "did you mean 'microbatches'"),
        ({"resources": {"CPU": 1}}, distrt.errors.ConfigError, "need Ray"),
    ],
)
def test_a_wrong_argument_says_what_was_expected(settings, error, message):
    with pytest.raises(error, match=message):
        mlp().run(**settings)
