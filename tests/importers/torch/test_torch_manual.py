"""What can be checked of the torch importer without torch. The rest is in peer_tests."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import distrt
from distrt.errors import ModelFileError
from distrt.importers.torch.converters import pairs
from distrt.importers.torch.table import SECTIONS

PAGE = Path(__file__).parents[3] / "docs" / "torch-operators.md"


def operator_lines():
    sections = SECTIONS | {"On complex numbers": pairs.ROWS}
    names = {
        kind: {row.removesuffix(".default") for row in rows} for kind, rows in sections.items()
    }
    return [f"| {kind} | `{'` `'.join(sorted(rows))}` |" for kind, rows in names.items()]


def test_the_page_lists_every_operator():
    table = re.search(r"(?s)\| Kind \| ATen operators \|\n\S+\n(.*?)\n(?!\|)", PAGE.read_text())
    expected = "\n".join(operator_lines())
    assert table[1] == expected, f"docs/torch-operators.md should have:\n{expected}"


def test_no_row_hides_another():
    names = [name for rows in SECTIONS.values() for name in rows]
    assert len(names) == len(set(names))


def test_an_output_named_loss_needs_no_loss_function():
    layer = distrt.trace(lambda p, x: {"y": x, "loss": (x * p["w"]).sum()}, {"w": [2.0, 3.0]})
    with distrt.Pipeline(layer, stages=1, cluster="inprocess") as pipeline:
        assert pipeline.forward_backward(np.ones((4, 2))).loss == 20


@pytest.mark.parametrize("name", ["model.pt2", "MODEL.PT2"])
def test_a_pt2_without_torch_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelFileError, match=rf"{name}.*distrt\[torch\]"):
        distrt.load(name)
