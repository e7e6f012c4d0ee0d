"""Scaled accumulation, metrics and `eval_step`."""

from dataclasses import replace

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.driver.execution import Execution
from distrt.errors import ArgumentError, ShapeError
from support.models import assert_same, gradients, mlp, normalised, tied_gpt

SPLIT = {"stages": 2, "microbatches": 2, "replicas": 2}


def test_scaled_parts_of_a_batch_make_the_step_of_the_whole():
    case = mlp(depth=2)
    layer, (x,), (y,), (_, slopes) = case.layer(), case.inputs, case.targets, case.reference()
    optimizer = distrt.optim.SGD(layer.parameters(), lr=1)
    with case.pipeline(layer, optimizer=optimizer, stages=2, microbatches=2) as pipeline:
        first = pipeline.forward_backward(x[:3], y[:3], scale=3 / 8)
        last = pipeline.train_step(x[3:], y[3:], scale=5 / 8)
    assert_same(layer.state_dict(), {name: case.weights[name] - slopes[name] for name in slopes})
    assert_same(3 / 8 * first.loss + 5 / 8 * last.loss, case.reference()[0])
    assert_same(last.grad_norm**2, sum(np.sum(one**2) for one in slopes.values()))


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-6), ("float16", 1e-3)])
def test_the_scale_reaches_an_inputs_gradient(precision, tolerance):
    case = mlp(depth=2)
    case = replace(case, weights={name: w.astype(np.float32) for name, w in case.weights.items()})
    x, y = case.inputs[0].astype(np.float32), case.targets[0].astype(np.float32)
    expected = case.tensors() | {"x": distrt.Tensor(x, stop_gradient=False)}
    (case.loss(case.fn(expected, expected["x"]), y) * -0.25).backward()
    layer, given = case.layer(), distrt.Tensor(x, stop_gradient=False)
    with case.pipeline(layer, stages=2, precision=precision) as pipeline:
        assert not pipeline.forward_backward(given, y, scale=-0.25).skipped
        assert_same(gradients(layer.parameters() | {"x": given}), gradients(expected), tolerance)


@pytest.mark.parametrize("scale", [np.nan, "1", None])
def test_a_scale_must_be_a_finite_number(scale):
    case = mlp(depth=1)
    with case.pipeline() as pipeline, pytest.raises(ArgumentError, match="scale"):
        pipeline.forward_backward(case.inputs, case.targets, scale=scale)


def with_metrics(logits, labels):
    loss, counted, classes = ops.cross_entropy(logits, labels), labels >= 0, np.arange(11)
    right = logits.argmax(-1) == labels
    hits = (right[..., None] & (labels[..., None] == classes)).sum((0, 1))
    sizes = (labels[..., None] == classes).sum((0, 1))
    return {
        "accuracy": right.sum() / counted.sum(),
        "loss": loss,
        "perplexity": ops.exp(loss),
        "recall": (hits / ops.maximum(sizes, 1)).mean(),
        "peak": logits.max(),
        "size": ops.sqrt((logits**2).mean()),
        "tokens": counted.sum(),
        "undefined": loss * np.nan,
        "constant": 2,
    }


def in_numpy(case):
    logits, (labels,) = case.fn(case.tensors(), *case.inputs).numpy(), case.targets
    right = logits.argmax(-1) == labels
    return {
        "accuracy": right[labels >= 0].mean(),
        "perplexity": np.exp(case.reference()[0]),
        "recall": sum(right[labels == one].mean() for one in set(labels[labels >= 0])) / 11,
        "peak": logits.max(),
        "size": np.sqrt(np.mean(logits**2)),
        "tokens": np.sum(labels >= 0),
        "constant": 2,
    }


@pytest.fixture
def sent(monkeypatch):
    """The most elements of any output that has come to the driver. Logits count as too large."""
    sizes, commit = [], Execution.commit
    monkeypatch.setattr("distrt.api.metrics._MOST_SENT", 30)

    def noting(execution):
        sizes.extend(one.size for one in execution.outputs.values())
        commit(execution)

    monkeypatch.setattr(Execution, "commit", noting)
    return lambda: max(sizes)


@pytest.mark.parametrize("settings", [{"stages": 1, "microbatches": 1}, SPLIT], ids=str)
def test_metrics_are_those_of_the_whole_batch(settings, sent):
    case = tied_gpt(depth=1)
    layer, expected = case.layer(), in_numpy(case)
    assert expected["accuracy"]
    with case.pipeline(layer, loss=with_metrics, **settings) as pipeline:
        for step in pipeline.forward_backward, pipeline.eval_step:
            result = step(case.inputs, case.targets)
            metrics = dict(result.metrics)
            assert np.isnan(metrics.pop("undefined"))
            assert not result.skipped
            assert_same(metrics, expected, 1e-6)
            assert_same((result.loss, gradients(layer.parameters())), case.reference())
    assert sent() == 11


def test_a_models_own_scalars_are_metrics_and_its_logits_are_not_sent(sent):
    def model(p, x):
        y = x * p["w"]
        return {"logits": y, "loss": (y**2).mean(), "mean": y.mean()}

    layer = distrt.trace(model, {"w": np.array([2.0])})
    with distrt.Pipeline(layer, cluster="inprocess", microbatches=2) as pipeline:
        for x in np.arange(40.0)[:, None], np.ones((1, 1)):
            assert pipeline.forward_backward(x).metrics == {"mean": 2 * x.mean()}
    assert sent() == 1


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda out, y: {"error": out.sum()}, ArgumentError, "the key 'loss'"),
        (lambda out, y: {"loss": out.sum(), "gap": out - y}, ShapeError, "metric 'gap' to be one"),
    ],
)
def test_a_dict_needs_a_loss_and_single_numbers(loss, error, message):
    case = mlp(depth=1)
    with case.pipeline(loss=loss) as pipeline, pytest.raises(error, match=message):
        pipeline.eval_step(case.inputs, case.targets)


@pytest.mark.parametrize("case", [mlp(depth=2, dropout=0.5), normalised()], ids=["drop", "norm"])
def test_eval_step_is_in_eval_mode_and_leaves_training_as_it_was(case):
    def train(evaluates):
        layer = case.layer().train()
        optimizer = distrt.optim.Adam(layer.parameters(), lr=0.1)
        with case.pipeline(layer, optimizer=optimizer, stages=2, microbatches=1) as pipeline:
            for step in pipeline.forward_backward, pipeline.train_step, pipeline.train_step:
                if evaluates:
                    twin = distrt.trace(case.fn, layer.state_dict()).eval()
                    expected = case.loss(twin(*case.inputs), *case.targets).item()
                    assert_same(pipeline.eval_step(case.inputs, case.targets).loss, expected)
                step(case.inputs, case.targets)
            assert layer.training
            return pipeline.step, layer.state_dict()

    assert_same(train(evaluates=True), train(evaluates=False), 0)


def test_evaluating_first_leaves_a_cut_that_can_train():
    case = mlp(width=128, rows=2)
    layer = case.layer()
    optimizer = distrt.optim.Adam([layer.parameters()[name] for name in ("fc2.w", "fc3.w")])
    limit = 7 * case.weights["fc0.w"].nbytes  # the two that are trained take four each
    with case.pipeline(layer, optimizer=optimizer, stages=2, memory_limit=limit) as pipeline:
        before = pipeline.eval_step(case.inputs, case.targets)
        assert_same(pipeline.train_step(case.inputs, case.targets).loss, before.loss)
        assert pipeline.eval_step(case.inputs[0][:0], case.targets[0][:0]).skipped
