"""Stored tensors that are more than plain weights: defaults, labelled ones and packed ones."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distrt
from distrt.errors import ArgumentError, UnsupportedOpError
from distrt.ir.types import TensorType
from distrt.opset.linalg import MatMul
from distrt.opset.packed import PackedMatMul, Unpack
from distrt.scheduler.passes import optimize
from support.onnx_models import assert_outputs, load, model, node, normal, reference

X, W, GAIN = normal(6, 4), normal(4, 3), normal(3)


def with_defaults():
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h gain", "g"), node("Tile", "g times", "y")]
    defaults = {"gain": np.full(3, 2, np.float32), "times": np.array([1, 1])}
    return model(nodes, {"gain": GAIN, "x": X} | defaults, stored={"w": W} | defaults)


def test_an_input_may_take_the_place_of_its_default(tmp_path):
    layer = load(with_defaults(), tmp_path)
    with distrt.Pipeline(layer, stages=2, cluster="inprocess"):
        for given in ({}, {"gain": GAIN}, {"times": [1, 2]}, {}):
            expected = np.tile(X @ W * given.get("gain", 2), given.get("times", 1))
            assert_allclose(layer(X, **given).numpy(), expected, atol=1e-5)


def test_a_default_is_trained_only_where_it_is_used(tmp_path):
    layer = load(with_defaults(), tmp_path)
    gain, optimizer = (
        distrt.Tensor(GAIN, stop_gradient=False),
        distrt.optim.SGD(layer.parameters(), 1),
    )
    with distrt.Pipeline(
        layer, loss=lambda y: y.sum(), optimizer=optimizer, cluster="inprocess"
    ) as run:
        layer(X, gain=gain).sum().backward()
        assert_allclose(gain.grad.numpy(), (X @ W).sum(0), rtol=1e-5)
        assert layer.parameters()["gain"].grad is None
        run.train_step({"x": X, "gain": GAIN})
        before = layer.state_dict()
        assert_array_equal(before["gain"], 2)
        run.train_step({"x": X})
    assert_allclose(layer.state_dict()["gain"], 2 - (X @ before["w"]).sum(0), rtol=1e-5)


def test_old_files_list_initializers_as_inputs_and_mean_nothing_by_it(tmp_path):
    proto = with_defaults()
    proto.ir_version = 3
    with pytest.raises(ArgumentError, match="no input 'gain'"):
        load(proto, tmp_path)(X, gain=GAIN)


def labelled(**kinds):
    nodes = [node("Sub", "x mean", "a"), node("MatMul", "a w", "b"), node("Mul", "b heat", "y")]
    proto = model(nodes, {"x": X}, stored={"mean": normal(4), "w": W, "heat": np.float32(2)})
    for name, kind in kinds.items():
        notes = proto.graph.value_info.add(name=name).metadata_props
        notes.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)
    return proto


def test_labels_decide_what_is_trained(tmp_path):
    proto = labelled(mean="BUFFER", w="BUFFER", heat="PARAMETER")
    frozen = {name: one.stop_gradient for name, one in load(proto, tmp_path).parameters().items()}
    assert frozen == {"mean": True, "w": True, "heat": False}


def test_what_was_stored_when_a_labelled_scalar_was_a_constant_still_opens(tmp_path):
    def training(layer):
        optimizer = distrt.optim.Adam(layer.parameters(), 0.1)
        return distrt.Pipeline(
            layer, loss=lambda y: y.sum(), optimizer=optimizer, cluster="inprocess"
        )

    with training(earlier := load(labelled(), tmp_path)) as run:
        run.train_step(X)
        run.save(tmp_path / "checkpoint")
        state, expected = earlier.state_dict(), run.train_step(X).loss
    assert "heat" not in state
    with training(layer := load(labelled(heat="PARAMETER"), tmp_path)) as run:
        run.train_step(X)
        run.restore(tmp_path / "checkpoint")
        assert run.train_step(X).loss == pytest.approx(expected)
    assert_allclose(layer.state_dict()["w"], earlier.state_dict()["w"], rtol=1e-6)
    assert layer.set_state_dict(state) == ([], [])


def narrow(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2])
def test_narrow_weights_stay_packed_and_are_saved_so(dtype, is_external, tmp_path):
    nodes = [
        node("DequantizeLinear", "codes scales zeros", "w", axis=0, block_size=2),
        node("QuantizeLinear", "x step zero", "q"),
        node("DequantizeLinear", "q step zero", "coarse"),
        node("MatMul", "coarse w", "y"),
    ]
    stored = {"codes": narrow(dtype, 5, 3), "zeros": narrow(dtype, 3, 3), "scales": normal(3, 3)}
    stored |= {"step": np.float32(0.1), "zero": np.array(1, dtype)}
    proto = model(nodes, inputs := {"x": normal(4, 5)}, stored=stored, opset=25)
    expected, path = reference(proto, inputs), tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=is_external, location="data", size_threshold=0)
    distrt.load(path).save(path)
    assert_outputs(layer := distrt.load(path), inputs, expected)
    assert layer.state_dict()["codes"].nbytes == -(-15 * ml_dtypes.iinfo(dtype).bits // 8)
    assert all(one.stop_gradient for one in layer.parameters().values())


@pytest.mark.parametrize("last", [[], [node("Neg", "y", "z")]])
def test_narrow_values_go_nowhere_but_to_a_conversion(last, tmp_path):
    stored = {"step": np.float32(1), "zero": np.array(0, ml_dtypes.int4)}
    nodes = [node("QuantizeLinear", "x step zero", "y"), *last]
    with pytest.raises(UnsupportedOpError, match="fewer than 8 bits"):
        load(model(nodes, {"x": X}, "z" if last else "y", stored), tmp_path)


def ops_run(layer, *inputs):
    """The kinds of op that are left once the program has been rewritten."""
    program = optimize(layer.program(*inputs), (), None)
    return {type(one.op) for one in program.operations}


def test_gradients_pass_through_packed_weights_and_may_reach_their_scales(tmp_path):
    numbers, scales, x = (
        narrow(ml_dtypes.uint4, 3, 32).astype(np.uint8),
        normal(3, 2),
        normal(2, 20),
    )
    stored = {"data": (numbers[:, ::2] + 16 * numbers[:, 1::2]).reshape(3, 2, 8), "scales": scales}
    sizes = {"K": 20, "N": 3, "block_size": 16}
    product = node("MatMulNBits", "x data scales", "y", domain="com.microsoft", **sizes)
    layer = load(model([product], {"x": x}, stored=stored), tmp_path)
    assert {name: one.type for name, one in layer.parameters().items()} == {
        name: TensorType.of(array) for name, array in stored.items()
    }
    assert ops_run(layer, x) & {PackedMatMul, Unpack, MatMul} == {PackedMatMul}
    weight = ((numbers - 8.0) * scales.repeat(16, 1))[:, :20]
    for is_frozen in (True, False):
        layer.parameters()["scales"].stop_gradient = is_frozen
        y = layer(tensor := distrt.Tensor(x, stop_gradient=False))
        y.sum().backward()
        assert_allclose(y.numpy(), x @ weight.T, rtol=1e-5)
        assert_allclose(tensor.grad.numpy()[0], weight.sum(0), atol=1e-5)
    terms = (numbers[:, :20] - 8.0) * x.sum(0)
    expected = np.add.reduceat(terms, [0, 16], axis=1)
    assert_allclose(layer.parameters()["scales"].grad.numpy(), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ((), {}),
        ((35,), {"axis": 0}),
        ((36,), {"axis": -1}),
        ((3, 36), {"axis": 0, "block_size": 16}),
        ((35, 3), {"axis": 1, "block_size": 16}),
    ],
)
def test_products_read_a_dequantised_matrix_as_it_is_stored(dtype, sizes, settings, tmp_path):
    nodes = [
        node("DequantizeLinear", "codes scales zeros", "w", **settings),
        node("MatMul", "x w", "h"),
        node("Gemm", "h w", "y", transB=1),
        node("Gather", "w ids", "rows"),
    ]
    stored = {"codes": narrow(dtype, 35, 36), "zeros": narrow(dtype, *sizes)}
    stored["scales"] = normal(*sizes) / (ml_dtypes.iinfo(dtype).max * np.float32(6))
    inputs = {"x": normal(4, 35), "ids": np.array([34, 0, 17, -2])}
    layer = load(proto := model(nodes, inputs, "y rows", stored, opset=25), tmp_path)
    assert_outputs(layer, inputs, reference(proto, inputs), 1e-4)
    assert ops_run(layer, *inputs.values()) & {PackedMatMul, MatMul} == {PackedMatMul}
