"""A file is blamed only where it is shown to be at fault."""

import numpy as np
import pytest

import distrt
from distrt.errors import ImporterError, ModelFileError, UnsupportedOpError
from distrt.importers.build import build_function
from distrt.importers.limits import check_shape
from distrt.importers.model import InputSpec, Model
from distrt.importers.source import Graph, Node, Table
from distrt.ir.program import Origin
from support.onnx_models import load, model, node, normal, write
from support.paddle_programs import edited
from support.paddle_records import ZOO, inputs_of, recorded

X = normal(2, 3)


def buggy(*arguments, **keywords):
    return {}["slip"]


def assert_our_own(action):
    with pytest.raises(ImporterError, match=r"KeyError: 'slip'.*bug in distrt") as caught:
        action()
    assert isinstance(caught.value.__cause__, KeyError)


def sound_file(name, folder):
    if name == "onnx":
        return write(model([node("Softmax", "x", "y", axis=1)], {"x": X}), folder), [X]
    return ZOO / name, inputs_of(recorded(name))


@pytest.mark.parametrize(
    ("name", "inside_the_reader"),
    [
        ("onnx", "onnx.reader.in_order"),
        ("loop", "paddle.pir.name_outputs"),
        ("legacy/loop", "paddle.legacy.name_outputs"),
    ],
)
def test_a_bug_is_not_the_fault_of_a_sound_file(name, inside_the_reader, tmp_path, monkeypatch):
    path, inputs = sound_file(name, tmp_path)
    monkeypatch.setattr(Table, "attributes_for", buggy)
    assert_our_own(lambda: distrt.load(path)(*inputs))
    monkeypatch.setattr(f"distrt.importers.{inside_the_reader}", buggy)
    assert_our_own(lambda: distrt.load(path))


def test_a_model_without_a_file_never_has_a_faulty_one():
    def run(row):
        step = Node("op", Origin("op"), ("x",), ("y",))
        graph = Graph({"x": InputSpec("x")}, {}, (step,), {"y": "y"})
        function = build_function("forward", graph, Table({"op": row}), "Net")
        distrt.Layer(Model({"forward": function}, {}))(X)

    assert_our_own(lambda: run(buggy))
    with pytest.raises(UnsupportedOpError, match=r"Net: .*past the limit"):
        run(lambda x: check_shape([1 << 40]))


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (node("Concat", "x x", "y"), "'axis' is missing"),
        (node("Transpose", "_", "y"), "empty string"),
        (node("Slice", "x two one", "y"), "starts and ends"),
    ],
)
def test_a_node_that_onnx_rejects_is_the_fault_of_the_file(faulty, cause, tmp_path):
    stored = {"two": np.array([0, 0]), "one": np.array([1])}
    with pytest.raises(ModelFileError, match=rf"model\.onnx: y \({faulty.op_type}\).*{cause}"):
        load(model([faulty], {"x": X}, stored=stored), tmp_path)(X)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda operators: operators[-1].pop("I"), "'1.fetch' has no 'I'"),
        (lambda operators: operators[0]["O"]["TT"].update(D=[]), "has no 'element'"),
        (lambda operators: operators.append(7), "is 7, not of type dict"),
    ],
)
def test_json_that_paddle_never_writes_is_the_fault_of_the_file(change, cause, tmp_path):
    with pytest.raises(ModelFileError, match=rf"mlp\.json: .*{cause}"):
        distrt.load(edited("mlp", tmp_path, change))
