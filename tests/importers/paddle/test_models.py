"""A sample of what `make test-peers` compares with live Paddle, recorded to run without it.

The archive has folders that `python -m paddle_cases.export` wrote, from `peer_tests`: under `json`
with Paddle 3.3.1, and under `pdmodel` with Paddle 2.6.2.
"""

import tarfile

import numpy as np
import pytest

import distrt
from support.paddle_records import ZOO, assert_outputs_and_gradients

ARCHIVE = ZOO / "models.tar.xz"
with tarfile.open(ARCHIVE) as listed:
    NAMES = [name for name in listed.getnames() if name.count("/") == 1]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_model_gives_paddles_outputs_and_gradients_in_pieces(unpacked, name):
    layer, record = distrt.load(unpacked / name), dict(np.load(unpacked / name / "reference.npz"))
    microbatches = 1 if record["coupled"] else 2
    with distrt.Pipeline(layer, stages=2, microbatches=microbatches, cluster="inprocess"):
        assert_outputs_and_gradients(layer, record)
