"""The pass that shrinks masks. The program before it is what the one after must equal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops
from distrt.ir.evaluate import evaluate
from distrt.ir.verify import verify
from distrt.opset.softmax import Attention
from distrt.transforms.patterns import masks
from distrt.transforms.simplify import simplify
from support.onnx_models import normal

X = normal(3, 2, 6, 4, dtype=np.float64)
PADDING = np.arange(6) >= np.array([[0], [2], [6]])  # on the left, so some queries see no key
POSITIONS = np.tile(np.arange(6), (3, 1))


def ranges(positions=POSITIONS):
    """Of the queries and the keys, for each row, as transformers makes them."""
    return distrt.Tensor(positions[:, None, :, None]), distrt.Tensor(positions[:, None, None, :])


def causal(padding, positions=POSITIONS):
    queries, keys = ranges(positions)
    return keys <= queries


def window(padding):
    queries, keys = ranges()
    return (keys <= queries) & (keys > queries - 5)


def padded(padding):
    return padding[:, None, None].broadcast_to((3, 1, 6, 6))


def rewritten(mask, layers=1):
    def model(p, x, padding):
        seen = mask(padding)
        for _ in range(layers):
            x = ops.attention(x, ops.sin(x), ops.cos(x), seen)
        return x

    before = simplify(distrt.trace(model, {}).program(X, PADDING))
    return before, verify(masks.shrink_masks(before))


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize(
    ("mask", "is_causal", "shape"),
    [
        (causal, True, None),
        (lambda p: causal(p) & padded(p), True, (3, 1, 1, 6)),
        (lambda p: causal(p) | padded(p), False, (3, 1, 6, 6)),
        (padded, False, (3, 1, 1, 6)),
        (window, False, (1, 1, 6, 6)),  # which differs from a causal mask in one place
        (lambda p: causal(p, POSITIONS % [[6], [6], [5]]), False, (3, 1, 6, 6)),
        (lambda p: ops.where(causal(p), 0.0, -2.0), False, (1, 1, 6, 6)),
    ],
)
def test_a_mask_keeps_only_what_it_needs(mask, is_causal, shape, is_folded, monkeypatch):
    monkeypatch.setattr(masks, "_BAND", 24)
    monkeypatch.setattr("distrt.tracing.trace._FOLD_LIMIT", 1000 if is_folded else 20)
    before, after = rewritten(mask)
    (one,) = (one for one in after.operations if isinstance(one.op, Attention))
    assert one.op.causal == is_causal
    assert [value.type.shape for value in one.operands[3:]] == ([shape] if shape else [])
    arrays = {"x": X, "padding": PADDING}
    assert_allclose(evaluate(after, arrays)[0], evaluate(before, arrays)[0], atol=1e-12)


def test_layers_that_fold_the_same_mask_share_its_array(monkeypatch):
    monkeypatch.setattr("distrt.tracing.trace._LEAST_SHARED", 1)
    before, _ = rewritten(window, layers=3)
    made = {one.results[0]: one.op for one in before.operations}
    read = [one.operands[3] for one in before.operations if isinstance(one.op, Attention)]
    assert (len(read), len({id(made[value].array) for value in read})) == (3, 1)
