"""Models that live Paddle exports give its outputs and gradients, whole and on two stages."""

import functools
import json
import shutil

import numpy as np
import pytest

import distrt
from distrt.errors import BatchCoupledError, GradientError
from distrt.importers.load import load_model
from support.live_paddle import OLD_PADDLE, installed, run_paddle
from support.paddle_records import assert_close, assert_outputs, assert_outputs_and_gradients

pytestmark = pytest.mark.timeout(900)

GROUPS = json.loads(run_paddle("export"))
SMALL = [(group, name) for group in GROUPS if group != "vision" for name in GROUPS[group]]

# Where Paddle's gradient is not that of its own output, or the file cannot say where it stops.
WRONG_GRADIENTS = {
    "json": {"resize_to_one", "spectral_norm", "after_list", "float8"},
    "pdmodel": {"gather", "spectral_norm", "stop_by_context", "stop_by_flag"}
    | set(GROUPS["stops"]) - {"from_zeros", "from_list", "constant_sides", "sum_in_loop"},
}
PYLAYERS = ["own_backward", "straight_through"]
ONLY_IN_OLD_PADDLE = {"quantised_layers"}
FAULTS_OF_OLD_PADDLE = {
    "bce_positive_weight": "its kernel is wrong for negative logits",
    "set_in_loop": "it exports a Python float as float64",
    "swin": "it drops the slice assignments from the export",
    "whole_loop": "its export overwrites the value that a loop's variable starts from",
}


@pytest.fixture(scope="module")
def export(request, tmp_path_factory):
    @functools.cache
    def export(form, group, *names, packages=None):
        folder = tmp_path_factory.mktemp(f"{form}_{group}")
        packages = OLD_PADDLE if form == "pdmodel" else packages
        version = installed(packages, request.config.cache) if packages else None
        run_paddle("export", group, folder, *names, version=version)
        return folder

    return export


def load(folder, form):
    if (folder / "refused.txt").exists():
        expected = (form == "json") == (folder.name in ONLY_IN_OLD_PADDLE)
        assert expected, (folder / "refused.txt").read_text()
        pytest.skip("this version of Paddle cannot run or export it")
    return distrt.load(folder / f"model.{form}"), dict(np.load(folder / "reference.npz"))


@pytest.mark.parametrize(("group", "name"), SMALL)
@pytest.mark.parametrize("form", ["json", "pdmodel"])
def test_a_model_matches_paddle_whole_and_in_pieces(export, form, group, name):
    if form == "pdmodel" and name in FAULTS_OF_OLD_PADDLE:
        pytest.skip(FAULTS_OF_OLD_PADDLE[name])
    layer, record = load(export(form, group) / name, form)
    has_gradients = name not in WRONG_GRADIENTS[form] and name not in PYLAYERS
    compare = assert_outputs_and_gradients if has_gradients else assert_outputs
    compare(layer, record)
    with distrt.Pipeline(layer, stages=2, microbatches=2, cluster="inprocess"):
        if not record["coupled"]:
            compare(layer, record)
            return
        with pytest.raises(BatchCoupledError):
            compare(layer, record)
    with distrt.Pipeline(layer, stages=2, cluster="inprocess"):
        compare(layer, record)


@pytest.mark.parametrize("name", GROUPS["edges"])
@pytest.mark.parametrize("release", ["3.0.0", "3.1.1"])
def test_kinks_and_ties_follow_the_release_that_wrote_the_file(export, release, name):
    folder = export("json", "edges", packages=f"paddlepaddle=={release} astor decorator")
    assert_outputs_and_gradients(*load(folder / name, "json"))


@pytest.mark.parametrize("name", PYLAYERS)
@pytest.mark.parametrize("form", ["json", "pdmodel"])
def test_a_pylayer_refuses_gradients_but_what_follows_it_trains(export, form, name):
    layer, record = load(export(form, "stops") / name, form)
    with pytest.raises(GradientError, match="PyLayer"):
        assert_outputs_and_gradients(layer, record)
    for key, weight in layer.parameters().items():
        weight.stop_gradient = not key.startswith("linear_2")
    (layer(record["in_0"]) * record["cot_0"]).sum().backward()
    assert_close(layer.parameters()["linear_2.w_0"].grad, record["grad_linear_2.w_0"])


@pytest.mark.parametrize(("form", "least"), [("json", 250), ("pdmodel", 240)])
def test_the_cases_use_many_operators(export, form, least):
    used = set()
    for group, name in SMALL:
        folder = export(form, group) / name
        if not (folder / "refused.txt").exists():
            used.update(load_model(folder).functions["forward"].source_ops)
    used = {name.removesuffix("_") for name in used if not name.startswith("builtin.")}
    print(f"{len(used)} operators in .{form} files")
    assert len(used) >= least


@pytest.mark.parametrize(
    ("form", "name"),
    [("json", name) for name in GROUPS["vision"]]
    + [("pdmodel", name) for name in GROUPS["vision"] if not name.endswith("float64")],
)
def test_a_vision_model_matches_paddle_on_two_stages(export, form, name):
    folder = export(form, "vision", name) / name
    assert not (folder / "refused.txt").exists(), (folder / "refused.txt").read_text()
    layer, record = load(folder, form)
    with distrt.Pipeline(layer, stages=2, microbatches=2, cluster="inprocess"):
        assert_outputs_and_gradients(layer, record, tolerance=record["tolerance"])
    shutil.rmtree(folder)  # together they fill gigabytes
