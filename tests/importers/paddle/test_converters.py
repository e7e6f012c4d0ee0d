"""Operators that Paddle cannot vouch for on a CPU: random ones, and those that need a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import distrt
from support.paddle_programs import operator, write_program

RANDOM = np.random.default_rng(0)


@pytest.fixture
def load(tmp_path):
    def load(name, arrays, operands=None, /, **attributes):
        """A layer of one operator. Its operands are the arrays unless given, where 0 omits one."""
        step = operator(f"1.{name}", operands or range(1, len(arrays) + 1), [99], **attributes)
        return distrt.load(write_program(tmp_path / "model.json", arrays, [step], 99))

    return load


def test_rms_norm_matches_its_formula(load):
    x, scale = RANDOM.normal(size=(3, 4)), RANDOM.normal(size=4)
    layer = load("rms_norm", [x, scale], normalized_shape=[4], epsilon=0.1)
    assert_allclose(layer(x, scale), x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * scale)


def test_flash_attention_shares_heads_and_aligns_its_causal_mask_at_the_end(load):
    q, k, v = (RANDOM.normal(size=(2, *sizes, 5)) for sizes in ((3, 4), (6, 2), (6, 2)))
    layer = load("flash_attn", [q, k, v], [1, 2, 3, 0, 0], causal=True)
    scores = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) / 5**0.5
    weights = special.softmax(np.where(np.tri(3, 6, 3), scores, -np.inf), -1)
    assert_allclose(layer(q, k, v), np.einsum("bhqk,bkhd->bqhd", weights, v.repeat(2, 2)))


@pytest.mark.parametrize(
    ("name", "function", "slope"),
    [
        ("lgamma", special.gammaln, special.digamma),
        ("digamma", special.digamma, lambda x: special.polygamma(1, x)),
    ],
)
def test_the_gamma_functions_match_scipy_on_both_sides_of_zero(load, name, function, slope):
    x = distrt.Tensor(np.array([-7.3, -0.9, -1e-3, 1e-6, 0.5, 1, 2, 30, 1e8]), stop_gradient=False)
    y = load(name, [x])(x)
    y.sum().backward()
    assert_allclose(y, function(x.numpy()), rtol=1e-10, atol=1e-10)
    assert_allclose(x.grad, slope(x.numpy()), rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "attributes", "mean", "variance"),
    [
        ("uniform", {"min": -1, "max": 5}, 2, 3),
        ("gaussian", {"mean": 1, "std": 2}, 1, 4),
        ("randint", {"low": -1, "high": 2}, 0, 2 / 3),
    ],
)
def test_random_numbers_have_their_moments_and_differ_by_call(
    load, name, attributes, mean, variance
):
    shape = np.array([200, 200])
    layer = load(name, [shape], dtype="int64" if name == "randint" else "float32", **attributes)
    first, second = layer(shape).numpy(), layer(shape).numpy()
    assert_allclose([first.mean(), first.var()], [mean, variance], rtol=0.03, atol=0.03)
    assert (first != second).mean() > 0.5


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_in_proportion(load, replacement):
    weights = np.tile(np.float32([1, 0, 3, 4]), (20_000, 1))
    drawn = load("multinomial", [weights], num_samples=2, replacement=replacement)(weights).numpy()
    assert_allclose(np.bincount(drawn[:, 0]) / len(drawn), weights[0] / 8, atol=0.015)
    assert (drawn[:, 0] == drawn[:, 1]).any() == replacement


def test_noise_does_not_depend_on_the_cut(load):
    chances, draws = RANDOM.uniform(size=(7, 50)).astype(np.float32), []
    for microbatches in (1, 3):
        layer = load("bernoulli", [chances])
        with distrt.Pipeline(layer, stages=1, microbatches=microbatches, cluster="inprocess"):
            draws.append(layer(chances).numpy())
    assert_array_equal(*draws)
    assert draws[0][chances > 0.8].mean() > 0.75 > 0.25 > draws[0][chances < 0.2].mean()
