import numpy as np
import pytest

import distrt
from distrt.errors import ArgumentError, BatchCoupledError, ProgramError
from support.models import assert_same, mlp

CASE = mlp()
(X,), (Y,) = CASE.inputs, CASE.targets
MISTAKES = {
    "the layer's output and 0 targets": lambda pipeline, _: pipeline.forward_backward(X),
    "the layer's output and 2 targets": lambda pipeline, _: pipeline.plan(X, (Y, Y)),
    "a tuple in the loss's order": lambda pipeline, _: pipeline.forward_backward(X, {"y": Y}),
    "an iterable": lambda pipeline, _: list(pipeline.map(None)),
    "got NoneType": lambda pipeline, _: pipeline.save(None),
    "empty text": lambda pipeline, _: pipeline.restore(""),
    "text or a Path": lambda _, layer: layer.save(3),
    "got list": lambda *_: distrt.load([]),
    "a mapping from names": lambda _, layer: layer.set_state_dict([X]),
    "no function": lambda _, layer: layer.function([]),
    "a Python function": lambda *_: distrt.trace(max, {}),
    "X to hold Tensors": lambda _, layer: distrt.run_program(
        3, None, [distrt.Tensor(name="out")], global_block=layer.program(X).block()
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error_of_ours(message):
    layer = CASE.layer()
    with CASE.pipeline(layer) as pipeline, pytest.raises(ArgumentError, match=message):
        MISTAKES[message](pipeline, layer)


def test_a_layer_inside_a_loss_is_refused_with_what_to_do():
    teacher = CASE.layer()
    with pytest.raises(ProgramError, match="pass its output as an input or a target"):
        CASE.run(loss=lambda output, y: (output - teacher(y)).sum())


def test_each_signature_keeps_its_own_form_of_output():
    def model(p, x, labels=None):
        return {"x": x * p["a"]} if labels is None else ((x - labels).sum(), x)

    layer = distrt.trace(model, {"a": np.array(2.0)})
    for _ in range(2):
        assert_same(layer(X)["x"].numpy(), 2 * X)
        assert_same(layer(X, Y)[0].item(), (X - Y).sum())


def test_map_yields_the_batches_before_one_that_cannot_be_planned():
    def model(p, x):
        h = x * p["a"]
        return h - h.mean(0) if x.shape[0] == 5 else h

    layer = distrt.trace(model, {"a": np.ones(6)})
    with distrt.Pipeline(layer, cluster="inprocess", microbatches=2) as pipeline:
        outputs = pipeline.map([X, X[:5]])
        assert_same(next(outputs).numpy(), X)
        with pytest.raises(BatchCoupledError):
            next(outputs)


def test_an_eager_update_on_a_pipeline_skips_a_gradient_that_is_not_finite(caplog):
    layer = CASE.layer()
    with CASE.pipeline(layer, stages=2) as pipeline:
        (layer(X).sum() * np.nan).backward()
        distrt.optim.SGD(layer.parameters(), 0.1).step()
        assert (pipeline.step, "not finite" in caplog.text) == (0, True)
    assert_same(layer.state_dict(), CASE.weights, 0)
