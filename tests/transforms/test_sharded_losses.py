"""The shards' terms of a loss, and their gradients, are those of the loss on one worker."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distrt
from distrt import ops
from distrt.errors import IndexRangeError
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from distrt.kernels.cpu.backend import CpuBackend
from support.sharded_losses import assert_like_one_worker, on_shards

BACKEND = CpuBackend()


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize(("units", "shards"), [(14, 2), (14, 3), (7, 3), (2, 2)])
def test_the_terms_and_gradients_are_those_of_one_worker(units, shards, dtype):
    for wide in {False, dtype.itemsize == 2}:
        assert_like_one_worker(BACKEND, dtype, units, shards, wide)


def test_a_confident_row_keeps_its_small_loss():
    logits = np.array([[0, -30, -31, -32], [-33, -32, 7, -40]], FLOAT32)
    labels = np.array([0, 2])
    losses, _ = on_shards(BACKEND, logits, labels, np.ones(2, FLOAT32), units=4, shards=2)
    assert_allclose(losses, np.exp([[-30, -31, -32], [-40, -39, -47]]).sum(1), rtol=1e-5)


@pytest.mark.parametrize("bad", [4, -1])
def test_a_label_outside_the_whole_vocabulary_is_refused(bad):
    with pytest.raises(IndexRangeError, match="expected labels from 0 to 3, or -100 to ignore"):
        on_shards(BACKEND, np.ones((2, 4)), np.array([3, bad]), np.ones(2), units=4, shards=2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 1e-5), (BFLOAT16, 2**-7)], ids=str)
def test_a_log_softmax_bears_confident_rows_and_a_share_that_is_ruled_out(dtype, tolerance):
    x = np.array([[0, -30, -31, -32, 9, 9], [-300, -302, -300, -304, 0, 0]])
    bias = np.array([0, 0, 0, 0, -np.inf, -np.inf])
    weights = {"head": np.eye(6, dtype=dtype), "bias": bias.astype(dtype)}
    layer = distrt.trace(lambda p, x: ops.log_softmax(x @ p["head"] + p["bias"], -1), weights)
    with distrt.Pipeline(layer, cluster="inprocess", tensor_parallel=3), distrt.no_grad():
        actual = layer(x.astype(dtype)).numpy()
    expected = x + bias - np.logaddexp.reduce(x + bias, 1, keepdims=True)
    assert_allclose(actual.astype(FLOAT64), expected, tolerance)
