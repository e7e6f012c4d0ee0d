import sys

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import ArgumentError, DeviceError, ShapeError
from support.models import assert_same, gradients, mlp, tied_gpt


def test_inputs_and_outputs_take_the_functions_own_forms():
    def fn(p, x, *rest, shift=None):
        total = sum(rest, x * p["w"])
        return {"total": total if shift is None else total + shift, "count": len(rest)}

    layer = distrt.trace(fn, {"w": 2.0})
    assert layer([1.0])["total"].item() == 2
    result = layer([1.0], [10.0], [100.0], shift=[0.5])
    assert (result["total"].item(), result["count"].item()) == (112.5, 2)
    assert layer.function_info("forward").output_names() == ["total", "count"]
    assert [one.name for one in layer.forward([[1.0]])] == ["total", "count"]
    with pytest.raises(ArgumentError, match=r"missing .*'x'"):
        layer()


def test_a_mistyped_name_gets_a_suggestion():
    layer = distrt.trace(lambda p, x: x * p["wieght"], {"weight": 1.0})
    with pytest.raises(distrt.DistrtError, match="did you mean 'weight'"):
        layer([1.0])
    with pytest.raises(ArgumentError, match="did you mean 'forward'"):
        layer.function("foward")


def test_a_bad_state_changes_nothing_and_a_saved_one_comes_back(tmp_path):
    case = mlp()
    layer = case.layer()
    layer.save(tmp_path / "weights.safetensors")
    with pytest.raises(ShapeError, match=r"fc1\.w"):
        layer.set_state_dict({"fc0.w": np.zeros((6, 6)), "fc1.w": np.zeros(2)}, strict=False)
    assert_same(layer.state_dict(), case.weights, 0)
    layer.set_state_dict({name: 0 * array for name, array in case.weights.items()})
    layer.set_state_dict(tmp_path / "weights.safetensors")
    assert_same(layer.state_dict(), case.weights, 0)


def test_a_users_engine_runs_the_function_and_outlasts_a_pipeline():
    class Counting:
        def __init__(self, inner):
            self.inner, self.calls = inner, 0

        def run(self, program, inputs, parameters):
            self.calls += 1
            return self.inner.run(program, inputs, parameters)

    case = mlp()
    layer = case.layer()
    local = layer.engine_map()["forward"]
    with case.pipeline(layer, stages=2) as pipeline:
        assert layer.engine_map() == {"forward": pipeline}
        layer.set_engine("forward", engine := Counting(local))
        ops.mse_loss(layer(*case.inputs), *case.targets).backward()
    assert (layer.engine_map(), engine.calls) == ({"forward": engine}, 1)
    assert_same(gradients(layer.parameters()), case.reference()[1])
    with pytest.raises(ArgumentError, match="method run"):
        layer.set_engine("forward", print)


def test_a_missing_gpu_is_an_error_and_never_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    layer = mlp().layer()
    with pytest.raises(DeviceError, match="CuPy"):
        layer.to(distrt.CUDAPlace(0))
    with pytest.raises(DeviceError, match="CuPy"):
        distrt.Pipeline(layer, device="gpu", cluster="inprocess")
    with pytest.raises(ArgumentError, match="expected CPUPlace"):
        layer.to("tpu")


def adamw_by_hand(weight, gradients, rates):
    mean = square = 0
    for step, (gradient, lr) in enumerate(zip(gradients, rates, strict=True), 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        move = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        weight = weight * (1 - 0.01 * lr) - lr * move
    return weight


def test_optimizer_state_follows_the_parameters_wherever_they_go():
    case = tied_gpt()
    layer, seen = case.layer(), []
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=lambda step: 0.01 * (step + 1))

    def step():
        case.loss(layer(*case.inputs), *case.targets).backward()
        seen.append(layer.parameters()["table"].grad.numpy())
        if len(seen) == 2:
            layer.to("cpu")  # so that this update is made on the driver
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    for stages in (3, 2):
        with case.pipeline(layer, stages=stages):
            step()
    step()
    expected = adamw_by_hand(case.weights["table"], seen, 0.01 * np.arange(1, 6))
    assert_same(layer.state_dict()["table"], expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: distrt.optim.SGD(p, lr=-1),
        lambda p: distrt.optim.SGD(p, lr="1e-3"),
        lambda p: distrt.optim.Adam(p, betas=(0.9, 1)),
        lambda p: distrt.optim.Adam({"w": np.ones(2)}),
        lambda p: distrt.optim.Adam([]),
    ],
)
def test_wrong_optimizer_arguments(make):
    with pytest.raises(ArgumentError, match="expected"):
        make(mlp().layer().parameters())


def test_paddles_spellings_are_the_same_objects():
    assert distrt.core.Load is distrt.load
    assert distrt.core.final_state_linear is distrt.linear
    block = distrt.trace(lambda params, x: -x, {}).program(np.ones(2)).block()
    assert isinstance(block, distrt.core.Block)
    assert isinstance(block.front(), distrt.core.Operation)


@pytest.mark.parametrize(
    ("weight", "bias"), [((3, 4), (1, 4)), ((3, 4), (1,)), ((5, 3, 4), (4,)), ((3,), (1,))]
)
def test_linear_broadcasts_as_paddles_does(weight, bias):
    x, weight, bias = (np.random.default_rng(0).normal(size=s) for s in ((2, 3), weight, bias))
    np.testing.assert_allclose(
        distrt.linear(x, weight, bias).numpy(), x @ weight + bias, strict=True
    )


def test_parameters_and_inputs_may_have_the_names_that_outputs_get():
    assert distrt.trace(lambda p, x: x * p["out"], {"out": np.array(2.0)})(3.0).item() == 6
    pair = distrt.trace(lambda p, out0: (out0 + 1, out0 * p["out1"]), {"out1": np.array(2.0)})
    assert [one.item() for one in pair(3.0)] == [4, 6]
