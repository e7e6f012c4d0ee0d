import functools
import itertools
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from distrt import errors, ops
from distrt.ops.custom import (
    OpMetaInfo,
    OpMetaInfoBuilder,
    OpMetaInfoMap,
    register_all_custom_operator,
    registered,
)
from distrt.ops.custom_library import get_include, load_custom_operator_lib
from distrt.tracing.tensor import Tensor
from support.differences import assert_gradients
from support.splitting import in_microbatches, traced

X = np.random.default_rng(0).normal(size=(3, 3))
NUMBERS = itertools.count()


@pytest.fixture
def name():
    return f"custom_test_{next(NUMBERS)}"


def unary(name, kernel):
    return OpMetaInfoBuilder(name).inputs(["X"]).outputs(["Y"]).set_kernel_fn(kernel)


def product(name):
    builder = OpMetaInfoBuilder(name).inputs(["X", "W"]).outputs(["Y"])
    builder.set_kernel_fn(lambda x, w: [x * w]).set_infer_shape_fn(lambda x, w: [x])
    return builder.set_infer_dtype_fn(lambda x, w: [x])


def test_gradient_op_reads_inputs_outputs_gradients_and_attributes(name):
    (
        OpMetaInfoBuilder(name)
        .inputs(["X", "W"])
        .outputs(["Y", "Top"])
        .set_kernel_fn(lambda x, w, gain, keep: [np.exp(gain * x * w), x[:, :keep].argmax(1)])
        .set_infer_shape_fn(lambda x, w: [x, x[:1]])
        .set_infer_dtype_fn(lambda x, w: [x, "int64"])
        .set_backward_op(f"{name}_grad")
        .inputs(["Y@GRAD", "Y", "W", "X"])
        .outputs(["W@GRAD", "X@GRAD"])
        .set_kernel_fn(lambda dy, y, w, x, gain: [gain * (dy * y * x).sum(0), gain * dy * y * w])
    )
    register_all_custom_operator()
    assert_array_equal(ops.custom(name, X, X[0], gain=2, keep=2)[1], X[:, :2].argmax(1))
    assert_gradients(lambda x, w: ops.custom(name, x, w, gain=0.5, keep=2), X, X[0])
    chain = OpMetaInfoMap.instance().get_map()[name]
    assert [info.name for info in chain] == [name, f"{name}_grad"]
    assert registered(name) is chain[0]


def test_an_op_is_declared_through_the_map_with_setters(name):
    known = OpMetaInfoMap.instance()
    assert known[name] == []
    assert name not in known.get_map()
    register_all_custom_operator()
    forward = OpMetaInfo(name).set_inputs(["X"]).set_outputs(["Y"]).set_attrs(["gain: float"])
    backward = OpMetaInfo(f"{name}_grad").set_inputs(["Y@GRAD"]).set_outputs(["X@GRAD"])
    known[name].extend([forward, backward])
    for info in known[name]:
        info.set_kernel_fn(lambda x, gain: [gain * x])
    register_all_custom_operator()
    assert_array_equal(ops.custom(name, X, gain=2), 2 * X)
    assert_gradients(lambda x: ops.custom(name, x, gain=2), X)
    with pytest.raises(errors.CustomOpError, match="before registering"):
        known[name][1].set_inputs(["X"])


def test_declared_attributes_are_checked_and_reach_the_shape_function(name):
    builder = unary(name, lambda x, sizes, fill: [np.full(sizes, fill)])
    builder.attrs(["sizes: std::vector<int64_t>", "fill: float"])
    builder.set_infer_shape_fn(lambda x, sizes: [sizes])
    register_all_custom_operator()
    assert_array_equal(ops.custom(name, X, sizes=[1, 2], fill=7), [[7.0, 7.0]], strict=True)
    for attributes, message in [
        ({"sizes": [1]}, "a value for the attributes .'fill'"),
        ({"sizes": [1], "fill": 0, "fil": 0}, "did you mean 'fill'"),
        ({"sizes": [1.5], "fill": 0}, "'sizes' to be int, got 1.5"),
        ({"sizes": 1, "fill": 0}, r"'sizes' to be int\[\]"),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            ops.custom(name, X, **attributes)


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (lambda x: [x[0]], errors.ShapeError, r"Y as float64\[3, 3\].* got float64\[3\]"),
        (lambda x: [x > 0], errors.DTypeError, r"got bool\[3, 3\]"),
        (lambda x: [x, x], errors.ShapeError, "got 2 arrays"),
        (lambda x: [np.negative(x, out=x)], ValueError, "read-only"),
        (lambda x, gain: [x], errors.ArgumentError, "'gain'"),
    ],
)
def test_a_kernel_that_breaks_its_declaration_is_named(name, kernel, error, message):
    unary(name, kernel)
    register_all_custom_operator()
    with pytest.raises(error, match=message):
        ops.custom(name, X)


def test_a_kernel_may_reuse_its_buffer(name):
    buffer = np.empty_like(X)
    unary(name, lambda x: [np.negative(x, out=buffer)])
    register_all_custom_operator()
    first, _ = ops.custom(name, X), ops.custom(name, 2 * X)
    assert_array_equal(first, -X)


def test_mistakes_in_the_order_of_calls_say_what_to_do(name):
    builder = unary(name, np.negative)
    with pytest.raises(errors.UnsupportedOpError, match="call register_all_custom_operator"):
        ops.custom(name, X)
    register_all_custom_operator()
    register_all_custom_operator()
    with pytest.raises(errors.CustomOpError, match="declared already"):
        OpMetaInfoBuilder(name)
    with pytest.raises(errors.CustomOpError, match="before registering"):
        builder.set_rowwise()
    with pytest.raises(errors.ArgumentError, match=r"the inputs \['X'\], got 2"):
        ops.custom(name, X, X)
    with pytest.raises(errors.GradientError, match="set_backward_op"):
        ops.custom(name, Tensor(X, stop_gradient=False)).backward()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b.set_kernel_fn(None), "set_kernel_fn"),
        (lambda b: b.outputs([]), "distinct names"),
        (lambda b: b.inputs(["X", "W"]), "set_infer_shape_fn"),
        (lambda b: b.set_rowwise(["W"]), "shared inputs among"),
        (
            lambda b: b.set_backward_op("g").inputs(["Z"]).outputs(["X@GRAD"]).set_kernel_fn(abs),
            "inputs among .'X', 'Y', 'Y@GRAD'",
        ),
        (
            lambda b: b.set_backward_op("g").inputs(["X"]).outputs(["Y@GRAD"]).set_kernel_fn(abs),
            "outputs among .'X@GRAD'",
        ),
    ],
)
def test_a_faulty_declaration_is_refused_and_can_be_made_again(name, spoil, message):
    spoil(unary(name, np.negative))
    with pytest.raises(errors.CustomOpError, match=message):
        register_all_custom_operator()
    unary(name, np.negative)
    register_all_custom_operator()
    assert_array_equal(ops.custom(name, X), -X)


def test_only_rowwise_ops_are_split(name):
    unary(name, lambda x: [x - x.mean(0)])
    register_all_custom_operator()
    with pytest.raises(errors.BatchCoupledError, match=name):
        in_microbatches(lambda x: ops.custom(name, x), [X])


def test_declared_inputs_are_split_or_shared_whatever_their_length(name):
    product(name).set_rowwise(shared=[])
    product(f"{name}_shared").set_rowwise(shared=["W"])
    register_all_custom_operator()
    w = X[0]
    assert_allclose(in_microbatches(lambda x: ops.custom(name, x, x + 1), [X]), [X * (X + 1)])
    assert_allclose(in_microbatches(lambda x: ops.custom(f"{name}_shared", x, w), [X]), [X * w])


def test_which_inputs_have_rows_is_never_guessed(name):
    product(name).set_rowwise()
    register_all_custom_operator()
    w, call = X[0], functools.partial(ops.custom, name)
    assert_allclose(in_microbatches(call, [X[:2]], [w]), [X[:2] * w])  # only one is that long
    for arguments in [(call, [X], [w]), (call, [X, w]), (lambda x: call(x, w), [X])]:
        with pytest.raises(errors.BatchCoupledError, match=r"set_rowwise\(shared="):
            in_microbatches(*arguments)


def run_elsewhere(program, arrays, folder):
    """Evaluate in a process that has registered nothing and cannot import this module."""
    script = (
        "import pickle, sys; from distrt.ir.evaluate import evaluate;"
        "pickle.dump(evaluate(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
    )
    sent = cloudpickle.dumps((program, arrays))
    command = [sys.executable, "-c", script]
    return cloudpickle.loads(subprocess.check_output(command, input=sent, cwd=folder))


def doubled(x):
    return [2 * x]


def test_a_kernel_that_cannot_travel_is_named(name):
    lock = threading.Lock()
    unary(name, lambda x: [x * lock.locked()])
    register_all_custom_operator()
    with pytest.raises(errors.CustomOpError, match=f"{name}: .*sent to workers"):
        cloudpickle.dumps(registered(name))


def build(folder, source, *flags, stem="ops"):
    (folder / f"{stem}.c").write_text(source)
    options = ["-shared", "-fPIC", "-Wall", "-Werror", "-I", get_include(), *flags]
    subprocess.run(["cc", *options, f"{stem}.c", "-o", f"{stem}.so", "-lm"], cwd=folder, check=True)
    return folder / f"{stem}.so"


LIBRARY = r"""
#include "distrt_op.h"

static int infer(DistrtCall *call) {
    DLTensor *counts = &call->outputs[1];
    counts->ndim = 1;
    counts->shape[0] = 2 + call->attributes[2].count;
    counts->dtype = (DLDataType){kDLInt, 64, 1};
    return 0;
}

static int echo(DistrtCall *call) {
    if (!distrt_is_float(&call->inputs[0], 64)) return distrt_fail(call, "expected float64");
    const DistrtAttribute *given = call->attributes;
    const double *x = call->inputs[0].data;
    double *y = call->outputs[0].data;
    int64_t *counts = call->outputs[1].data;
    for (int64_t i = 0; i < distrt_size(&call->inputs[0]); i++) y[i] = given[0].floats[0] * x[i];
    counts[0] = given[1].text[0];
    counts[1] = given[3].ints[0];
    for (int64_t i = 0; i < given[2].count; i++) counts[2 + i] = given[2].ints[i];
    return 0;
}

static const DistrtOp ops[] = {
    {.name = "c_echo", .inputs = "X", .outputs = "Y, Counts", .infer = infer, .cpu = echo,
     .attributes = "gain: float, text: str, axes: int[], flag: bool"},
    {.name = "c_gpu_only", .inputs = "X", .outputs = "Y", .cuda = echo},
};

DISTRT_EXPORT_OPS(ops)
"""
ATTRIBUTES = {"text": "A", "flag": True, "gain": 2, "axes": [5, -6]}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = build(tmp_path_factory.mktemp("library"), LIBRARY)
    assert load_custom_operator_lib(path) == ["c_echo", "c_gpu_only"]
    return path


def test_a_library_gets_dense_tensors_and_typed_attributes(library):
    y, counts = ops.custom("c_echo", Tensor(X).T, **ATTRIBUTES)
    assert_array_equal(y, 2 * X.T)
    assert_array_equal(counts, np.array([ord("A"), 1, 5, -6]), strict=True)
    assert ops.custom("c_echo", 1.5, **ATTRIBUTES)[0].item() == 3


def test_a_library_fails_by_return_code_or_for_want_of_a_kernel(library):
    with pytest.raises(errors.CustomOpError, match=r"c_echo: expected float64 \(code 1\)"):
        ops.custom("c_echo", X.astype(np.float32), **ATTRIBUTES)
    with pytest.raises(errors.DeviceError, match="no CPU kernel"):
        ops.custom("c_gpu_only", X)


def test_programs_carry_their_functions_and_libraries(library, name, tmp_path):
    unary(name, doubled)
    register_all_custom_operator()
    both = traced(lambda x: ops.custom("c_echo", ops.custom(name, x), **ATTRIBUTES)[0], [X])
    assert_array_equal(run_elsewhere(*both, tmp_path), [4 * X])


def test_the_same_library_loads_twice_but_another_may_not_take_its_names(library, tmp_path):
    assert load_custom_operator_lib(library) == ["c_echo", "c_gpu_only"]
    with pytest.raises(errors.CustomOpError, match="'c_gpu_only' is declared already"):
        load_custom_operator_lib(build(tmp_path, LIBRARY.replace("c_echo", "c_other")))
    assert registered("c_other") is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "#include <stdlib.h>\nvoid PD_GetOpMetaInfoMap(void) {}\n"
            "__attribute__((constructor)) void start(void) { abort(); }",
            r"Paddle's C\+\+ ABI",
        ),
        ("int unrelated;", "DISTRT_EXPORT_OPS"),
        (
            "int DISTRT_AbiVersion(void) { return 99; }\nvoid PD_GetOpMetaInfoMap(void) {}",
            "ABI version 1, got 99",
        ),
        (LIBRARY.replace('"c_echo"', '"c_a", .backward_of = "c_b"'), "an earlier op"),
        (LIBRARY.replace("gain: float", "gain"), "attribute types"),
    ],
    ids=["paddle", "unrelated", "version", "orphan", "untyped"],
)
def test_a_library_that_cannot_be_used_is_refused_by_name(tmp_path, source, message):
    with pytest.raises(errors.CustomOpError, match=f"ops.so: .*{message}"):
        load_custom_operator_lib(build(tmp_path, source))


def test_a_missing_or_damaged_library_is_refused(tmp_path):
    (tmp_path / "damaged.so").write_bytes(b"DISTRT_AbiVersion" * 9)
    for file in ("missing.so", "damaged.so"):
        with pytest.raises(errors.CustomOpError, match=file):
            load_custom_operator_lib(tmp_path / file)


def test_the_example_library_matches_its_formula(tmp_path):
    source = Path(__file__).parents[2] / "examples/custom_op/snake.c"
    load_custom_operator_lib(build(tmp_path, source.read_text()))
    results = []
    for snake in (lambda x, a: ops.custom("snake", x, a), lambda x, a: x + ops.sin(a * x) ** 2 / a):
        x, a = (Tensor(v.astype(np.float32), stop_gradient=False) for v in (X, 3 + X[0]))
        y = snake(x, a)
        y.backward(X.T.astype(np.float32))
        results.append([y, x.grad, a.grad])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
