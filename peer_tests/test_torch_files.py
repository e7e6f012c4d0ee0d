"""`.pt2` files, and the page that describes the importer."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.export import Dim

import distrt
from distrt.errors import ShapeError, UnsupportedOpError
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
    with pytest.raises(UnsupportedOpError, match=r"(?s)m\.pt2.*aten\.special_airy_ai"):
        distrt.load(saved(Lambda(torch.special.airy_ai), (torch.ones(2),)))


def test_the_code_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs/torch.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert scope["losses"][-1] < scope["losses"][0]
    assert_close(scope["scores"], scope["classifier"](scope["x"]), 1e-5)
