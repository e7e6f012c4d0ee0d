"""Subgraphs, local functions, and the order of nodes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import AttributeProto, helper

from distrt.errors import ModelFileError, UnsupportedOpError
from support.onnx_models import (
    assert_outputs,
    constant,
    graph,
    load,
    model,
    node,
    normal,
    reference,
)

X, W = normal(3, 4), normal(4, 4) / 2
ZERO = np.float32(0)


def check(proto, folder, *calls):
    layer = load(proto, folder)
    for inputs in calls:
        assert_outputs(layer, inputs, reference(proto, inputs))
    return layer


def on_sign(then_branch, else_branch):
    nodes = [
        node("ReduceSum", "x", "total", keepdims=0),
        node("Greater", "total zero", "positive"),
        node("If", "positive", "y", then_branch=then_branch, else_branch=else_branch),
    ]
    return model(nodes, {"x": X}, stored={"zero": ZERO})


def test_a_branch_on_data_trains_the_weights_inside_it(tmp_path):
    product = graph([node("MatMul", "x w", "out")], {}, "out", {"w": W})
    proto = on_sign(product, graph([node("Neg", "x", "out")], {}, "out"))
    layer = check(proto, tmp_path, {"x": abs(X)}, {"x": -abs(X)})
    layer(abs(X)).sum().backward()
    assert_allclose(layer.parameters()["w"].grad.numpy(), abs(X).T @ np.ones((3, 4)), rtol=1e-5)


def test_zeros_in_one_branch_keep_their_own_shape(tmp_path):
    zeros = graph([constant("out", np.zeros(2, np.float32))], {}, "out")
    proto = on_sign(zeros, graph([node("Neg", "x", "out")], {}, "out"))
    layer = check(proto, tmp_path, {"x": abs(X)}, {"x": -abs(X)})
    with pytest.raises(UnsupportedOpError, match="must not depend on data"):
        layer(normal(500, 4))


def test_a_branch_that_the_caller_picks_leaves_no_trace_of_the_other(tmp_path):
    sides = [graph([node(kind, "x", "out")], {}, "out") for kind in ("Tanh", "Neg")]
    calls = [{"x": X, "flag": np.array([flag])} for flag in (True, False)]
    nodes = [node("If", "flag", "y", then_branch=sides[0], else_branch=sides[1])]
    layer = check(model(nodes, calls[0]), tmp_path, *calls)
    assert [o.name() for o in layer.program(**calls[0]).block().get_op_list()] == ["tanh"]


def halving(outputs):
    """Halve `x` until it is small, or `limit` times."""
    steps = [
        node("Mul", "v half", "next"),
        node("ReduceL1", "next", "size", keepdims=0),
        node("Greater", "size half", "again"),
    ]
    results = "again next" if outputs == "y" else "again next size"
    body = graph(steps, dict.fromkeys(["turn", "go", "v"]), results)
    stored = {"half": np.float32(0.5), "start": np.array(True)}
    nodes = [node("Loop", "limit start x", outputs, body=body)]
    return model(nodes, {"x": X, "limit": np.int64(1)}, outputs, stored)


@pytest.mark.parametrize("limit", [0, 2, 2**63 - 1])
def test_a_loop_ends_by_its_count_or_its_condition(limit, tmp_path):
    x = normal(500, 4)  # too large to specialise on
    check(halving("y"), tmp_path, {"x": x, "limit": np.array(limit)})


def test_a_loop_stacks_what_each_turn_gives(tmp_path):
    layer = load(halving("y sizes"), tmp_path)
    sizes = abs(X).sum() / np.float32([2, 4, 8])
    assert_outputs(layer, {"x": X, "limit": np.array(3)}, [X / 8, sizes])


def test_a_scan_follows_its_axes_and_directions(tmp_path):
    steps = [node("Add", "total column", "next"), node("Identity", "next", "out")]
    scan = node(
        *("Scan", "start x", "last y"),
        body=graph(steps, dict.fromkeys(["total", "column"]), "next out"),
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_input_directions=[1],
        scan_output_axes=[-1],
        scan_output_directions=[1],
    )
    inputs = {"start": np.zeros(3, np.float32), "x": X}
    expected = [X.sum(1), X[:, ::-1].cumsum(1)[:, ::-1]]
    assert_outputs(load(model([scan], inputs, "last y"), tmp_path), inputs, expected)


def test_sequences_are_built_and_taken_apart(tmp_path):
    nodes = [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("SequenceAt", "rows last", "row"),
        node("SequenceErase", "rows", "rest"),
        node("SequenceInsert", "rest row first", "turned"),
        node("ConcatFromSequence", "turned", "y", axis=0, new_axis=1),
    ]
    proto = model(nodes, {"x": X}, stored={"first": np.int64(0), "last": np.int64(-1)})
    assert_outputs(load(proto, tmp_path), {"x": X}, [np.roll(X, 1, 0)])


def function(name, nodes, inputs="x", **fields):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), ["y"], nodes, opsets, **fields)


def test_functions_nest_and_take_attributes_and_defaults(tmp_path):
    leaky = node("LeakyRelu", "h", "y")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    default = [helper.make_attribute("slope", 0.25)]
    dense = function(
        "Dense", [node("Gemm", "x w b", "h"), leaky], "x w b", attribute_protos=default
    )
    calls = [
        node("Dense", "x w", "h", domain="local", slope=0.5),
        node("Dense", "h w", "y", domain="local"),
    ]
    nodes = [node("Twice", "x w", "y", domain="local")]
    proto = model(
        nodes, {"x": X}, stored={"w": W}, functions=[dense, function("Twice", calls, "x w")]
    )
    layer, h = load(proto, tmp_path), np.maximum(X @ W, X @ W / 2) @ W
    assert_outputs(layer, {"x": X}, [np.maximum(h, h / 4)])
    assert list(layer.parameters()) == ["w"]


def test_a_function_that_calls_itself_is_refused(tmp_path):
    call = [node("Again", "x", "y", domain="local")]
    with pytest.raises(ModelFileError, match="nested past the limit"):
        load(model(call, {"x": X}, functions=[function("Again", call)]), tmp_path)


def test_functions_that_double_at_each_level_are_refused(tmp_path):
    def twice(name):
        return [node(name, "x", "h", domain="local"), node(name, "h", "y", domain="local")]

    functions = [function("F0", [node("Neg", "x", "y")])]
    functions += [function(f"F{level + 1}", twice(f"F{level}")) for level in range(30)]
    with pytest.raises(ModelFileError, match=r"past the limit of \d+ nodes"):
        load(model(twice("F30"), {"x": X}, functions=functions), tmp_path)


def test_nodes_out_of_order_run_and_a_cycle_is_refused(tmp_path):
    nodes = [node("Exp", "h", "y"), node("Neg", "x", "h")]
    assert_outputs(load(model(nodes, {"x": X}), tmp_path), {"x": X}, [np.exp(-X)])
    with pytest.raises(ModelFileError, match="gives the value 'y'"):
        load(model([nodes[0], node("Neg", "y", "h")], {"x": X}), tmp_path)
