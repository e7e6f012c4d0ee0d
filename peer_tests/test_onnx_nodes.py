"""ONNX's own node tests: each passes or is refused, and none gives a wrong answer."""

import warnings

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.backend.test.loader import load_model_tests

import distrt

LEAST_PASSING = 1850  # of the 2,228 in onnx 1.24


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
def test_each_node_test_passes_or_is_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # some expected values overflow on purpose
        cases = load_model_tests(kind="node")
    passed, wrong = 0, {}
    for case in cases:
        try:
            check(case, tmp_path / "case.onnx")
            passed += 1
        except distrt.DistrtError:
            pass
        except Exception as error:
            wrong[case.name] = repr(error)[:300]
    print(f"{passed} of {len(cases)} pass")
    assert wrong == {}
    assert passed >= LEAST_PASSING
