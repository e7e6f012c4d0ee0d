"""The pass that finds fused layers. The program before it is what the one after must equal."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops
from distrt.ir.evaluate import evaluate
from distrt.ir.verify import verify
from distrt.transforms.patterns.layers import match_patterns
from distrt.transforms.simplify import simplify
from support.onnx_models import encoder, load, normal, padded_tokens

X = normal(2, 3, 4, 4, dtype=np.float64)
PARAMS = {name: normal(4, seed=seed, dtype=np.float64) for seed, name in enumerate("wb")}
CAUSAL = np.tri(4, dtype=bool)
ROOT = math.sqrt(2 / math.pi)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def norm(x, axis=-1):
    gap = x - mean(x, axis)
    return gap / ops.sqrt(mean(gap**2, axis) + 1e-3)


def softmax(x, axis):
    powers = ops.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def attend(x, adjust, after=lambda weights: weights):
    q, k, v = x, ops.sin(x), ops.cos(x)
    return after(ops.softmax(adjust(q @ k.swapaxes(-1, -2)))) @ v


def attend_with_merged_heads(x):
    def with_heads(scores):
        return (scores.reshape(x.shape) / 2 + x[:, :1]).reshape(scores.shape)

    return attend(x.reshape(6, 4, 4), with_heads)


FUSED = {
    "layer_norm": [
        lambda p, x: norm(x) * p["w"] + p["b"],
        lambda p, x: p["b"] + norm(x),
        lambda p, x: (x - mean(x)) * (ops.var(x, -1) + 0.1)[..., None] ** -0.5,
        lambda p, x: p["w"].reshape(1, 4) * (x * (1 / ops.sqrt(mean(x * x) + 1e-6))),
    ],
    "gelu": [
        lambda p, x: x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5,
        lambda p, x: (0.5 * x) * (1 + ops.erf(x * math.sqrt(0.5))),
    ],
    "gelu_tanh": [
        lambda p, x: 0.5 * x * (1 + ops.tanh(ROOT * (x + 0.044715 * x**3))),
        lambda p, x: 0.5 * x * (1 + ops.tanh(x * ROOT * (1 + 0.044715 * x * x))),
    ],
    "silu": [lambda p, x: ops.sigmoid(x) * x],
    "softmax": [lambda p, x: softmax(x, 1), lambda p, x: softmax(x, -1)],
    "log_softmax": [lambda p, x: x - ops.log(ops.exp(x).sum(2, keepdims=True))],
}
ATTENTION = [
    lambda x: attend(x, lambda s: s / 2),
    lambda x: attend(x, lambda s: x[:, :1, :1] + s * 0.3 + x[0, 0]),
    lambda x: attend(x, lambda s: ops.where(CAUSAL, s, -1e30)),
    lambda x: attend(x, lambda s: s + np.where(CAUSAL, 0, -np.inf)),
    lambda x: attend(x, lambda s: s + np.where(CAUSAL, 0, -2.0)),
    lambda x: attend(x, lambda s: ops.where((x > 0) & ~CAUSAL, -np.inf, s)),
    lambda x: attend(x, lambda s: s, lambda w: ops.where(ops.isnan(w), 0, w)),
    lambda x: attend(x[0], lambda s: s + x[1]),
    lambda x: ops.softmax((x * 0.5) @ (ops.sin(x).swapaxes(2, 3) * 0.7)) @ x,
    attend_with_merged_heads,
    lambda x: attend(x, lambda s: ops.where(CAUSAL, s, -1e30), ops.dropout),
    lambda x: attend(x[0], lambda s: s + x[1], lambda w: ops.dropout(ops.where(w != w, 0, w))),
    lambda x: attend(x, lambda s: s, lambda w: ops.dropout(w.reshape(6, 4, 4)).reshape(w.shape)),
]
LOOKALIKES = [
    lambda x: norm(x, 2),
    lambda x: (x - mean(x)) / ops.sqrt(mean(x * x) + 0.1),
    lambda x: (x - mean(x)) / ops.sqrt(ops.var(x, -1, True, ddof=1) + 0.1),
    lambda x: x / ops.sqrt((x * x).mean(-1)[:, :, None] + 0.1),
    lambda x: x * (ops.erf(x / 1.414) + 1) * 0.5,
    lambda x: 0.5 * x * (1 + ops.tanh(ROOT * (x + 0.05 * x**3))),
    lambda x: x * ops.sigmoid(1.702 * x),
    lambda x: ops.exp(x) / ops.exp(x).sum(3)[:, :, None],
    lambda x: attend(x, lambda s: (s + x) / 2),
    lambda x: attend(x, lambda s: ops.where(x > 1, s, -1e30)),
    lambda x: attend(x, lambda s: s, lambda w: ops.where(x > 0, 0, w)),
    lambda x: ops.softmax(x @ x, 2) @ x,
    lambda x: (weights := ops.softmax(x @ x)) @ x + weights,
    lambda x: (weights := ops.dropout(ops.softmax(x @ x))) @ x + weights,
    lambda x: ops.dropout(weights := ops.softmax(x @ x)) @ x + weights,
]


def names(program):
    return [o.name() for o in program.operations if o.name() not in ("constant", "reshape")]


def recovered(function):
    """The names before and after, once the results are known to be the same."""
    before = simplify(distrt.trace(function, PARAMS).program(X))
    after, arrays = verify(match_patterns(before)), {before.inputs[0].name: X, **PARAMS}
    assert_allclose(evaluate(after, arrays)[0], evaluate(before, arrays)[0], 1e-10, 1e-12)
    return names(before), names(after)


@pytest.mark.parametrize(("name", "function"), [(n, f) for n in FUSED for f in FUSED[n]])
def test_a_formula_becomes_its_op(name, function):
    assert recovered(function)[1] == [name]


@pytest.mark.parametrize("function", ATTENTION)
def test_attention_leaves_no_product_behind(function):
    after = recovered(lambda p, x: function(x))[1]
    assert "attention" in after
    assert not {"matmul", "softmax", "dropout"} & set(after)


@pytest.mark.parametrize("function", LOOKALIKES)
def test_what_only_looks_like_a_layer_is_left_alone(function):
    before, after = recovered(lambda p, x: function(x))
    assert after == before


def test_a_weight_after_the_bias_or_of_another_shape_stays_outside_the_norm():
    assert recovered(lambda p, x: (norm(x) + p["b"]) * p["w"])[1] == ["layer_norm", "multiply"]
    assert recovered(lambda p, x: norm(x) * p["w"][:, None])[1] == ["layer_norm", "multiply"]


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_a_shift_of_any_rank_leaves_a_softmax_only_where_it_cancels(rank):
    for axis, peak_axis, keepdims in itertools.product(range(4), range(rank), (True, False)):

        def shifted(p, x, axis=axis, peak_axis=peak_axis, keepdims=keepdims):
            x = ops.concat([x, ops.sin(x)])[:3, :, :3, :3]  # equal sizes let any axes broadcast
            peak = ops.cos(x)[(0,) * (4 - rank)].max(peak_axis, keepdims=keepdims)
            powers = ops.exp(x - peak)
            return powers / powers.sum(axis, keepdims=True)

        cancels = keepdims and peak_axis - rank == axis - 4
        assert ("subtract" not in recovered(shifted)[1]) == cancels


def test_nothing_is_joined_across_a_cut():
    program = simplify(distrt.trace(FUSED["gelu"][0], PARAMS).program(X))
    (erf,) = (o for o in program.operations if o.name() == "erf")
    assert names(match_patterns(program, [erf.origin.index])) == names(program)


def test_an_exported_encoder_gets_all_of_its_layers_back(tmp_path):
    program = load(encoder(layers=2), tmp_path).program(**padded_tokens([3, 2]))
    found = names(match_patterns(simplify(program)))
    assert [found.count(name) for name in ("attention", "layer_norm", "gelu")] == [2, 2, 2]
    assert not {"softmax", "sqrt", "erf"} & set(found)
