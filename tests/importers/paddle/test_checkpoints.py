"""`.pdparams` files are pickles, and are read without running anything that they name."""

import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distrt
from distrt.errors import DistrtError, ModelFileError
from support.paddle_programs import copied
from support.paddle_records import ZOO


@pytest.fixture
def layer():
    return distrt.load(ZOO / "branch")


def doubled(layer):
    return {name: np.asfortranarray(2 * weight) for name, weight in layer.state_dict().items()}


def flat(weights):
    names = {f"block.{place}": name for place, name in enumerate(weights)}
    return {key: weights[name] for key, name in names.items()} | {
        "StructuredToParameterName@@": names
    }


def nested(weights):
    model = OrderedDict((f"block.{n}", pair) for n, pair in enumerate(weights.items()))
    return {"epoch": 3, "opt": {"moment": ("moment_0", np.ones(3))}, "model": model}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("arrange", [flat, nested])
def test_a_checkpoint_replaces_the_weights(layer, tmp_path, arrange, protocol):
    weights, path = doubled(layer), tmp_path / "weights.pdparams"
    path.write_bytes(pickle.dumps(arrange(weights), protocol))
    for strict in (True, False):  # the names may have gone to other layers of the same shapes
        with pytest.raises(DistrtError, match="use_structured_name=False"):
            layer.set_state_dict(path, strict)
    layer.set_state_dict(path, use_structured_name=False)
    for name, weight in layer.state_dict().items():
        assert_array_equal(weight, weights[name])


def test_weights_that_the_export_left_out_are_passed_over_on_request(layer, tmp_path):
    weights, path = doubled(layer) | {"pooler.w_0": np.ones(2)}, tmp_path / "weights.pdparams"
    path.write_bytes(pickle.dumps(weights, 4))
    with pytest.raises(DistrtError, match=r"no parameter 'pooler\.w_0'"):
        layer.set_state_dict(path)
    assert layer.set_state_dict(path, strict=False) == ([], ["pooler.w_0"])
    assert_array_equal(layer.state_dict()["linear_0.w_0"], weights["linear_0.w_0"])


def test_keys_are_matched_where_the_export_has_notes_on_them(tmp_path):
    layer = distrt.load(prefix := copied("legacy/branch", tmp_path))
    weights, path = doubled(layer), tmp_path / "weights.pdparams"
    notes = {name: {"structured_name": f"block.{place}"} for place, name in enumerate(weights)}
    (tmp_path / "branch.pdiparams.info").write_bytes(pickle.dumps(notes))
    saved = flat(weights)
    table = saved["StructuredToParameterName@@"]
    table.update(zip(list(table), reversed(list(table.values())), strict=True))  # made in reverse
    path.write_bytes(pickle.dumps(saved))
    (layer := distrt.load(prefix)).set_state_dict(path)
    for name, weight in layer.state_dict().items():
        assert_array_equal(weight, weights[name])


class Runs:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("file", ["weights.pdparams", "branch.pdiparams.info"])
def test_a_pickle_cannot_run_code(layer, tmp_path, file):
    prefix, witness = copied("legacy/branch", tmp_path), tmp_path / "witness"
    for call in (Runs(os.mkdir, str(witness)), Runs(eval, f"open({str(witness)!r}, 'w')")):
        (tmp_path / file).write_bytes(pickle.dumps({"weight": call}))
        with pytest.raises(ModelFileError, match=f"{file}.*asks to run"):
            distrt.load(prefix).set_state_dict(tmp_path / "weights.pdparams")
    assert not witness.exists()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"weight": np.array([None])}, "arrays of real numbers"),
        ([1, 2], "expected a state dict"),
        ({"linear_0.w_0": np.ones((2, 2), np.float32)}, r"float32\[6, 6\]"),
    ],
)
def test_a_checkpoint_of_something_else_changes_nothing(layer, tmp_path, saved, cause):
    before, path = layer.state_dict(), tmp_path / "weights.pdparams"
    saved = doubled(layer) | saved if isinstance(saved, dict) else saved
    path.write_bytes(pickle.dumps(saved, 4))
    with pytest.raises(DistrtError, match=cause):
        layer.set_state_dict(path)
    for name, weight in layer.state_dict().items():
        assert_array_equal(weight, before[name])


def test_weights_alone_are_not_a_model(tmp_path):
    with pytest.raises(ModelFileError, match="only weights"):
        distrt.load(tmp_path / "weights.pdparams")
