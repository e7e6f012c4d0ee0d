"""Collectives inside passes, on GPUs."""

import pytest

from distrt.executable import Means
from support.group_ops import DTYPES, check_group_ops
from support.models import normalised


@pytest.mark.parametrize(
    ("devices", "means"),
    [
        (["gpu:0", "gpu:1", "gpu:2"], Means.NCCL),
        (["gpu:0", "gpu:1"], Means.RING),  # in which neither may send before the other receives
        (["gpu:0", "gpu:1", "gpu:1", "cpu"], Means.RING),  # over NCCL, CUDA IPC and pinned memory
    ],
)
def test_each_op_agrees_with_numpy(stand_in, linked, monkeypatch, devices, means):
    dtypes = DTYPES if means is Means.NCCL else DTYPES[:2]
    check_group_ops(monkeypatch, linked(*devices), means, dtypes)


@pytest.mark.slow
@pytest.mark.long
def test_batch_norm_is_exact_across_replicas(cuda):
    normalised(rows=7).check(device="gpu", stages=1, replicas=2)
