"""A check fails just when its condition does, whole or in micro-batches."""

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import BatchCoupledError, CheckError
from distrt.ir.evaluate import evaluate
from distrt.tracing.tensor import evaluator
from distrt.transforms.checks import spread_checks
from support.splitting import in_microbatches, traced

CONDITIONS = {
    "each": lambda x: x < 1,
    "all": lambda x: (x < 1).all(),
    "not any": lambda x: ~(x > 1).any(),
    "any of rows": lambda x: ~(x > 1).any(1).any(),
    "all of any": lambda x: (x < 1).any(1).all(),
    "and": lambda x: (x < 1).all() & (x > -1).all(),
    "nor": lambda x: ~((x > 1).any() | (x < -1).any()),
    "count": lambda x: (x > 1).sum() == 0,
    "count as a flag": lambda x: ~(x > 1).sum().astype(bool),
    "flag as a number": lambda x: (x < 1).all().astype("int64") >= 1,
    "always": lambda x: (x < 1).all().astype("int64") <= 1,
    "largest": lambda x: x.max() < 1,
    "smallest": lambda x: ~(x.min() < -1),
}
COUPLED = {
    "any": lambda x: (x > 1).any(),
    "or": lambda x: (x < 1).all() | (x > -1).all(),
    "few": lambda x: (x > 1).sum() <= 1,
    "one": lambda x: (x > 1).sum() == 1,
    "reaches": lambda x: x.max() > 1,
}
SAMPLES = np.random.default_rng(0).normal(size=(30, 4, 2)) * np.linspace(0.2, 3, 30)[:, None, None]


def checking(condition):
    def function(x):
        evaluator().check(condition(x), "out of bounds")
        return x * 2

    return function


def passes(run, *arguments):
    try:
        run(*arguments)
    except CheckError:
        return False
    return True


@pytest.mark.parametrize("name", CONDITIONS | COUPLED)
def test_a_spread_check_fails_just_when_its_condition_does(name):
    condition = (CONDITIONS | COUPLED)[name]
    program = spread_checks(traced(checking(condition), [SAMPLES[0]])[0])
    expected = [bool(np.all(condition(x))) for x in SAMPLES]
    assert [passes(evaluate, program, {"x0": x}) for x in SAMPLES] == expected
    assert name == "always" or len(set(expected)) == 2


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_check_on_every_row_splits(name):
    function = checking(CONDITIONS[name])
    expected = [bool(np.all(CONDITIONS[name](x))) for x in SAMPLES[::3]]
    assert [
        passes(in_microbatches, function, [x], (), spread_checks) for x in SAMPLES[::3]
    ] == expected


def test_a_check_on_the_sum_of_activations_is_not_made_on_pieces():
    with pytest.raises(BatchCoupledError):
        in_microbatches(checking(COUPLED["one"]), [SAMPLES[0]], (), spread_checks)


@pytest.mark.parametrize("inside_a_branch", [False, True])
def test_a_failed_check_leaves_a_pipeline_as_it_was(inside_a_branch):
    def model(p, x):
        hidden = ops.tanh(x @ p["a"])
        check = checking(lambda h: (abs(h) < 0.99).all())
        if inside_a_branch:
            return ops.cond(p["a"][0, 0] > 0, lambda: check(hidden), lambda: hidden) @ p["b"]
        check(hidden)
        return 2 * hidden @ p["b"]

    layer = distrt.trace(model, {"a": np.eye(2), "b": np.ones((2, 1))})
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1)
    good, bad = np.full((4, 2), 0.5), np.array([[0.5, 0.5]] * 3 + [[0.5, 9.0]])
    settings = {"stages": 2, "microbatches": 1 if inside_a_branch else 2, "cluster": "inprocess"}
    with distrt.Pipeline(layer, loss=lambda y: y.mean(), optimizer=optimizer, **settings) as pipe:
        with pytest.raises(CheckError, match="out of bounds"):
            pipe.train_step(bad)
        assert pipe.train_step(good).loss == pytest.approx(4 * np.tanh(0.5))
    np.testing.assert_allclose(layer.state_dict()["b"], 1 - 0.2 * np.tanh(0.5))
