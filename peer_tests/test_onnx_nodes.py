"""ONNX's own node tests: each passes, but for those listed as refused."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.backend.test.loader import load_model_tests

import distrt
from distrt.errors import UnsupportedOpError

REFUSED = Path(__file__).with_name("onnx_refusals.txt")


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def check(case, path):
    path.write_bytes(case.model.SerializeToString())
    layer = distrt.load(path)
    for inputs, outputs in case.data_sets:
        for got, want in zip(layer.forward(list(map(as_array, inputs))), outputs, strict=True):
            want = np.asarray(as_array(want))
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind in "biu":
                assert_array_equal(got.numpy(), want)
                continue
            # ONNX's own runner allows bfloat16 this much.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            assert_allclose(got.numpy().astype(float), want.astype(float), rtol, case.atol)


@pytest.mark.timeout(900)
def test_each_node_test_passes_or_is_listed_as_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # some expected values overflow on purpose
        cases = load_model_tests(kind="node")
    refused, wrong = set(), {}
    for case in cases:
        try:
            check(case, tmp_path / "case.onnx")
        except UnsupportedOpError:
            refused.add(case.name)
        except Exception as error:  # these files are sound, so no other error of ours is right
            wrong[case.name] = repr(error)[:300]
    print(f"{len(cases) - len(refused) - len(wrong)} of {len(cases)} pass")
    assert wrong == {}
    lines = REFUSED.read_text().splitlines()
    assert refused == {name for line in lines for name in line.partition("#")[0].split()}
