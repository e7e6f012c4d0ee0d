"""Corners where a file means what the Paddle that wrote it computes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distrt
from distrt.errors import GradientError, UnsupportedOpError
from support.paddle_programs import operator, write_legacy, write_program

X = np.float32([1, 2])


def gradient(layer, first, *others):
    x = distrt.Tensor(first, stop_gradient=False)
    layer(x, *others).sum().backward()
    return x.grad.numpy()


def marked(name, operands, stops, /, **attributes):
    """An operator with float results. `stops` has the stop_gradient mark of each."""
    step = operator(name, operands, stops, **attributes)
    for result in step["O"]:
        result["TT"] = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [-1]]}
    marks = [{"#": "0.a_bool", "D": stop} for stop in stops.values()]
    return step | {"OA": [{"N": "stop_gradient", "AT": {"#": "0.a_array", "D": marks}}]}


def around(step, *blocks):
    return step | {"regions": [{"blocks": [{"args": [], "ops": steps}]} for steps in blocks]}


@pytest.fixture
def load(tmp_path):
    def load(arrays, *steps, version=4):
        output = steps[-1]["O"][-1]["%"]
        return distrt.load(write_program(tmp_path / "m.json", arrays, steps, output, version))

    return load


@pytest.fixture
def load_legacy(tmp_path):
    return lambda *given, **named: distrt.load(
        write_legacy(tmp_path / "m.pdmodel", *given, **named)
    )


def test_a_mark_after_a_branch_stops_the_gradient(load):
    sides = [[operator("2.yield", [1])]] * 2
    layer = load(
        [X],
        operator("1.any", [1], [2]),
        around(marked("1.if", [2], {3: False}), *sides),
        marked("1.exp", [3], {4: True}),
        marked("1.multiply", [3, 4], {5: False}),
    )
    assert_allclose(gradient(layer, X), np.exp(X), rtol=1e-6)


def test_a_mark_that_a_branch_takes_from_its_first_side_is_no_stop(load):
    first = [marked("1.zeros_like", [1], {4: True}), operator("2.yield", [4])]
    branch = around(marked("1.if", [3], {5: True}), first, [operator("2.yield", [1])])
    never = operator("1.any", [1], [2]), operator("1.logical_not", [2], [3])
    assert_array_equal(gradient(load([X], *never, branch), X), [1, 1])


def test_each_piece_has_its_own_mark(load):
    pieces = operator("1.unbind", [1], [2], axis=0)
    pieces["O"][0]["TT"] = {"#": "0.t_vec", "D": []}
    split = marked("0.split", [2], {3: False, 4: True})
    layer = load([X], pieces, split, marked("1.multiply", [3, 4], {5: False}))
    assert_array_equal(gradient(layer, X), [2, 0])


@pytest.mark.parametrize("mark", [False, True])
def test_a_pylayer_runs_and_refuses_a_gradient(load, mark):
    forward = [marked("1.square", [1], {2: mark}), operator("2.yield", [2])]
    layer = load([X], around(marked("1.pylayer", [1], {3: mark}), forward))
    assert_array_equal(layer(X), [1, 4])
    with pytest.raises(GradientError, match="PyLayer"):
        gradient(layer, X)


@pytest.mark.parametrize(
    ("version", "rounded", "shares"), [(1, [-3, 1], [1, 0, 1]), (2, [-2, 0], [0.5, 0, 0.5])]
)
def test_halves_and_ties_changed_in_paddle_3_1(load, version, rounded, shares):
    halves, ties = np.float32([-2.5, 0.5]), np.float32([2, 1, 2])
    assert_array_equal(
        load([halves], operator("1.round", [1], [2]), version=version)(halves), rounded
    )
    layer = load([ties], operator("1.max", [1], [2]), version=version)
    assert_array_equal(gradient(layer, ties), shares)


@pytest.mark.parametrize(("release", "shape"), [(2_004_002, (1,)), (2_005_000, ())])
def test_a_sum_kept_an_axis_before_paddle_2_5(load_legacy, release, shape):
    assert load_legacy("reduce_sum", X, release, shape, reduce_all=True)(X).shape == shape


@pytest.mark.parametrize(
    ("kind", "step"), [("bilinear_interp", 5 / 7), ("bilinear_interp_v2", 2 / 3)]
)
def test_paddle_1_interpolates_by_the_ratio_of_sizes(load_legacy, kind, step):
    x = np.arange(5, dtype=np.float32).reshape(1, 1, 1, 5)
    layer = load_legacy(
        kind, x, 2_006_002, interp_method="bilinear", scale=1.5, align_corners=False
    )
    assert_allclose(layer(x).numpy().ravel(), np.minimum(np.arange(7) * step, 4), rtol=1e-5)


def test_a_window_that_lies_wholly_in_the_padding_is_refused(load_legacy):
    x = np.ones((1, 1, 5, 5), np.float32)
    window = {"ksize": [2, 2], "strides": [2, 2], "paddings": [1, 1], "ceil_mode": True}
    with pytest.raises(UnsupportedOpError, match="ceil_mode"):
        load_legacy("pool2d", x, 2_006_002, pooling_type="avg", **window)(x)


def test_a_zero_probability_of_another_class_has_no_gradient(load):
    x, labels = np.float32([[0, 1], [0.25, 0.75]]), np.array([[1], [0]])
    loss = operator("1.cross_entropy_with_softmax", [1, 2], [3, 4], use_softmax=False)
    assert_allclose(gradient(load([x, labels], loss), x, labels), [[0, -1], [-4, 0]])


def test_quantisation_takes_its_levels_from_qmax(load):
    arrays = np.float32([0.5, 3, -3]), np.float32([2]), np.float32([0])
    step = operator("1.quantize_linear", [1, 2, 3, 0, 0], [4], quant_axis=-1, qmin=-8, qmax=7)
    assert_array_equal(load(arrays, step)(*arrays), [2, 7, -8])
