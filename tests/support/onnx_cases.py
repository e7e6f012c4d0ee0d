"""One-node models with awkward attributes: (operator, operands, outputs, opset, attributes)."""

import numpy as np

from support.onnx_models import model, node, normal


def i64(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


def case(kind, *operands, outputs="y", opset=21, **attributes):
    """Every operand is an input, so those that must be constant are specialised on."""
    inputs = {f"x{place}": x for place, x in enumerate(operands) if x is not None}
    names = " ".join("_" if x is None else f"x{place}" for place, x in enumerate(operands))
    return model([node(kind, names, outputs, **attributes)], inputs, outputs, opset=opset), inputs


def cell(gates, ways=1):
    return normal(ways, gates * 3, 2), normal(ways, gates * 3, 3), normal(ways, gates * 6)


X, IMAGE, STEPS = normal(2, 3, 4), normal(2, 4, 7, 6), normal(4, 5, 2)
SIGNED, DIVISORS = i64(-7, 7, -7, 7, 0), i64(2, -2, -2, 2, 3)
BYTES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) * 10
HEADS = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)

CASES = {
    "division rounds to zero": case("Div", SIGNED, DIVISORS),
    "mod follows the divisor": case("Mod", SIGNED, DIVISORS),
    "fmod follows the dividend": case("Mod", SIGNED, DIVISORS, fmod=1),
    "power keeps the base's type": case("Pow", i64(2, 3), f32(2, 3)),
    "shift": case("BitShift", BYTES, BYTES % 7, direction="LEFT"),
    "clip with only a maximum": case("Clip", X, None, np.float32(0.3)),
    "mean of three": case("Mean", X, X[0], X[0, 0]),
    "range downwards": case("Range", np.int64(7), np.int64(-2), np.int64(-4)),
    "one hot from the end": case("OneHot", i64(0, -1, 2), np.int64(4), f32(-1, 5), axis=0),
    "pad crops what it adds": case("Pad", i64(1, 2, 3), i64(-4, 2), np.int64(-1)),
    "nonzero": case("NonZero", X > 0),
    "reshape copies a zero": case("Reshape", X, i64(0, -1)),
    "flatten at the end": case("Flatten", X, axis=3),
    "expand both ways": case("Expand", normal(3, 1), i64(2, 1, 4)),
    "unsqueeze by attribute": case("Unsqueeze", X, axes=[1, 4], opset=11),
    "uneven split": case("Split", normal(7, 2), outputs="a b c", num_outputs=3),
    "pad chosen axes": case("Pad", X, i64(1, 2), None, i64(-1), mode="reflect"),
    "slice backwards": case("Slice", X, i64(9, 1), i64(-99, 99), i64(2, -2), i64(-2, 1)),
    "gather one from the end": case("Gather", X, np.int64(-1), axis=1),
    "gather by rows": case("GatherND", X, i64(2, 0).reshape(2, 1), batch_dims=1),
    "scatter adds repeats": case(
        "ScatterND", X, i64(1, 1).reshape(2, 1), X[::-1].copy(), reduction="add"
    ),
    "top two smallest": case("TopK", X, i64(2), outputs="y at", largest=0, axis=1),
    "last of equal maxima": case("ArgMax", f32(1, 3, 3, 0), select_last_index=1, keepdims=0),
    "sum keeps int32": case("ReduceSum", SIGNED.astype(np.int32), keepdims=0),
    "no axes as no reduction": case("ReduceSumSquare", X, i64(), noop_with_empty_axes=1),
    "exclusive sum backwards": case("CumSum", X, np.int64(1), exclusive=1, reverse=1),
    "gemm": case("Gemm", X[0], normal(5, 3), normal(5), transA=1, transB=1, alpha=2.0, beta=0.5),
    "grouped conv": case(
        "Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, strides=[2, 1], pads=[1, 0, 2, 1]
    ),
    "conv pads at the start": case("Conv", IMAGE, normal(3, 4, 2, 2), auto_pad="SAME_LOWER"),
    "transposed conv": case(
        "ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=[2, 2], output_padding=[1, 0]
    ),
    "max pool with indices": case(
        "MaxPool", IMAGE[:1, :1], outputs="y at", kernel_shape=[3, 2], strides=[2, 2]
    ),
    "average leaves padding out": case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4),
    "depth to space": case("DepthToSpace", IMAGE, blocksize=2),
    "space to depth": case("SpaceToDepth", IMAGE[:, :, :6], blocksize=2),
    "resize by scales": case("Resize", IMAGE, None, f32(1, 1, 1.5, 0.5), mode="linear"),
    "resize with antialiasing": case(
        "Resize", IMAGE, None, None, i64(3, 4), axes=[2, 3], mode="cubic", antialias=1
    ),
    "layer norm with statistics": case(
        "LayerNormalization", X, normal(3, 4), outputs="y mean inverse", axis=1
    ),
    "batch norm in training": case(
        "BatchNormalization", X, *abs(normal(4, 3)), outputs="y mean variance", training_mode=1
    ),
    "grouped attention": case("Attention", *HEADS, normal(3, 5), opset=23),
    "attention by its definition": case("Attention", *HEADS, softcap=2.0, opset=23),
    "crop by its definition": case("CenterCropPad", X, i64(1, 5, 2)),
    "weighted loss": case("SoftmaxCrossEntropyLoss", X[0], i64(3, 0, 1), abs(X[1, 0])),
    "lstm": case("LSTM", STEPS, *cell(4), outputs="y h", hidden_size=3),
    "gru resets first": case("GRU", STEPS, *cell(3), outputs="y h", hidden_size=3),
    "gru resets last": case("GRU", STEPS, *cell(3), hidden_size=3, linear_before_reset=1),
    "quantise saturates": case("QuantizeLinear", X, f32(0.01, 0.1, 1), np.int8([0, 5, -5])),
    "integer product": case("MatMulInteger", BYTES[0], BYTES[1].T.copy(), np.uint8(9)),
}
