"""A module on the meta device, whose weights are in files."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import distrt
from distrt.errors import ArgumentError, ModelFileError

IDS = torch.arange(12).reshape(4, 3)


def tied():
    module = nn.Sequential(nn.Embedding(12, 3), nn.BatchNorm1d(3), nn.Linear(3, 12))
    module[2].weight = module[0].weight
    return module.eval()


def on_meta():
    with torch.device("meta"):
        return tied()


@pytest.fixture
def state():
    state = {name: x for name, x in tied().state_dict().items() if name != "0.weight"}
    return {n: (torch.rand(x.shape) + 0.5).bfloat16() if x.ndim else x for n, x in state.items()}


@pytest.mark.parametrize("form", ["file", "index", "folder"])
def test_it_is_the_module_with_those_weights(state, tmp_path, form):
    places = {key: "a.safetensors" if form == "file" else f"{key[0]}.safetensors" for key in state}
    for name in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    weights = {"file": tmp_path / "a.safetensors", "index": index, "folder": tmp_path}[form]
    blank, module = on_meta(), tied()
    layer = distrt.from_torch(blank, IDS, weights=weights)
    module.load_state_dict(state, strict=False)
    for training in (False, True):
        actual = (layer.train() if training else layer)(IDS.numpy()).numpy()
        np.testing.assert_allclose(actual, module.train(training)(IDS).detach(), atol=1e-4)
    assert all(one.is_meta for one in blank.state_dict().values())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("2.bias"), "no values for '2.bias'"),
        (lambda state: state.update({"2.bias": torch.ones(5)}), r"'2.bias' has the shape \[5\]"),
    ],
)
def test_files_that_do_not_fit(state, tmp_path, edit, message):
    edit(state)
    save_file(state, tmp_path / "w.safetensors")
    with pytest.raises(ModelFileError, match=message):
        distrt.from_torch(on_meta(), IDS, weights=tmp_path)


def test_misnamed_weights_never_leave_random_ones(state, tmp_path):
    save_file({f"module.{key}": x for key, x in state.items()}, tmp_path / "w.safetensors")
    with pytest.raises(ModelFileError, match=r"It has 'module\."):
        distrt.from_torch(tied(), IDS, weights=tmp_path)


def test_meta_weights_need_files():
    with pytest.raises(ArgumentError, match="weights="):
        distrt.from_torch(on_meta(), IDS)
