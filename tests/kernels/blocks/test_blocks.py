"""Branches and loops on a worker agree with eager Python, in memory that the plan knows."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops
from distrt.kernels.blocks import lowering
from distrt.kernels.blocks.steps import Branch, Copy, Repeat, Reverse, Run
from distrt.tracing.blocks import WhileGrad
from distrt.transforms.autodiff import differentiate

RANDOM = np.random.default_rng(0)
ONE_WORKER = {"cluster": "inprocess", "loss": ops.mse_loss, "stages": 1, "microbatches": 1}


def repeat(turns, body, *carried):
    start = [np.int64(0), *carried]
    return ops.while_loop(lambda i, *_: i < turns, lambda i, *x: [i + 1, *body(i, *x)], start)[1:]


def inner_loop(rows, i):
    return repeat(i % 3, lambda j, h: [ops.tanh(h) + rows[:, i - j]], rows[:, i])[0]


READS = {
    "take": lambda rows, i: rows[:, i],
    "repeated indices": lambda rows, i: rows[:, ops.stack([i, i, i // 2])].sum(1),
    "take along": lambda rows, i: ops.take_along_axis(rows, i.reshape(1, 1, 1), 1)[:, 0],
    "slice": lambda rows, i: rows[:, 1, ::-1] * i,
    "view": lambda rows, i: rows[:, ::-1].swapaxes(0, 1)[i],
    "reshape": lambda rows, i: rows.reshape(2, -1, 1, 3)[:, i, 0],
    "twice": lambda rows, i: rows[:, i] * rows[:, -1 - i],
    "branch": lambda rows, i: ops.cond(
        i % 2, lambda: rows[:, i], lambda: np.ones((2, 3), rows.dtype)
    ),
    "inner loop": inner_loop,
}


def reading(read):
    def function(params, x, turns):
        def body(i, h, rows):  # `rows` is handed on unchanged, as exported loops do
            return ops.tanh(h @ params["b"] + read(rows, i)), rows

        rows = x @ params["a"]
        return repeat(turns, body, rows[:, 0], rows)[0]

    return function


def problem(length, dtype=np.float64):
    weights = {name: (RANDOM.normal(size=(3, 3)) / 2).astype(dtype) for name in "ab"}
    return weights, RANDOM.normal(size=(2, length, 3)).astype(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 2e-4)])
@pytest.mark.parametrize("read", READS)
def test_gradients_match_eager_python_with_few_checkpoints(read, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(lowering, "checkpoint_count", lambda nbytes: 3)
    function, (weights, x) = reading(READS[read]), problem(11, dtype)
    layer = distrt.trace(function, weights)
    for turns in map(np.int64, (11, 0, 2)):
        eager = {name: distrt.Tensor(w, stop_gradient=False) for name, w in weights.items()}
        expected, actual = function(eager, distrt.Tensor(x), turns), layer(x, turns)
        assert_allclose(actual, expected, atol=tolerance)
        expected.backward(), actual.backward()
        for name, weight in layer.parameters().items():
            wanted = eager[name].grad
            assert_allclose(weight.grad, 0 if wanted is None else wanted, atol=tolerance)
            weight.clear_grad()


def largest_write(steps):
    """The most elements that any step of a turn touches."""
    sizes = [0]
    for step in steps:
        match step:
            case Run() if not (step.op.add_to and step.results[0].adds):
                sizes += [np.prod(place.view.shape) for place in step.results]
            case Copy():
                sizes.append(np.prod(step.target.view.shape))
            case Branch():
                sizes.append(largest_write([*step.if_true, *step.if_false]))
            case Repeat():
                sizes.append(largest_write(step.turn))
            case Reverse():
                sizes.append(largest_write([step.loop, *step.backward]))
    return max(sizes)


@pytest.mark.parametrize("read", READS)
def test_the_work_of_a_turn_is_the_same_however_many_rows_there_are(read):
    def work(length):
        weights, x = problem(length)
        program = distrt.trace(reading(READS[read]), weights).program(x, np.int64(0))
        (stage,) = differentiate([program], set(weights), {program.outputs[0].name})
        (loop,) = (one for one in stage.backward.operations if isinstance(one.op, WhileGrad))
        steps, _ = lowering.lower_block(loop.op, [value.type for value in loop.operands])
        return largest_write(step for step in steps if isinstance(step, Reverse))

    assert work(1000) == work(10)


def test_training_through_many_turns_stays_within_the_plan():
    def function(params, x, turns):
        return repeat(turns, lambda i, h: [ops.tanh(h * params["w"]) + x], x)[0]

    x = np.ones((256, 1024), np.float32)
    with distrt.Pipeline(distrt.trace(function, {"w": x[0] / 9}), **ONE_WORKER) as pipeline:
        pipeline.forward_backward((x, np.int64(1)), x)
        tracemalloc.start()
        try:
            pipeline.forward_backward((x, np.int64(60)), x)
            unplanned = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        planned = pipeline.plan((x, np.int64(1)), x).peak_bytes[0]
        assert unplanned < 3 * x.nbytes
        assert planned == pytest.approx(pipeline.workers[0].peak_bytes, rel=0.1)
        assert planned < 40 * x.nbytes
