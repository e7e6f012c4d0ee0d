import contextvars

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distrt
from distrt import errors, ops
from distrt.ir.evaluate import evaluate
from distrt.ir.modes import EVAL
from distrt.ir.stopping import STOP_CHECK
from distrt.ir.types import TensorType
from distrt.ops import control
from distrt.tracing.tensor import EAGER, Tensor
from distrt.tracing.trace import Trace
from support.differences import assert_gradients
from support.splitting import in_microbatches, traced

X = np.random.default_rng(0).uniform(0.5, 1, (2, 3))
W = np.random.default_rng(1).normal(size=(3, 3))


def names(program):
    return [operation.name() for operation in program.operations]


def replayed(program):
    """The program as a function of eager tensors, so that the tape uses each op's own rule."""

    def run(*tensors):
        values = dict(zip(program.inputs, tensors, strict=True))
        for operation in program.operations:
            results = EAGER.apply(operation.op, [values[v] for v in operation.operands])
            values.update(zip(operation.results, results, strict=True))
        return [values[value] for value in program.outputs]

    return run


def branch(x, w):
    scaled = 2 * w
    return ops.cond(x.sum() > 0, lambda h: [ops.tanh(h @ scaled), h], lambda h: [h * h, h @ w], [x])


def doubling(x, w):
    """Takes three turns for `X`."""

    def body(x, total, turns):
        return 2 * x, total + ops.tanh(x @ w) * turns, turns + 1

    return ops.while_loop(lambda x, *_: x.max() < 4.1, body, [x, ops.sin(x), 1])


def nested(x, w):
    def body(x):
        return ops.cond(x.max() < 1.5, lambda: x + 1 + doubling(x, w)[1] ** 2 / 99, lambda: 3 * x)

    return ops.while_loop(lambda x: x.max() < 9, body, [x])


@pytest.mark.parametrize(
    ("function", "x", "name"),
    [
        (branch, X, "cond"),
        (branch, -X, "cond"),
        (doubling, X, "while"),
        (doubling, 9 * X, "while"),
        (nested, X, "while"),
    ],
)
def test_one_traced_op_gives_the_eager_results_and_the_true_gradients(function, x, name):
    program, arrays = traced(function, [x, W])
    assert names(program).count(name) == 1
    results = evaluate(cloudpickle.loads(cloudpickle.dumps(program)), arrays)
    for actual, expected in zip(results, function(Tensor(x), Tensor(W)), strict=True):
        assert_allclose(actual, expected.numpy(), strict=True)
    assert_gradients(replayed(program), x, W)
    assert_gradients(function, x, W)


def test_the_number_of_turns_follows_the_data():
    program, _ = traced(doubling, [X, W])
    turns = [evaluate(program, {"x0": gain * X, "x1": W})[2] - 1 for gain in (1, 4, 9)]
    assert turns == [3, 1, 0]


def test_known_conditions_leave_no_op_so_shapes_may_change_and_rows_split():
    def grow(x):
        x = ops.cond(x.ndim == 2, lambda: x, lambda: 1 / 0)
        return ops.while_loop(lambda n, x: n < 2, lambda n, x: [n + 1, ops.tile(x, 2)], [0, x])[1]

    assert_array_equal(in_microbatches(grow, [X])[0], np.tile(X, 4))


def test_a_long_known_loop_stops_unrolling(monkeypatch):
    monkeypatch.setattr(control, "UNROLL_LIMIT", 2)
    program, arrays = traced(
        lambda x: ops.while_loop(lambda n, x: n < 9, lambda n, x: [n + 1, 2 * x], [0, x])[1], [X]
    )
    assert names(program).count("multiply") == 2
    assert_array_equal(evaluate(program, arrays)[0], 512 * X)


def test_a_parameter_from_a_closure_is_not_taken_for_a_known_condition():
    flag = Tensor(True)
    with Trace() as trace:
        trace.parameter("flag", flag.type, flag)
        program = trace.finish({"y": ops.cond(flag, lambda: 1.0, lambda: 2.0)})
    assert evaluate(program, {"flag": np.array(False)}) == [2]


def dropped_sum(x, turns):
    def body(turn, total):
        return turn + 1, 2 * total + ops.cond(turns > 0, lambda: ops.dropout(x), lambda: x) / 2

    return ops.while_loop(lambda turn, _: turn < turns, body, [0, 0 * x])[1]


def test_dropout_in_a_loop_follows_the_mode_and_the_context_and_differs_each_turn():
    program, arrays = traced(dropped_sum, [np.ones(200), 3])
    first, second = (evaluate(program, arrays | {"@context": np.array([n, 0])})[0] for n in (1, 2))
    assert set(first) == set(range(8))  # each turn's mask is one bit
    assert (first != second).any()
    assert set(evaluate(*traced(dropped_sum, [np.ones(200), 3], modes=EVAL))[0]) == {3.5}


def test_the_gradient_of_a_loop_replays_the_same_masks():
    program, _ = traced(dropped_sum, [np.ones(50), 3])
    (loop,) = (operation for operation in program.operations if operation.name() == "while")
    x = Tensor(np.ones(50), stop_gradient=False)
    start = map(Tensor, [True, 0, np.zeros(50), [5, 0]])  # the last is the context
    fixed = [{"x0": x, "x1": Tensor(3)}[value.name] for value in loop.operands[4:]]
    y = EAGER.apply(loop.op, [*start, *fixed])[1]
    y.backward()
    assert_array_equal(x.grad, y)


@pytest.mark.parametrize("turns", [0, 3])
def test_running_statistics_are_updated_by_the_turns_and_branches_that_run(turns):
    def function(x, turns, mean, variance):
        def body(turn, x):
            y = ops.cond(turn != 1, lambda: ops.batch_norm(x + turn, mean, variance), lambda: x)
            return turn + 1, y + mean

        return ops.while_loop(lambda turn, _: turn < turns, body, [0, x])[1]

    state = [Tensor(np.zeros(3)), Tensor(np.ones(3))]
    actual = evaluate(*traced(function, [X, turns], [tensor.numpy() for tensor in state]))
    for one, other in zip(actual, [function(Tensor(X), turns, *state), *state], strict=True):
        assert_allclose(one, other)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x), r"one element, got bool\[2, 3\]"),
        (lambda x: ops.cond(x[0, 0], lambda: x, lambda: x.T), r"\[2, 3\]\) and \(float64\[3, 2\]"),
        (lambda x: ops.cond(x[0, 0], lambda: x, lambda: x > 0), "the same shapes and dtypes"),
        (lambda x: ops.while_loop(ops.sum, lambda x: [x[0]], [x]), "the body to keep"),
        (lambda x: ops.while_loop(ops.sum, lambda x: [x, x], [x]), "1 values, got 2"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(function, message):
    with pytest.raises(errors.DistrtError, match=message):
        traced(function, [X])


def test_a_value_cannot_leak_out_of_a_branch():
    with Trace() as trace:
        x, leaked = trace.input("x", TensorType.of(X)), []
        ops.cond(x.sum(), lambda: [leaked.append(-x) or x], lambda: [x])
        with pytest.raises(errors.ProgramError, match="outside the call that made it"):
            ops.exp(leaked[0])


def endless(x, bound):
    return ops.while_loop(lambda h: h.max() < bound, lambda h: [ops.tanh(h)], [x])[0]


def endless_inside(x, bound):
    def body(h):
        return [ops.cond(bound > 0, lambda: endless(h, bound), lambda: h) + 1]

    return ops.while_loop(lambda h: h.max() < 2, body, [x])[0]


@pytest.mark.parametrize("function", [endless, endless_inside])
def test_the_timeout_stops_an_endless_loop_and_the_worker_goes_on(function):
    layer = distrt.trace(lambda p, x, bound: function(x @ p["w"], bound), {"w": np.eye(3)})
    with distrt.Pipeline(layer, cluster="inprocess", stages=1, microbatches=1, timeout=2):
        expected = layer(X, -9.0).numpy()
        with pytest.raises(errors.StalledError, match="stuck at while"):
            layer(X, 9.0)
        assert_array_equal(layer(X, -9.0), expected)


def test_each_turn_of_both_passes_asks_whether_to_stop():
    program, _ = traced(doubling, [X, W])
    asked = []

    def run():
        STOP_CHECK.set(lambda: asked.append(None))
        total = replayed(program)(Tensor(X), Tensor(W, stop_gradient=False))[1]
        assert len(asked) == 3
        total.backward()
        assert len(asked) >= 9  # the three turns again, and then in reverse

    contextvars.copy_context().run(run)
