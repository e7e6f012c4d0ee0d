"""`.pt2` files, and the page that describes the importer."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

import distrt
from distrt.errors import ModelFileError, ShapeError, UnsupportedOpError
from peer_tests.torch_cases.architectures import build
from peer_tests.torch_cases.compare import assert_close, assert_same_gradients, assert_same_outputs
from peer_tests.torch_cases.modules import Lambda, Stateful

FREE_BATCH = ({0: Dim.AUTO},)


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)

    def saved(module, args, kwargs=None, shapes=None, decomposed=False):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
        torch.export.save(
            program.run_decompositions() if decomposed else program, tmp_path / "m.pt2"
        )
        return tmp_path / "m.pt2"

    return saved


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_file_keeps_ties_frozen_weights_and_a_free_batch(saved, decomposed, tmp_path):
    module = Stateful().eval()
    path = saved(module, (torch.randn(5, 4),), None, FREE_BATCH, decomposed)
    layer = distrt.load(path.rename(path.with_suffix(".PT2")))
    assert_same_outputs(layer, module, (torch.randn(1, 4),))
    assert_same_gradients(layer, module, (torch.randn(7, 4),), stages=2, microbatches=3)
    layer.save(tmp_path / "weights.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), module.state_dict())


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("exported_training", [False, True])
def test_batch_norm_follows_the_layers_mode(saved, exported_training, decomposed):
    module = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    ).train(exported_training)
    x = torch.randn(4, 2, 7, 7)
    layer = distrt.load(saved(module, (x,), decomposed=decomposed))
    for training in (False, True, False):
        assert_same_outputs(
            layer.train() if training else layer.eval(), module.train(training), (x,)
        )
    assert_close(layer.parameters()["1.running_var"], module[1].running_var, 1e-5)
    assert layer.state_dict()["1.num_batches_tracked"] == exported_training


@pytest.mark.parametrize("exported_training", [False, True])
def test_dropout_follows_the_layers_mode(saved, exported_training):
    x = torch.ones(50, 50)
    layer = distrt.load(saved(nn.Dropout(0.5).train(exported_training), (x,)))
    assert np.unique(layer(x).numpy()).tolist() == [1]
    assert np.unique(layer.train()(x).numpy()).tolist() == [0, 2]


def test_a_transformers_model_keeps_its_keywords_and_its_output(saved):
    module, inputs = build("llama")
    example = inputs(2, 8)
    shapes = {name: {0: Dim.AUTO, 1: Dim.AUTO} for name in example} | {"use_cache": None}
    layer = distrt.load(saved(module, (), example | {"use_cache": False}, shapes))
    batch = inputs(3, 5)
    assert_close(layer(**batch).logits, module(**batch).logits, 1e-4)
    assert_same_gradients(layer, module, batch, stages=2, microbatches=2)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 3), (5, 3)], r"% 2\) == 0"),
        ([(4, 3), (6, 3)], "axis 0 of 'inputs_1' to be 4"),
        ([(10, 3), (10, 3)], "axis 0 of 'inputs_0' to be from 0 to 8"),
        ([(4, 2), (4, 3)], r"expected float32\[\?, 3\]"),
    ],
)
def test_sizes_that_the_export_ruled_out_are_refused(saved, shapes, message):
    module = Lambda(lambda x, y: x + y if x.shape[0] % 2 == 0 and x.shape[0] < 9 else x)
    example = (torch.ones(4, 3), torch.ones(4, 3))
    layer = distrt.load(saved(module, example, None, (FREE_BATCH * 2,)))
    assert_same_outputs(layer, module, (torch.ones(6, 3), torch.ones(6, 3)))
    with pytest.raises(ShapeError, match=message):
        layer(*map(torch.ones, shapes))


def test_an_unknown_operator_is_named_with_its_file(saved):
    with pytest.raises(UnsupportedOpError, match=r"(?s)m\.pt2.*aten\.lgamma"):
        distrt.load(saved(Lambda(torch.lgamma), (torch.ones(2),)))


def _without_weights(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content[:4] if name.endswith("weight_0") else content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:2000]),
        lambda path: path.write_bytes(b""),
        lambda path: torch.save({"weight": torch.ones(2)}, path),
        _without_weights,
        Path.unlink,
    ],
)
def test_a_damaged_file_is_named(saved, damage):
    path = saved(nn.Linear(4, 4), (torch.ones(2, 4),))
    damage(path)
    with pytest.raises(ModelFileError, match=r"m\.pt2"):
        distrt.load(path)


def test_the_code_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs/torch.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert scope["losses"][-1] < scope["losses"][0]
    assert_close(scope["scores"], scope["classifier"](scope["x"]), 1e-5)
