"""Finding a model's files, and writing them again."""

import mmap
import shutil

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distrt
from distrt.errors import ModelFileError
from distrt.importers.load import load_model
from distrt.importers.model import Stream
from distrt.importers.paddle.tensors import Declared, read_tensors, write_tensors
from distrt.importers.shelf import Shelf
from support.paddle_programs import copied
from support.paddle_records import ZOO, assert_close, assert_outputs, recorded


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("mlp", [".json", ".pdiparams"]),
        ("legacy/mlp", [".pdmodel", ".pdiparams", ".pdiparams.info"]),
        ("multi", [".json", ".meta", ".encode.json", ".score.pdiparams"]),
    ],
)
def test_a_prefix_a_folder_or_any_file_is_a_path(tmp_path, monkeypatch, name, endings):
    prefix, functions = copied(name, tmp_path), distrt.load(ZOO / name).function_names()
    (tmp_path / "tokenizer.json").write_text('{"vocabulary": []}')
    monkeypatch.chdir(tmp_path)
    for path in [prefix, tmp_path, ".", prefix.name, *(f"{prefix}{end}" for end in endings)]:
        layer = distrt.load(path)
        assert layer.function_names() == functions
        assert_outputs(layer, recorded(name))


def test_the_json_is_taken_unless_the_pdmodel_beside_it_is_named(tmp_path):
    copied("mlp", tmp_path), copied("legacy/mlp", tmp_path)
    assert "pd_op.matmul" in load_model(tmp_path).functions["forward"].source_ops
    assert "matmul_v2" in load_model(tmp_path / "mlp.pdmodel").functions["forward"].source_ops


def test_a_path_that_names_no_single_model_says_why(tmp_path):
    with pytest.raises(ModelFileError, match="expected a folder with"):
        distrt.load(tmp_path)
    with pytest.raises(ModelFileError, match="absent: no such file"):
        distrt.load(tmp_path / "absent")
    shutil.copy(ZOO / "gpt.pdiparams", tmp_path)
    with pytest.raises(ModelFileError, match="program beside it"):
        distrt.load(tmp_path / "gpt.pdiparams")
    copied("mlp", tmp_path), copied("lenet", tmp_path)
    with pytest.raises(ModelFileError, match="holds lenet, mlp"):
        distrt.load(tmp_path)


@pytest.mark.parametrize("name", ["mlp", "legacy/mlp"])
def test_frozen_parameters_stay_frozen(name):
    weights = distrt.load(ZOO / name).parameters()
    assert [key for key, weight in weights.items() if weight.stop_gradient] == ["linear_0.b_0"]


def test_running_statistics_are_frozen_without_the_notes_on_parameters(tmp_path):
    prefix = copied("legacy/resnet", tmp_path)
    (tmp_path / "resnet.pdiparams.info").unlink()
    frozen = {key for key, one in distrt.load(prefix).parameters().items() if one.stop_gradient}
    assert {f"state_{key}" for key in frozen} == {
        key for key in recorded("resnet", "train_") if key.startswith("state_")
    }


def test_weights_are_mapped_from_their_file(monkeypatch):
    monkeypatch.setattr("distrt.mapped._LEAST_MAPPED_BYTES", 1)
    for array in load_model(ZOO / "gpt").parameters.values():
        while isinstance(array, np.ndarray):
            array = array.base
        assert isinstance(array.obj, mmap.mmap)


@pytest.mark.parametrize("name", ["lstm", "multi", "multi_split", "legacy/resnet"])
def test_an_untouched_model_is_saved_byte_for_byte(tmp_path, name):
    prefix = copied(name, tmp_path / "source")
    distrt.load(prefix).save(tmp_path / "saved" / prefix.name)
    assert contents(tmp_path / "saved") == contents(tmp_path / "source")


@pytest.mark.parametrize("name", ["mlp", "legacy/mlp", "multi", "multi_split"])
def test_trained_weights_can_be_saved_over_their_source_from_an_open_pipeline(tmp_path, name):
    prefix, record = copied(name, tmp_path), recorded(name)
    layer, bystander = distrt.load(prefix), distrt.load(prefix)
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1)
    settings = {"loss": distrt.ops.mse_loss, "stages": 2, "cluster": "inprocess"}
    with distrt.Pipeline(layer, optimizer=optimizer, **settings) as pipeline:
        pipeline.train_step(record["in_0"], record["cot_0"])
        layer.save(prefix)
    again = distrt.load(prefix)
    assert again.function_names() == layer.function_names()
    for key, weight in layer.state_dict().items():
        assert_array_equal(again.state_dict()[key], weight)
    assert np.abs(again(record["in_0"]).numpy() - record["out_0"]).max() > 1e-3
    assert_close(bystander(record["in_0"]), record["out_0"])


def test_bfloat16_weights_are_rounded_to_the_nearest_even_when_saved(tmp_path):
    declared, path = {"w": Declared((1004,), "bfloat16", True)}, tmp_path / "model.pdiparams"
    ties = [1 + 2**-8, 1 + 3 * 2**-8, np.nan, -np.inf]
    weight = np.float32([*ties, *np.random.default_rng(0).normal(size=1000)])
    with path.open("wb") as file:
        write_tensors(file, declared, {"w": Stream.of(weight)})
    expected = weight.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert_array_equal(read_tensors(path, declared, Shelf())["w"], expected)


def test_saving_refuses_to_leave_a_model_that_would_load_wrongly(tmp_path):
    prefix = copied("multi", tmp_path)
    before, layer = contents(tmp_path), distrt.load(ZOO / "mlp")
    with pytest.raises(ModelFileError, match=r"multi\.meta would be read as part"):
        layer.save(prefix)
    with pytest.raises(ModelFileError, match="the source's own format"):
        layer.save(tmp_path / "other.pdmodel")
    assert contents(tmp_path) == before
