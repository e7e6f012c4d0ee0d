"""`distrt inspect` marks what `run` would refuse, and says what it could not try."""

import numpy as np
import pytest
from click.testing import CliRunner

from distrt.cli import main
from distrt.importers.build import build_function
from distrt.importers.model import InputSpec, Model
from distrt.importers.source import Graph, Node, Table
from distrt.importers.survey import survey
from distrt.ir.program import Origin
from support.onnx_models import model, node, normal, write
from support.paddle_programs import operator, write_program
from support.paddle_records import ZOO

X = normal(2, 3)


def marks(path, *options):
    """The lines that begin with each mark."""
    result = CliRunner().invoke(main, ["inspect", str(path), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    lines = [line.strip() for line in result.output.splitlines()]
    return [[one for one in lines if one.startswith(mark)] for mark in ("UNSUPPORTED", "NOT TRIED")]


def test_every_kind_of_refusal_is_marked_at_once(tmp_path):
    nodes = [
        node("Unique", "x", "unique"),
        node("Neg", "unique", "a"),
        node("RandomNormalLike", "x", "h"),
        node("NonZero", "h", "places"),
        node("Neg", "places", "b"),
        node("LpNormalization", "x", "c", p=3),
    ]
    refused, untried = marks(write(model(nodes, {"x": X}, "a b c"), tmp_path))
    causes = ["Unique", "depends on data", "expected p to be 1 or 2"]
    for cause, line in zip(causes, refused, strict=True):
        assert cause in line
    assert untried == ["NOT TRIED 2 operators that need the results of those"]


def test_a_size_from_an_input_is_marked_unless_that_is_known_to_be_small(tmp_path):
    path = write(model([node("NonZero", "x", "y")], {"x": X}), tmp_path)
    assert "unless x has at most 1,024 elements" in marks(path)[0][0]
    assert "NonZero" in marks(path, "--input", "x=40x40")[0][0]
    refused, (untried,) = marks(path, "--input", "x=4x4")
    assert (refused, "ones for x" in untried) == ([], True)


def test_an_error_counts_as_a_refusal_only_if_no_size_was_guessed(tmp_path):
    path = write(
        model([node("MatMul", "x w", "y")], {"x": X}, stored={"w": normal(7, 2)}), tmp_path
    )
    assert list(map(len, marks(path))) == [0, 1]
    assert list(map(len, marks(path, "--input", "x=2x3"))) == [1, 0]
    assert marks(path, "--input", "x=2x7") == [[], []]


def test_a_paddle_size_that_depends_on_data_is_marked(tmp_path):
    steps = [operator("1.nonzero", [1], [2])]
    (refused,), _ = marks(write_program(tmp_path / "m.json", [np.ones((40, 40), "f")], steps, 2))
    assert "pd_op.nonzero" in refused


def test_a_shape_error_that_no_size_would_mend_is_marked():
    pick = Node("pick", Origin("pick"), ("x",), ("y",))
    graph = Graph({"x": InputSpec("x", (None, None))}, {}, (pick,), {"y": "y"})
    function = build_function("forward", graph, Table({"pick": lambda x: x[x > 0]}), "Net")
    (refused,) = survey(Model({}, {}), function, {}).refused
    assert "depends on data" in refused


@pytest.mark.parametrize("name", ["lenet", "loop", "multi", "legacy/branch"])
def test_a_model_that_runs_has_no_marks(name):
    assert marks(ZOO / name) == [[], []]
