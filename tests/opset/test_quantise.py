"""The quantiser and the unpacking, against their definitions."""

import hashlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from distrt.errors import ConfigError
from distrt.ir.arrays import HOST
from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32, TensorType
from distrt.opset.packed import Packing, Unpack
from distrt.opset.quantise import scheme

both = pytest.mark.parametrize("name", ["int8", "int4"])


def rounded(name, matrix):
    chosen = pickle.loads(pickle.dumps(scheme(name, matrix.shape)))
    stored = chosen.quantise(matrix)
    assert tuple(map(TensorType.of, stored)) == chosen.types
    return Unpack(chosen.packing).compute(HOST, *stored)


def test_codes_are_read_low_bits_first_with_their_blocks_scale_and_zero():
    codes, scales = np.array([[0xF1, 0x08], [0x72, 0x03]], np.uint8), np.array([[1.0, 2.0]])
    unsigned, signed = Packing(4, 3, (2, 2), zero=8), Packing(4, 3, (2, 2), signed=True)
    assert Unpack(unsigned).compute(HOST, codes, scales).tolist() == [[-7, 7, 0], [-6, -1, -10]]
    values = Unpack(signed).compute(HOST, codes, scales, np.array([[0.5, 1.0]]))
    assert values.tolist() == [[0.5, -1.5, -18], [1.5, 6.5, 4]]


@both
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 5, 97), (0, 4), (4, 0), (40, 2049)], ids=str)
def test_each_weight_is_within_a_step(name, dtype, shape):
    matrix = np.random.default_rng(0).uniform(-1, 1, shape).astype(dtype)
    error = np.abs(rounded(name, matrix) - matrix.astype(FLOAT32))
    assert error.max(initial=0) <= (0.505 / 127 if name == "int8" else 1.3 / 15)


@both
def test_zeros_stay_and_broken_weights_do_not_become_finite(name):
    matrix = np.zeros((6, 64), FLOAT32)
    matrix[1:, 3] = np.nan, np.inf, -np.inf, 1e38, 1e-20
    values = rounded(name, matrix)
    assert np.isnan(values[1:4, 3]).all()
    assert not values[0].any()
    assert not values[:, 32:].any()
    assert values[4:, 3] == pytest.approx([1e38, 1e-20], rel=0.01, abs=0)


@both
def test_any_run_of_rows_gives_those_rows(name):
    matrix = np.random.default_rng(0).normal(size=(3, 50, 700)).astype(FLOAT32)
    chosen = scheme(name, matrix.shape)
    for rows in (np.s_[1, 7:8], np.s_[:, 20:], np.s_[2]):
        for part, whole in zip(chosen.quantise(matrix[rows]), chosen.quantise(matrix), strict=True):
            assert_array_equal(part, whole[rows], strict=True)


@pytest.mark.parametrize(
    ("name", "digest"), [("int8", "4dd0299b614dffb5"), ("int4", "4f4d2e29681238be")]
)
def test_the_bits_never_change_since_checkpoints_make_them_again(name, digest):
    n = np.arange(90 * 333).reshape(90, 333)
    matrix = np.ldexp(n * n * 7919 % 20011 - 9000, n // 333 - 70).astype(FLOAT32)
    matrix[0, :40], matrix[1, 5], matrix[2, 70] = 0, np.nan, -np.inf
    stored = scheme(name, matrix.shape).quantise(matrix)
    assert hashlib.sha256(b"".join(x.tobytes() for x in stored)).hexdigest()[:16] == digest


def test_an_unknown_name_is_refused():
    with pytest.raises(ConfigError, match="'int8' or 'int4', got 'nf4'"):
        scheme("nf4", (2, 2))
