"""Real exports give the outputs and gradients that Paddle recorded, however they are cut."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt.errors import ArgumentError, BatchCoupledError
from support.paddle_records import (
    ZOO,
    assert_close,
    assert_gradients,
    assert_outputs_and_gradients,
    inputs_of,
    prefixed,
    recorded,
)

ROWWISE = ["mlp", "lenet", "resnet", "encoder", "gpt", "lstm", "gru"]
COUPLED = ["branch", "loop"]  # whose course depends on the whole batch
FORMATS = pytest.mark.parametrize("folder", ["", "legacy/"], ids=["json", "pdmodel"])


def pipeline(layer, **settings):
    return distrt.Pipeline(layer, cluster="inprocess", **settings)


@FORMATS
@pytest.mark.parametrize("name", ROWWISE + COUPLED)
@pytest.mark.parametrize(("stages", "microbatches"), [(1, 1), (2, 3), (3, 2)])
def test_a_model_gives_paddles_outputs_and_gradients(folder, name, stages, microbatches):
    layer = distrt.load(ZOO / f"{folder}{name}")
    with pipeline(layer, stages=stages, microbatches=1 if name in COUPLED else microbatches):
        for variant in ("", "alt_"):
            assert_outputs_and_gradients(layer, recorded(folder + name, variant))


@pytest.mark.parametrize("name", ["lenet", "encoder", "gpt"])
@pytest.mark.parametrize("shards", [2, 3])
def test_a_model_gives_paddles_outputs_and_gradients_on_shards(name, shards):
    layer = distrt.load(ZOO / name)
    with pipeline(layer, stages=1, tensor_parallel=shards):
        assert_outputs_and_gradients(layer, recorded(name))


@FORMATS
@pytest.mark.parametrize("name", ROWWISE + COUPLED)
def test_a_loss_in_the_last_stage_gives_paddles_gradients(folder, name):
    def loss(output, weights):
        return ((output[0] if isinstance(output, tuple) else output) * weights).sum()

    layer, record = distrt.load(ZOO / f"{folder}{name}"), recorded(folder + name, "alt_")
    with pipeline(layer, loss=loss, stages=2, microbatches=1 if name in COUPLED else 3) as cut:
        result = cut.forward_backward(inputs_of(record), record["cot_0"])
    assert_allclose(result.loss, (record["out_0"] * record["cot_0"]).sum(), rtol=1e-4, atol=1e-4)
    leaves = {f"grad_{key}": weight for key, weight in layer.parameters().items()}
    assert_gradients(leaves, {key: record[key] for key in record if key.startswith("grad_")})


@FORMATS
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_training_mode_uses_and_records_batch_statistics_if_asked(folder, stages):
    layer = distrt.load(ZOO / f"{folder}resnet", batch_statistics=True).train()
    record = recorded(f"{folder}resnet", "train_")
    with pipeline(layer, stages=stages):
        assert_outputs_and_gradients(layer, record)
    state, expected = layer.state_dict(), prefixed(record, "state_")
    assert len(expected) == 16
    for name, statistic in expected.items():
        assert_close(state[name], statistic, name=name)


@FORMATS
def test_training_mode_keeps_global_statistics_and_so_splits_the_batch(folder):
    layer = distrt.load(ZOO / f"{folder}resnet").train()
    before = layer.state_dict()
    with pipeline(layer, stages=2, microbatches=2):
        assert_outputs_and_gradients(layer, recorded(f"{folder}resnet"))
    np.testing.assert_equal(layer.state_dict(), before)


def test_batch_statistics_is_refused_for_other_formats():
    with pytest.raises(ArgumentError, match="for Paddle models"):
        distrt.load("model.onnx", batch_statistics=True)


@FORMATS
def test_training_mode_turns_dropout_back_on(folder):
    layer, record = distrt.load(ZOO / f"{folder}mlp"), recorded("mlp")
    assert np.abs(layer.train()(record["in_0"]).numpy() - record["out_0"]).max() > 1e-2
    assert_close(layer.eval()(record["in_0"]), record["out_0"])


@pytest.mark.parametrize("name", COUPLED)
def test_a_course_that_depends_on_the_whole_batch_refuses_microbatches(name):
    layer = distrt.load(ZOO / name)
    with pipeline(layer, stages=2, microbatches=2), pytest.raises(BatchCoupledError):
        layer(*inputs_of(recorded(name)))


@FORMATS
def test_a_tied_weight_that_is_stored_once_serves_two_stages(folder):
    layer, (tokens,) = distrt.load(ZOO / f"{folder}gpt"), inputs_of(recorded("gpt"))
    whole = layer(tokens).numpy()
    with pipeline(layer, stages=2) as cut:
        first, last = (set(stage.parameters) for stage in cut.plan(tokens).stage_summaries)
        assert first & last == {"embedding_0.w_0"}
        assert_close(layer(tokens), whole, 1e-6)


@FORMATS
def test_the_gradient_of_a_loop_of_three_turns_matches_finite_differences(folder):
    layer, random = distrt.load(ZOO / f"{folder}loop"), np.random.default_rng(0)
    x, weights = random.uniform(1.5, 2, (4, 6)).astype(np.float32), random.normal(size=(4, 3))
    y, turns = layer(x)
    assert turns.item() == 3
    (y * weights).sum().backward()
    for name, weight in layer.parameters().items():
        start, gradient = weight.numpy(), weight.grad.numpy()
        direction, losses = random.normal(size=weight.shape), []
        for step in (2e-3, -2e-3, 0):
            weight.set_value(start + step * direction)
            losses.append((layer(x)[0].numpy() * weights).sum())
        slope = (losses[0] - losses[1]) / 4e-3
        assert_allclose((gradient * direction).sum(), slope, rtol=5e-3, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("name", ["multi", "multi_split"])
def test_functions_share_their_parameters_on_one_pipeline(name):
    layer = distrt.load(ZOO / name)
    assert layer.function_names() == ["forward", "encode", "score"]
    assert len(layer.parameters()) == 6
    assert layer.function_info("score").input_names() == ["z"]
    with pipeline(layer, stages=2, microbatches=2) as cut:
        assert set(layer.engine_map().values()) == {cut}
        for function in layer.function_names():
            stem = name if function == "forward" else f"{name}.{function}"
            for variant in ("", "alt_"):
                assert_outputs_and_gradients(layer, recorded(stem, variant), function)


def test_properties_become_attributes():
    expected = {"latent": 3, "threshold": 0.5, "title": "codec", "offsets": [8, -3]}
    expected |= {"scales": [0.25, 2.0], "labels": ["no", "yes"]}
    layer = distrt.load(ZOO / "multi")
    assert {name: layer.attribute(name) for name in expected} == expected
