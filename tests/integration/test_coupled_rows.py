"""Ops that mix rows give the result of one process when replicas divide the batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops
from distrt.errors import BatchCoupledError
from distrt.tracing.tensor import evaluator
from support.batch_models import WIDTH, case_of
from support.coupled_models import MIXES, contrastive, mixing, outcome, residual_network
from support.models import assert_same, gradients

pytestmark = pytest.mark.usefixtures("estimated_costs")


@pytest.mark.parametrize("name", MIXES)
def test_an_op_that_mixes_rows_is_exact_on_uneven_shares(name):
    case = mixing(MIXES[name])
    assert_same(outcome(case, replicas=3), outcome(case, microbatches=1))


@pytest.mark.parametrize("model", [contrastive, residual_network])
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (2, {"replicas": 3}),
        (4, {"replicas": 2, "stages": 2, "recompute": True, "schedule": "zero_bubble"}),
        (5, {"replicas": 2, "tensor_parallel": 2}),
    ],
    ids=str,
)
def test_models_are_exact_on_any_mesh(model, rows, settings):
    case = model(rows)
    assert_same(outcome(case, **settings), outcome(case, microbatches=1))


def test_an_eager_call_on_inputs_that_need_no_gradient_equals_the_tape():
    case = residual_network()
    layer, tensors = case.layer(), case.tensors()
    with case.pipeline(layer, stages=1, replicas=2):
        ops.cross_entropy(layer(*case.inputs), *case.targets).backward()
    case.eager_loss(tensors).backward()
    assert_same(gradients(layer.parameters()), gradients(tensors))
    assert_same(layer.state_dict(), {name: one.numpy() for name, one in tensors.items()})


def test_padded_lengths_give_the_results_of_the_true_ones():
    case = contrastive(rows=3)
    with case.pipeline(stages=1, replicas=2) as pipeline:
        for length in (41, 42, 19, 22):
            ids = np.random.default_rng(length).integers(9, size=(3, length))
            case.inputs = case.inputs[0], ids
            assert_same(pipeline.forward_backward(case.inputs).loss, case.reference()[0])
        assert len(pipeline._session.plans._plans) == 3


def test_mixed_precision_stays_near_float32():
    case = residual_network(dtype=np.float32)
    loss, _, _, state = outcome(case, replicas=2, precision="bfloat16")
    expected_loss, _, _, expected_state = outcome(case, microbatches=1)
    assert_same((loss, state), (expected_loss, expected_state), 0.02)


@pytest.mark.parametrize("shape", [(5, 2, 5000), (5, 2, 3), (5, 2)], ids=str)
def test_a_small_variance_beside_a_large_mean_is_accurate_in_float32(shape):
    def fn(p, x):
        return ops.batch_norm(x, p["mean"], p["variance"], momentum=0)

    x = (1e4 + np.random.default_rng(0).normal(size=shape)).astype(np.float32)
    layer = distrt.trace(fn, {name: np.ones(2, np.float32) for name in ("mean", "variance")})
    with distrt.Pipeline(layer, stages=1, replicas=3, cluster="inprocess"):
        layer(x)
    axes = (0, *range(2, x.ndim))
    assert_allclose(layer.state_dict()["variance"], x.var(axes, np.float64), rtol=1e-6)
    assert_allclose(layer.state_dict()["mean"], x.mean(axes, np.float64), rtol=1e-7)


def test_a_statistic_may_be_any_function_of_the_rows():
    def fn(p, x):
        h = x @ p["a"]
        for name, new in {"total": h.sum(0), "peak": h.max(0), "last": h}.items():
            evaluator().assign(p[name], ops.stop_gradient(new))
        return h

    case = case_of(fn, [(5, WIDTH)], [(5, WIDTH)], total=(WIDTH,), peak=(WIDTH,), last=(5, WIDTH))
    state, h = outcome(case, replicas=3)[-1], case.inputs[0] @ case.weights["a"]
    assert_same((state["total"], state["peak"], state["last"]), (h.sum(0), h.max(0), h))


def test_several_microbatches_are_refused_with_replicas_as_advice(caplog):
    case = residual_network(rows=8)
    for replicas in (1, 2):
        with pytest.raises(BatchCoupledError, match=r"microbatches=1.* with replicas"):
            case.run(stages=1, replicas=replicas, microbatches=2)
    with case.pipeline(stages=1, replicas=2) as pipeline:
        plan = pipeline.plan(case.inputs, case.targets)
    assert (plan.replicas, plan.microbatches) == (2, 1)
    assert "Using one micro-batch for each replica" in caplog.text
