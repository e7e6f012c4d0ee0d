"""Whole models: what is a weight, pipelines, and gradients."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import distrt
from support.onnx_models import (
    assert_outputs,
    classifier,
    constant,
    encoder,
    load,
    model,
    node,
    normal,
    padded_tokens,
    reference,
)


def trainable(layer):
    return {name for name, weight in layer.parameters().items() if not weight.stop_gradient}


def test_an_encoder_runs_in_micro_batches_at_any_batch_and_length(tmp_path):
    proto = encoder()
    layer = load(proto, tmp_path)
    with distrt.Pipeline(layer, stages=2, microbatches=3, cluster="inprocess") as pipeline:
        for lengths in ([6, 1, 4, 6, 2], [2, 2], [1]):
            inputs = padded_tokens(lengths)
            assert_outputs(layer, inputs, reference(proto, inputs), 1e-4)
        assert pipeline.plan(padded_tokens([6, 1, 4, 6, 2])).microbatches == 3


def test_gradients_on_two_stages_match_differences_of_the_reference(tmp_path):
    proto, inputs = encoder(dtype=np.float64), padded_tokens([5, 1, 3])
    layer, target = load(proto, tmp_path), normal(3, 5, 8, dtype=np.float64)
    settings = {"cuts": ["layer.1"], "microbatches": 2, "cluster": "inprocess"}
    with distrt.Pipeline(layer, loss=distrt.ops.mse_loss, **settings) as pipeline:
        pipeline.forward_backward(inputs, target)
    weights = layer.state_dict()
    assert trainable(layer) == {tensor.name for tensor in proto.graph.initializer}
    direction = {
        n: normal(*w.shape, seed=i, dtype=w.dtype) for i, (n, w) in enumerate(weights.items())
    }

    def loss(step):
        for tensor in proto.graph.initializer:
            moved = weights[tensor.name] + step * direction[tensor.name]
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
        return ((reference(proto, inputs)[0] - target) ** 2).mean()

    slope = sum((w.grad.numpy() * direction[name]).sum() for name, w in layer.parameters().items())
    # The reference works `Erf` out in float32, which limits how small the step can be.
    assert_allclose(slope, (loss(1e-4) - loss(-1e-4)) / 2e-4, rtol=1e-3)


def test_weights_in_constant_nodes_train_and_settings_do_not(tmp_path):
    layer = load(classifier(), tmp_path)
    weights = {"conv.w_0", "conv.b_0", "bn.scale", "bn.offset", "fc.w_0", "fc.b_0"}
    assert trainable(layer) == weights
    assert layer.parameters().keys() - weights == {"bn.mean", "bn.variance"}


@pytest.mark.parametrize(
    "value",
    [
        np.tri(3, dtype=np.float32),
        np.triu(np.full((3, 3), -np.inf, np.float32), 1),
        np.triu(np.full((3, 3), -1e4, np.float32), 1),
        np.float32(2),
        np.array([2], np.float32),
    ],
)
def test_masks_and_scalars_are_not_parameters(value, tmp_path):
    proto = model([node("Add", "x term", "y")], {"x": normal(3, 3)}, stored={"term": value})
    assert load(proto, tmp_path).parameters() == {}


def test_a_weight_that_looks_like_a_mask_still_trains(tmp_path):
    nodes = [node("MatMul", "x eye", "h"), node("Mul", "h ones", "y")]
    stored = {"eye": np.eye(3, dtype=np.float32), "ones": np.ones(3, np.float32)}
    proto = model(nodes, {"x": normal(2, 3)} | stored, stored=stored)  # listed as inputs too
    layer = load(proto, tmp_path)
    assert trainable(layer) == {"eye", "ones"}
    assert layer.function_info().input_names() == ["x"]


def test_torchs_constant_nodes_are_not_weights(tmp_path):
    nodes = [constant("frequencies", normal(3)), node("Mul", "x frequencies", "y")]
    proto = model(nodes, {"x": normal(2, 3)}, producer_name="pytorch")
    assert load(proto, tmp_path).parameters() == {}


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_trained_model_is_saved_as_the_reference_reads_it(mode, tmp_path):
    layer, inputs = load(classifier(), tmp_path), {"x": normal(5, 3, 6, 4)}
    getattr(layer, mode)()
    before, optimizer = layer.state_dict(), distrt.optim.SGD(layer.parameters(), lr=0.005)
    settings = {"loss": distrt.ops.mse_loss, "optimizer": optimizer, "cluster": "inprocess"}
    with distrt.Pipeline(layer, stages=2, **settings) as pipeline:
        losses = [pipeline.train_step(inputs, normal(5, 1)).loss for _ in range(3)]
        layer.save(tmp_path / "new" / "trained.onnx")
    assert losses[2] < losses[1] < losses[0]
    assert np.array_equal(layer.state_dict()["bn.mean"], before["bn.mean"]) == (mode == "eval")
    saved = onnx.load(tmp_path / "new" / "trained.onnx")
    assert_outputs(layer.eval(), inputs, reference(saved, inputs), 1e-4)
