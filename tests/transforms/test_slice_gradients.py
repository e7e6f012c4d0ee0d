"""The gradients of slices that cover an axis once are concatenated, and others are added."""

import numpy as np
import pytest

import distrt
from distrt.ir.verify import verify
from distrt.transforms.autodiff import differentiate
from distrt.transforms.fusion.slice_gradients import sum_slice_gradients

CASES = {
    "thirds": (np.s_[:, :2], np.s_[:, 2:4], np.s_[:, 4:]),
    "uneven and out of order": (np.s_[:, 5:], np.s_[:, :1], np.s_[:, 1:5]),
    "indices": tuple(np.s_[:, index] for index in range(6)),
    "a gap": (np.s_[:, :2], np.s_[:, 3:]),
    "an overlap as large as the gap": (np.s_[:, :3], np.s_[:, 2:5]),
    "alternate": (np.s_[:, ::2], np.s_[:, 1::2]),
    "two axes": (np.s_[:, :3], np.s_[:, :, 3:]),
}
JOINED = list(CASES)[:3]


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_right_and_only_a_cover_is_joined(case):
    def function(params, x):
        y = x * params["scale"]
        return sum((y[index] * factor).sum() for factor, index in enumerate(CASES[case], 2))

    x = np.arange(72.0).reshape(2, 6, 6)
    layer = distrt.trace(function, {"scale": np.ones((6, 6))})
    expected = np.zeros_like(x)
    for factor, index in enumerate(CASES[case], 2):
        expected[index] += factor * x[index]

    layer(x).backward()
    np.testing.assert_array_equal(layer.parameters()["scale"].grad.numpy(), expected.sum(0))
    program = layer.program(x)
    (stage,) = differentiate([program], {"scale"}, {program.outputs[0].name})
    backward = verify(sum_slice_gradients(stage.backward))
    names = {operation.op.name for operation in backward.operations}
    assert names & {"concat", "spread"} == {"concat" if case in JOINED else "spread"}
