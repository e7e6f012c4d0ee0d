"""The shards' terms of a loss, and their gradients, are those of the loss on one worker."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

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
