"""Seeded mixes of attributes that ONNX's node tests leave out, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from support.onnx_cases import case, f32, i64
from support.onnx_models import assert_outputs, load, normal

IMAGE = normal(2, 4, 9, 7)


def pick(random, *options):
    return options[random.integers(len(options))]


def pair(random, low, high):
    return random.integers(low, high + 1, 2).tolist()


def sliding(random, kernel, dilates=True):
    """ONNX Runtime takes no dilation with automatic padding, nor pads as wide as the kernel."""
    if random.random() < 0.3:
        auto_pad = pick(random, "VALID", "SAME_UPPER", "SAME_LOWER")
        return {"strides": pair(random, 1, 2), "auto_pad": auto_pad}
    pads = [int(random.integers(size)) for size in kernel * 2]
    return {"strides": pair(random, 1, 3), "pads": pads, "dilations": pair(random, 1, 1 + dilates)}


def conv(random):
    kernel, group = pair(random, 1, 3), pick(random, 1, 2, 4)
    weights = normal(8, 4 // group, *kernel), normal(8)
    return case("Conv", IMAGE, *weights, group=group, **sliding(random, kernel))


def conv_transpose(random):
    kernel, group = pair(random, 2, 4), pick(random, 1, 2)
    window = sliding(random, kernel)
    if "pads" in window:
        window["output_padding"] = [int(random.integers(step)) for step in window["strides"]]
    return case("ConvTranspose", IMAGE, normal(4, 3, *kernel), group=group, **window)


def pool(random):
    kind, kernel = pick(random, "MaxPool", "AveragePool", "LpPool"), pair(random, 2, 3)
    window = sliding(random, kernel, dilates=kind != "AveragePool")
    own = {
        "MaxPool": {"outputs": "y at", "storage_order": pick(random, 0, 1)},
        "AveragePool": {"count_include_pad": pick(random, 0, 1)},
        "LpPool": {"p": pick(random, 1, 2, 3)},
    }
    ceil_mode = pick(random, 0, 1) if "pads" in window else 0
    return case(kind, IMAGE, kernel_shape=kernel, ceil_mode=ceil_mode, **window, **own[kind])


def resize(random):
    scales = f32(1, 1, *(pick(random, 0.5, 0.75, 1.25, 2, 3) for _ in "hw"))
    target = pick(random, (scales,), (None, i64(2, 4, *pair(random, 2, 16))))
    mode = pick(random, "nearest", "linear", "cubic")
    mappings = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    settings = {"coordinate_transformation_mode": pick(random, *mappings), "mode": mode}
    if mode == "nearest":
        settings["nearest_mode"] = pick(random, "floor", "round_prefer_floor", "round_prefer_ceil")
    elif settings["coordinate_transformation_mode"] == "half_pixel":
        settings["antialias"] = settings["exclude_outside"] = pick(random, 0, 1)
    return case("Resize", IMAGE, None, *target, **settings)


def old_resize(random):
    kind, opset = pick(random, ("Upsample", 9), ("Resize", 10))
    factors = [1.5, 2, 3] + [0.5] * (kind == "Resize")
    scales = f32(1, 1, *(pick(random, *factors) for _ in "hw"))
    return case(kind, IMAGE, scales, opset=opset, mode=pick(random, "nearest", "linear"))


def recurrent(random):
    kind, gates = pick(random, ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction = pick(random, "forward", "reverse", "bidirectional")
    ways, settings = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 3}
    shapes = [(ways, gates * 3, 2), (ways, gates * 3, 3)]
    optional = [normal(ways, gates * 6), np.int32([4, 1, 3, 4, 2]), normal(ways, 5, 3)]
    if kind == "LSTM":
        optional += [normal(ways, 5, 3, seed=1), normal(ways, 9)]
    if kind == "GRU":
        settings["linear_before_reset"] = pick(random, 0, 1)
    if random.random() < 0.3:
        settings["clip"] = 0.7
    operands = [*(normal(*shape) for shape in shapes), *(pick(random, None, x) for x in optional)]
    outputs = "y h c" if kind == "LSTM" else "y h"
    return case(kind, normal(4, 5, 2), *operands, outputs=outputs, **settings)


def slices(random):
    ends = [-(2**63) + 1, -20, -3, -1, 0, 2, 6, 20]
    bounds = (i64(*(pick(random, *ends) for _ in "hw")) for _ in ("starts", "ends"))
    return case(
        "Slice", IMAGE, *bounds, i64(-1, 2), i64(*(pick(random, -2, -1, 1, 3) for _ in "hw"))
    )


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize(
    "make", [conv, conv_transpose, pool, resize, old_resize, recurrent, slices]
)
def test_attributes_mean_what_they_do_to_onnx_runtime(make, seed, tmp_path):
    proto, inputs = make(np.random.default_rng(seed))
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    assert_outputs(load(proto, tmp_path), inputs, expected, 1e-4)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    "mapping", ["asymmetric", "half_pixel", "half_pixel_symmetric", "align_corners"]
)
def test_the_nearest_element_is_that_of_onnx_runtime_on_a_boundary_too(mapping, rounding, tmp_path):
    scales = [(f32(scale),) for scale in (0.3, 0.4, 0.6, 0.7, 0.8, 1.01, 1.2, 1.6, 2.2)]
    settings = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
    for target in (*scales, *((None, i64(size)) for size in (1, 6, 14, 22, 26, 41, 46))):
        for size in (20, 30):
            proto, inputs = case("Resize", f32(*range(size)), None, *target, **settings)
            expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
            assert_outputs(load(proto, tmp_path), inputs, expected)
