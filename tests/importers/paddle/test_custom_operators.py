"""A saved model finds its custom operators by name, and names all that are missing."""

import numpy as np
import pytest

import distrt
from distrt.errors import ModelFileError, UnsupportedOpError
from support.paddle_programs import edited
from support.paddle_records import ZOO, assert_close, assert_outputs, recorded

FORMATS = pytest.mark.parametrize("name", ["custom/pir", "custom/legacy"])


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    for table in ("_declared", "_registered"):
        monkeypatch.setattr(distrt.OpMetaInfoMap.instance(), table, {})


def register(weight="Weight"):
    (
        distrt.OpMetaInfoBuilder("affine")
        .inputs(["X", weight])
        .outputs(["Y", "Twice"])
        .set_kernel_fn(lambda x, w, shift: [x * w + shift, 2 * x])
        .set_infer_shape_fn(lambda x, w: [x, x])
        .set_infer_dtype_fn(lambda x, w: [x, x])
        .set_rowwise()
        .set_backward_op("affine_grad")
        .inputs(["X", weight, "Y@GRAD", "Twice@GRAD"])
        .outputs(["X@GRAD", f"{weight}@GRAD"])
        .set_kernel_fn(lambda x, w, dy, dtwice, shift: [dy * w + 2 * dtwice, (dy * x).sum(0)])
    )
    distrt.register_all_custom_operator()


@FORMATS
def test_a_saved_model_trains_through_a_custom_operator(name):
    register()
    layer, record = distrt.load(ZOO / name), recorded(name)
    with distrt.Pipeline(layer, stages=2, microbatches=2, cluster="inprocess"):
        assert_outputs(layer, record)[0].sum().backward()
    weights = layer.state_dict()
    hidden = record["in_0"] @ weights["linear_0.w_0"] + weights["linear_0.b_0"]
    slope = 1 - np.tanh(hidden * weights["model_0.w_0"] + 0.25) ** 2
    expected = (hidden * slope).sum(0) * weights["linear_1.w_0"].sum(1)
    assert_close(layer.parameters()["model_0.w_0"].grad, expected)


@pytest.mark.ray
@pytest.mark.usefixtures("private_ray")
def test_registering_on_the_driver_is_enough_for_actors():
    register()
    layer = distrt.load(ZOO / "custom/pir")
    with distrt.Pipeline(layer, stages=2, device="cpu"):
        assert_outputs(layer, recorded("custom/pir"))


@FORMATS
def test_an_unregistered_operator_is_named(name):
    with pytest.raises(UnsupportedOpError, match="affine"):
        distrt.load(ZOO / name)


def test_a_pdmodel_needs_the_slots_that_it_was_saved_with():
    register(weight="W")
    with pytest.raises(ModelFileError, match=r"inputs \['Weight', 'X'\]"):
        distrt.load(ZOO / "custom/legacy")


def test_everything_that_is_missing_is_listed_at_once(tmp_path):
    def change(operators):
        for operator in operators:
            if operator["#"] == "1.matmul":
                operator["#"] = "1.cholesky"
            if operator["#"] == "1.tanh":
                operator["A"].append({"N": "steepness", "AT": {"#": "0.a_i32", "D": 2}})

    with pytest.raises(UnsupportedOpError) as caught:
        distrt.load(edited("custom/pir", tmp_path, change))
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "pd_op.cholesky in Linear (2 uses)",
        "custom_op.affine",
        "pd_op.tanh with steepness=2",
    ]
