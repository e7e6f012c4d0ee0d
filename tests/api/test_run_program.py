import gc
import subprocess
import sys

import numpy as np
import pytest

import distrt
from distrt import Tensor, ops
from distrt.errors import ArgumentError, DTypeError, GradientError, ShapeError
from support.models import assert_same, gradients, mlp, normal, normalised

SUFFIX = "  [operator < run_program > error]"


@pytest.fixture(params=["local", "pipeline"])
def layer(request):
    layer = mlp().layer()
    if request.param == "local":
        yield layer
    else:
        with mlp().pipeline(layer, stages=2, microbatches=3):
            yield layer


def call(layer, x, *attributes, scope=None, **keywords):
    block, out = layer.program(x).block(), Tensor(name="out")
    x = x if isinstance(x, Tensor) else Tensor(x, name="x")
    scopes, parameters = [scope or distrt.Scope()], list(layer.parameters().values())
    result = distrt.run_program(
        [x], parameters, [out], scopes, None, "global_block", block, *attributes, **keywords
    )
    assert result is None
    return out


def test_forward_and_backward_fill_outputs_and_gradients(layer):
    case = mlp()
    x, plain = (Tensor(*case.inputs, name="x", stop_gradient=False) for _ in range(2))
    ops.mse_loss(call(layer, x, "is_test", False, program_id=1), *case.targets).backward()
    ops.mse_loss(case.fn(case.tensors(), plain), *case.targets).backward()
    assert_same(x.grad.numpy(), plain.grad.numpy())
    assert_same(gradients(layer.parameters()), case.reference()[1])


def test_stretches_chain_between_any_named_values(layer):
    case = mlp()
    block = layer.program(*case.inputs).block()
    operations, parameters = block.get_op_list(), list(layer.parameters().values())
    for middle in range(1, len(operations)):
        between, out = Tensor(name=operations[middle - 1].results[0].name), Tensor(name="out")
        x = Tensor(*case.inputs, name="x")
        distrt.run_program([x], parameters, [between], global_block=block, end_op_index=middle)
        distrt.run_program([between], parameters, [out], global_block=block, start_op_index=middle)
        ops.mse_loss(out, *case.targets).backward()
        assert_same(gradients(layer.parameters()), case.reference()[1])
        for parameter in parameters:
            parameter.clear_grad()


def test_several_scopes_are_alive_at_once(layer):
    cases, scopes = [mlp(seed=seed) for seed in range(3)], [distrt.Scope() for _ in range(3)]
    outputs = [call(layer, *c.inputs, scope=s) for c, s in zip(cases, scopes, strict=True)]
    for index in (1, 0):
        ops.mse_loss(outputs[index], *cases[index].targets).backward()
    assert [scope.holds_activations for scope in scopes] == [False, False, True]
    one, two = cases[0].reference()[1], cases[1].reference()[1]
    assert_same(gradients(layer.parameters()), {name: one[name] + two[name] for name in one})
    del outputs
    gc.collect()
    assert not scopes[2].holds_activations
    with distrt.no_grad():
        layer(*cases[0].inputs)
    workers = layer._storages["fc0.w"].session.rpc.cluster._workers
    assert not any(worker._arena._paused for worker in workers)


def test_a_backward_pass_that_cannot_work_says_what_to_change(layer):
    (x,) = mlp().inputs
    with pytest.raises(GradientError, match="is_test=True"):
        call(layer, x, is_test=True).sum().backward()
    loss = call(layer, x).sum()
    loss.backward()
    with pytest.raises(GradientError, match="second time"):
        loss.backward()
    loss = call(layer, x).sum()
    distrt.optim.SGD(layer.parameters(), 0.1).step()
    with pytest.raises(GradientError, match="has changed since the forward pass"):
        loss.backward()


def test_tensors_that_belong_to_no_layer_serve_as_parameters():
    case = normalised()
    block, out = case.layer().program(*case.inputs).block(), Tensor(name="out")
    ours = {n: Tensor(w, name=n, stop_gradient=False) for n, w in case.weights.items()}
    distrt.run_program(
        [Tensor(*case.inputs, name="x")], [*ours.values()], [out], global_block=block
    )
    ops.mse_loss(out, *case.targets).backward()
    plain = case.tensors()
    case.eager_loss(plain).backward()
    assert_same(gradients(ours), gradients(plain))
    assert_same(ours["variance"].numpy(), plain["variance"].numpy())


def test_an_output_without_a_gradient_leaves_its_parameters_without_one():
    def fn(p, x):
        return ops.dropout(x @ p["a"], 0.5), x @ p["b"]

    layer, x = distrt.trace(fn, normal(0, a=(3, 3), b=(3, 3))), np.eye(3)
    for _ in range(2):
        output = layer(x)[0]
        output.sum().backward()
        assert_same(gradients(layer.parameters()), {"a": 2.0 * (output.numpy() != 0)})
        layer.parameters()["a"].clear_grad()
    layer(x)[1].sum().backward()
    assert_same(gradients(layer.parameters()), {"b": np.ones((3, 3))})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": [Tensor(np.ones((2, 6)), name="x")]}, ShapeError, r"expected float64\[8, 6\]"),
        ({"X": [Tensor(np.ones((8, 6), int), name="x")]}, DTypeError, "got int64"),
        ({"X": [Tensor(np.ones((8, 6)), name="y")]}, ArgumentError, "tensors named 'x'"),
        ({"X": [np.ones((8, 6))]}, ArgumentError, "have names"),
        ({"Params": None}, ArgumentError, "tensors named 'fc0.w'"),
        ({"Out": [Tensor(name="outs")]}, ArgumentError, "did you mean 'out'"),
        ({"DOut": [Tensor(name="d")]}, ArgumentError, "DOut"),
        ({"end_op_index": 99}, ArgumentError, "end_op_index <= 12"),
        ({"is_tset": True}, ArgumentError, "did you mean 'is_test'"),
        ({"global_block": None}, ArgumentError, "global_block"),
    ],
)
def test_errors_keep_their_type_and_name_the_operator(change, error, message):
    layer, (x,) = mlp().layer(), mlp().inputs
    arguments = {"X": [Tensor(x, name="x")], "Params": list(layer.parameters().values())}
    arguments |= {"Out": [Tensor(name="out")], "global_block": layer.program(x).block()}
    with pytest.raises(error, match=message) as raised:
        distrt.run_program(**arguments | change)
    assert str(raised.value).endswith(SUFFIX)


def test_importing_loads_no_heavy_library():
    code = "import sys, distrt; print({'ray', 'numba', 'cupy', 'torch', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
