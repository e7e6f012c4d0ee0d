"""What ONNX Runtime's quantisers write, against ONNX Runtime.

Weights of 8 bits get `reduce_range`, since the runtime's sums saturate on some processors.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

import distrt
from support.onnx_models import FLOAT, model, node, normal, write

RANDOM = np.random.default_rng(0)
IMAGES, IDS = {"x": normal(6, 3, 8, 8)}, RANDOM.integers(0, 21, (6, 5))


def runtime_node(*arguments, **attributes):
    return node(*arguments, domain="com.microsoft", **attributes)


def runtime_model(nodes, inputs, outputs="y", stored=None):
    proto = model(nodes, inputs, outputs, stored)
    proto.opset_import[1].domain = "com.microsoft"
    return proto


def typed(proto):
    for value in proto.graph.output:
        value.type.tensor_type.elem_type = FLOAT
    return proto


def weights(**shapes):
    return {name: normal(*shape, seed=len(name)) / 3 for name, shape in shapes.items()}


def classifier():
    nodes = [
        node("Conv", "x kernel shift", "a", pads=[1] * 4),
        node("LeakyRelu", "a", "b", alpha=0.2),
        node("Sigmoid", "a", "c"),
        node("Mul", "b c", "d"),
        node("Where", "mask d a", "e"),
        node("Conv", "e depthwise", "f", group=4, pads=[1] * 4),
        node("Relu", "f", "g"),
        node("Add", "g d", "h"),
        node("Resize", "h _ twice", "i"),
        node("Pad", "i pads", "j"),
        node("MaxPool", "j", "k", kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", "k", "m", kernel_shape=[2, 2]),
        node("Concat", "m c", "n", axis=1),
        node("GlobalAveragePool", "n", "o"),
        node("Flatten", "o", "p"),
        node("MatMul", "p mix", "q"),
        node("Gemm", "q head head_bias", "y", transB=1),
        node("Softmax", "y", "shares"),
    ]
    stored = weights(kernel=(4, 3, 3, 3), shift=(4,), depthwise=(4, 1, 3, 3), mix=(8, 8))
    stored |= weights(head=(5, 8), head_bias=(5,)) | {"mask": np.tri(8, dtype=bool)}
    stored |= {"twice": np.float32([1, 1, 2, 2]), "pads": np.int64([0, 0, 1, 1] * 2)}
    return typed(runtime_model(nodes, IMAGES, "y shares", stored))


def language_model(width=40):
    nodes = [node("Gather", "table ids", "h"), node("MatMul", "h w", "y")]
    stored = weights(table=(21, width), w=(width, 7))
    return typed(runtime_model(nodes, {"ids": IDS}, stored=stored))


def recurrent():
    nodes = [node("LSTM", "x w r b", "y", hidden_size=4, direction="bidirectional")]
    inputs, stored = {"x": normal(5, 3, 6)}, weights(w=(2, 16, 6), r=(2, 16, 4), b=(2, 32))
    return typed(runtime_model(nodes, inputs, stored=stored)), inputs


def fused_encoder(is_causal=0):
    nodes = [
        runtime_node("EmbedLayerNormalization", "ids kinds words places pair g b mask", "h n"),
        runtime_node("Attention", "h qkv qkv_b n", "a", num_heads=2, unidirectional=is_causal),
        runtime_node("SkipLayerNormalization", "a h g b b", "s _ _ sum", epsilon=1e-5),
        runtime_node("BiasGelu", "s b", "t"),
        runtime_node("Attention", "t qkv qkv_b mask", "u", num_heads=4, scale=0.3),
        runtime_node("FastGelu", "u b", "v"),
        runtime_node("Gelu", "v", "y"),
    ]
    mask = np.arange(5) < np.array([[5], [1], [3], [4], [2], [5]])
    inputs = {"ids": IDS, "kinds": IDS % 2, "mask": mask}
    inputs = {name: x.astype(np.int32) for name, x in inputs.items()}
    stored = weights(words=(21, 8), places=(9, 8), pair=(2, 8), qkv=(8, 24), qkv_b=(24,))
    stored |= {"g": 1 + normal(8) / 9, "b": normal(8, seed=1) / 9}
    return typed(runtime_model(nodes, inputs, "y sum", stored)), inputs


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = iter([IMAGES])

    def get_next(self):
        return next(self._left, None)


def assert_as_the_runtime(path, inputs, share, microbatches="auto"):
    """Within a `share` of each output's range. Returns the layer and its kinds of operator."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(path, options).run(None, inputs)
    layer = distrt.load(path)
    with distrt.Pipeline(layer, microbatches=microbatches, cluster="inprocess"), distrt.no_grad():
        for got, want in zip(layer.forward(list(inputs.values())), expected, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            assert_allclose(got.numpy(), want, rtol=0, atol=share * np.ptp(want.astype(float)))
    return layer, {one.op_type for one in onnx.load(path).graph.node}


def trainable(layer):
    return {name for name, one in layer.parameters().items() if not one.stop_gradient}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [QuantType.QUInt8, QuantType.QInt8])
def test_operators_on_8_bits(kind, per_channel, tmp_path):
    quantization.quantize_static(
        *(write(classifier(), tmp_path), path := tmp_path / "8.onnx", Samples()),
        quant_format=QuantFormat.QOperator,
        per_channel=per_channel,
        activation_type=kind,
        weight_type=kind,
        reduce_range=True,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    layer, kinds = assert_as_the_runtime(path, IMAGES, 2.5 / 255, microbatches=3)
    written = "Conv LeakyRelu Sigmoid Mul Where Add AveragePool Concat GlobalAveragePool Softmax"
    assert kinds >= {"QGemm", *(f"QLinear{name}" for name in written.split())}
    assert trainable(layer) == set()


@pytest.mark.parametrize("is_in_own_domain", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt4, QuantType.QUInt4, QuantType.QInt16])
def test_pairs_of_conversions_of_other_widths(weight_type, is_in_own_domain, tmp_path):
    quantization.quantize_static(
        *(write(classifier(), tmp_path), path := tmp_path / "pairs.onnx", Samples()),
        per_channel=True,
        activation_type=QuantType.QUInt16,
        weight_type=weight_type,
        extra_options={"UseQDQContribOps": is_in_own_domain},
    )
    assert_as_the_runtime(path, IMAGES, 1e-3, microbatches=3)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("build", "written"),
    [
        (lambda: (language_model(), {"ids": IDS}), {"MatMulInteger"}),
        (recurrent, {"DynamicQuantizeLSTM"}),
        (fused_encoder, {"QAttention", "QEmbedLayerNormalization"}),
    ],
)
def test_dynamic_quantisation(build, written, per_channel, tmp_path):
    (proto, inputs), path = build(), tmp_path / "8.onnx"
    options = {"per_channel": per_channel, "extra_options": {"DefaultTensorType": FLOAT}}
    quantization.quantize_dynamic(write(proto, tmp_path), path, reduce_range=True, **options)
    assert assert_as_the_runtime(path, inputs, 1e-3)[1] >= written


def test_products_that_the_runtime_has_fused_with_their_conversions(tmp_path):
    nodes = [
        runtime_node("DynamicQuantizeMatMul", "x w scales zeros bias", "y"),
        node("DynamicQuantizeLinear", "x", "a scale zero"),
        runtime_node("MatMulIntegerToFloat", "a w scale scales zero zeros", "z"),
    ]
    stored = {"w": RANDOM.integers(0, 256, (8, 3), np.uint8), "zeros": np.uint8([9, 128, 200])}
    proto = runtime_model(nodes, IMAGES, "y z", stored | weights(scales=(3,), bias=(3,)))
    assert trainable(assert_as_the_runtime(write(proto, tmp_path), IMAGES, 1e-5)[0]) == {"bias"}


@pytest.mark.parametrize("is_causal", [0, 1])
def test_a_fused_encoder_in_floats(is_causal, tmp_path):
    proto, inputs = fused_encoder(is_causal)
    layer, _ = assert_as_the_runtime(write(proto, tmp_path), inputs, 1e-5, microbatches=3)
    assert trainable(layer) == {tensor.name for tensor in proto.graph.initializer}


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize(
    ("settings", "width"),
    [
        ({"op_types_to_quantize": ("MatMul", "Gather")}, 40),
        ({"op_types_to_quantize": ("MatMul", "Gather")}, 33),
        ({"op_types_to_quantize": ("Gather",), "quant_axes": (("Gather", 0),)}, 40),
        ({"quant_format": QuantFormat.QDQ}, 40),
        ({"bits": 8}, 40),
        ({"bits": 2}, 40),
    ],
)
def test_weights_in_blocks(settings, width, is_symmetric, tmp_path):
    config = DefaultWeightOnlyQuantConfig(block_size=16, is_symmetric=is_symmetric, **settings)
    tool = MatMulNBitsQuantizer(language_model(width), config.bits, algo_config=config)
    tool.process()
    path = write(tool.model.model, tmp_path)
    layer, _ = assert_as_the_runtime(path, {"ids": IDS}, 1e-5, microbatches=3)
    assert trainable(layer) < {"table", "w"}
    assert layer.parameters().keys() == {one.name for one in tool.model.model.graph.initializer}


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_weights_in_the_types_of_bitsandbytes(kind, tmp_path):
    tool = MatMulBnb4Quantizer(language_model(33), kind, 16)
    tool.process()
    _, kinds = assert_as_the_runtime(write(tool.model.model, tmp_path), {"ids": IDS}, 1e-5)
    assert "MatMulBnb4" in kinds


def random_bytes(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("operands", ["float_zeros _ bias", "_ groups"])
def test_blocks_as_other_quantisers_write_them(operands, tmp_path):
    sizes = {"K": 48, "N": 5, "block_size": 16}
    nodes = [runtime_node("MatMulNBits", f"x data scales {operands}", "y", **sizes)]
    stored = {"data": random_bytes(5, 3, 8)}
    stored |= weights(scales=(15,), float_zeros=(15,), bias=(5,))
    stored["groups"], inputs = RANDOM.permutation(48).astype(np.int32) // 16, {"x": normal(4, 48)}
    assert_as_the_runtime(write(runtime_model(nodes, inputs, "y", stored), tmp_path), inputs, 1e-5)


@pytest.mark.parametrize("zeros", ["", "zeros"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_table_that_is_packed_into_bytes(bits, zeros, tmp_path):
    sizes = {"bits": bits, "block_size": 16}
    nodes = [runtime_node("GatherBlockQuantized", f"data ids scales {zeros}", "y", **sizes)]
    stored = {"data": random_bytes(21, 6 * bits), "zeros": random_bytes(21, -(-3 * bits // 8))}
    proto = runtime_model(nodes, inputs := {"ids": IDS - 9}, "y", stored | weights(scales=(21, 3)))
    assert_as_the_runtime(write(proto, tmp_path), inputs, 1e-6, microbatches=3)
