"""Convolution, pooling, resizing and recurrence against loops over their definitions."""

import math

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from distrt import ops
from distrt.tracing.tensor import Tensor
from support.differences import assert_gradients
from support.splitting import in_microbatches

X = np.random.default_rng(0).normal(size=(3, 4, 7, 6))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def check(function, expected, x=X, *weights):
    assert_allclose(function(x, *weights).numpy(), expected, atol=1e-12, strict=True)
    assert_allclose(in_microbatches(function, [x], weights)[0], expected, atol=1e-12)
    assert_gradients(function, x, *weights)


@pytest.mark.parametrize(
    ("padding", "widths"),
    [
        (1, [(1, 1), (1, 1)]),
        ([0, 2], [(0, 0), (2, 2)]),
        ([(3, 0), (1, 2)], [(3, 0), (1, 2)]),
        ("same", [(1, 1), (1, 2)]),
        ("valid", [(0, 0), (0, 0)]),
    ],
)
def test_conv_is_a_grouped_strided_dilated_correlation(padding, widths):
    weight, bias = normal(6, 2, 3, 2), normal(6)
    spread = np.zeros((6, 2, 3, 4))
    spread[..., ::3] = weight
    padded = np.pad(X, [(0, 0), (0, 0), *widths])
    channels = [
        scipy.signal.correlate(padded[:, out // 3 * 2 :][:, :2], spread[out][None], "valid")
        for out in range(6)
    ]
    expected = np.concatenate(channels, 1)[:, :, ::2] + bias[:, None, None]
    check(lambda *a: ops.conv2d(*a, (2, 1), padding, (1, 3), 2), expected, X, weight, bias)


@pytest.mark.parametrize("extra", [0, 1, 2])
def test_conv_transpose_stamps_the_filter_at_each_input(extra):
    x, weight = X[..., 0], normal(4, 3, 2)
    full = np.zeros((3, 6, 20))
    for channel, place, tap in np.ndindex(4, 7, 2):
        stamp = x[:, channel, place, None] * weight[channel, :, tap]
        full[:, channel // 2 * 3 :][:, :3, 2 * place + 3 * tap] += stamp
    expected = full[..., 1 : 15 + extra]
    check(lambda x, w: ops.conv1d_transpose(x, w, None, 2, 1, extra, 3, 2), expected, x, weight)
    assert ops.conv1d_transpose(x, weight, stride=3, padding="same").shape == (3, 3, 21)


def over_cells(reduce, x, rows, columns):
    cells = [[reduce(x[..., a:b, c:d], (2, 3)) for c, d in columns] for a, b in rows]
    return np.transpose(cells, (2, 3, 0, 1))


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools_reduce_each_window(ceil_mode):
    # Rounding up adds a window over the last column, but none that begins in the padding.
    rows = [(start, start + 2) for start in (0, 2, 4, 6)]
    columns = [(start, start + 3) for start in (0, 2, 4, 6)[: 3 + ceil_mode]]
    holes, zeros = (np.pad(X, [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=v) for v in (np.nan, 0))
    options = {"kernel": (2, 3), "stride": 2, "padding": 1, "ceil_mode": ceil_mode}
    check(lambda x: ops.max_pool2d(x, **options), over_cells(np.nanmax, holes, rows, columns))
    check(lambda x: ops.avg_pool2d(x, **options), over_cells(np.mean, zeros, rows, columns))
    expected = over_cells(np.nanmean, holes, rows, columns)
    check(lambda x: ops.avg_pool2d(x, **options, count_include_pad=False), expected)


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (9, 4), (None, 1)])
def test_adaptive_pools_reduce_overlapping_cells(size):
    spans = [
        [(i * old // count, math.ceil((i + 1) * old / count)) for i in range(count)]
        for old, count in zip(X.shape[2:], (size[0] or 7, size[1]), strict=True)
    ]
    check(lambda x: ops.adaptive_avg_pool2d(x, size), over_cells(np.mean, X, *spans))
    check(lambda x: ops.adaptive_max_pool2d(x, size), over_cells(np.max, X, *spans))


@pytest.mark.parametrize("pool", [ops.max_pool2d, lambda x, _: ops.adaptive_max_pool2d(x, 1)])
def test_the_first_of_equal_maxima_gets_the_gradient(pool):
    x = Tensor([[[[0.0, 1.0], [1.0, 1.0]]]], stop_gradient=False)
    pool(x, 2).backward()
    assert_array_equal(x.grad, [[[[0, 1], [0, 0]]]])


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
def test_linear_resize_matches_scipy(coordinates):
    zoom, grid = (1, 1, 12 / 7, 4 / 6), coordinates == "half_pixel"
    expected = scipy.ndimage.zoom(X, zoom, order=1, mode="nearest", grid_mode=grid)
    check(lambda x: ops.resize(x, {2: 12, -1: 4}, "linear", coordinates), expected)


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (8, {}, [0, 0, 1, 1, 2, 2, 3, 3]),
        (6, {"coordinates": "asymmetric"}, [0, 0, 1, 2, 2, 3]),
        (6, {"coordinates": "asymmetric", "rounding": "ceil"}, [0, 1, 2, 2, 3, 3]),
        (2, {"rounding": "round_prefer_floor"}, [0, 2]),
        (2, {"rounding": "round_prefer_ceil"}, [1, 3]),
        (2, {"coordinates": "asymmetric", "scales": {0: 0.7}}, [0, 1]),
        (1, {"coordinates": "pytorch_half_pixel"}, [0]),
    ],
)
def test_nearest_resize_picks_by_its_rule(size, options, expected):
    assert_array_equal(ops.resize(np.arange(4), {0: size}, **options), expected, strict=True)


def test_cubic_resize_reproduces_a_parabola_away_from_the_edges():
    y = ops.resize(np.arange(9.0) ** 2, {0: 25}, "cubic", "align_corners", cubic_a=-0.5)
    assert_allclose(y[3:-3], np.linspace(0, 8, 25)[3:-3] ** 2)


def step(kind, x, mixed, h, c):
    if kind == "lstm":
        i, f, g, o = np.split(x + mixed, 4)
        c = expit(f) * c + expit(i) * np.tanh(g)
        return expit(o) * np.tanh(c), c
    if kind == "gru":
        r, z, _ = np.split(expit(x + mixed), 3)
        return z * h + (1 - z) * np.tanh(x[-len(h) :] + r * mixed[-len(h) :]), c
    return np.tanh(x + mixed) if kind == "tanh" else np.maximum(x + mixed, 0), c


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3), ("tanh", 1), ("relu", 1)])
def test_recurrence_runs_each_row_for_its_own_length(kind, gates, reverse):
    x, h0, lengths = normal(3, 4, 5), normal(3, 2), np.array([2, 4, 0])
    weights = normal(2 * gates, 5), normal(2 * gates, 2), *normal(2, 2 * gates)
    outputs, last = np.zeros((4, 3, 2)), np.zeros((2, 3, 2))
    for row, length in enumerate(lengths):
        h, c = h0[row], -h0[row]
        for time in range(length)[:: -1 if reverse else 1]:
            mixed = weights[1] @ h + weights[3]
            h, c = step(kind, weights[0] @ x[row, time] + weights[2], mixed, h, c)
            outputs[time, row] = h
        last[:, row] = h, c

    def run(x, h0, lengths, *weights):
        c0 = -h0 if kind == "lstm" else None
        results = ops.recurrence(kind, x.swapaxes(0, 1), *weights, h0, c0, lengths, reverse)
        return [result for result in results if result is not None]

    expected = [outputs, *last[: 1 + (kind == "lstm")]]
    for actual in (run(x, h0, lengths, *weights), in_microbatches(run, [x, h0, lengths], weights)):
        for one, other in zip(actual, expected, strict=True):
            assert_allclose(one, other, atol=1e-12)
    assert_gradients(run, x, h0, lengths, *weights)
