import copy
import pickle
import shutil
import sys
import threading
import tracemalloc
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import ray.cloudpickle

import distrt
from distrt import ops, tensor_files
from distrt.errors import ArgumentError
from distrt.ir.types import BFLOAT16
from support import onnx_models
from support.elsewhere import elsewhere
from support.models import assert_same, gradients, mlp, normal, normalised

PADDLE = Path(__file__).parents[1] / "fixtures" / "paddle"
COPIERS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "oldest protocol": lambda value: pickle.loads(pickle.dumps(value, 0)),
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "ray": lambda value: pickle.loads(ray.cloudpickle.dumps(value)),
    "deepcopy": copy.deepcopy,
}


def train(case, layer, optimizer, steps=2):
    with case.pipeline(layer, optimizer=optimizer) as pipeline:
        losses = [pipeline.train_step(case.inputs, case.targets).loss for _ in range(steps)]
    return losses, {name: one.astype(float) for name, one in layer.state_dict().items()}


@pytest.mark.parametrize("is_layer_first", [True, False])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_from_an_open_pipeline_trains_on_as_the_original(copier, is_layer_first):
    case = mlp(depth=2, dropout=0.3)
    layer = case.layer()
    layer.parameters()["fc0.b"].stop_gradient = True
    optimizer = distrt.optim.Adam(layer.parameters(), lambda step: 0.1 / (1 + step))
    order = 1 if is_layer_first else -1
    with case.pipeline(layer, optimizer=optimizer, stages=2) as pipeline:
        pipeline.train_step(case.inputs, case.targets)
        twins = COPIERS[copier]((layer, optimizer)[::order])[::order]
    expected = train(case, layer, optimizer)
    assert_same(train(case, *twins), expected, 0)
    assert_same(layer.state_dict(), expected[1], 0)
    assert twins[1].steps == optimizer.steps == 3


def test_modes_statistics_gradients_and_the_random_stream_go_along():
    case = normalised()
    layer = distrt.trace(lambda p, x: ops.dropout(case.fn(p, x), 0.5), case.weights)
    layer(*case.inputs).backward()
    twin = COPIERS["pickle"](layer)
    assert_same(gradients(twin.parameters()), gradients(layer.parameters()), 0)
    assert_same(twin(*case.inputs).numpy(), layer(*case.inputs).numpy(), 0)
    assert_same(twin.state_dict(), layer.state_dict(), 0)
    function = COPIERS["pickle"](layer.eval().function("forward"))
    assert_same(function(*case.inputs).numpy(), layer(*case.inputs).numpy(), 0)


def test_a_half_precision_weight_keeps_its_master(monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE_BYTES", 24)
    case = mlp(depth=1)
    case.weights = {name: one.astype(BFLOAT16) for name, one in case.weights.items()}
    case.inputs, case.targets = ((x[0].astype(BFLOAT16),) for x in (case.inputs, case.targets))
    layer = case.layer()
    optimizer = distrt.optim.SGD(layer.parameters(), 0.01)
    train(case, layer, optimizer, 5)
    twins = COPIERS["pickle"]((layer, optimizer))
    assert_same(train(case, *twins, 5), train(case, layer, optimizer, 5), 0)


def test_arrays_of_any_form_arrive_whole():
    weights = {"zeros": np.zeros(5), "none": np.zeros((0, 3)), "one": np.float32(2), "on": [True]}
    weights["turned"] = np.arange(12.0).reshape(3, 4).T
    twin = COPIERS["pickle"](distrt.trace(lambda p, x: x, weights))
    assert_same(twin.state_dict(), weights, 0)


def test_a_tensor_that_the_function_and_the_optimizer_hold_stays_one():
    scale = distrt.Tensor(np.array(2.0), stop_gradient=False)
    layer = distrt.trace(lambda p, x: p["w"] * x * scale.detach(), {"w": np.array(3.0)})
    twin, other = COPIERS["pickle"]((layer, scale))
    other.set_value(5.0)
    assert (twin(1.0).item(), layer(1.0).item()) == (15, 6)


def test_an_optimizer_that_travelled_apart_from_its_layer_is_refused():
    case = mlp(depth=1)
    layer = case.layer()
    twin, optimizer = map(COPIERS["pickle"], (layer, distrt.optim.Adam(layer.parameters())))
    with pytest.raises(ArgumentError, match=r"apart from its layer.*\(layer, optimizer\)"):
        optimizer.step()
    with pytest.raises(ArgumentError, match=r"apart from its layer.*\(layer, optimizer\)"):
        case.pipeline(twin, optimizer=optimizer)


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(ArgumentError, match=r"the layer holds .* '_thread.lock'"):
        pickle.dumps(distrt.trace(lambda p, x: lock and x, {}))


def test_a_shallow_copy_leaves_the_original_its_parameters():
    layer = distrt.trace(lambda p, x: p["w"] * x, {"w": np.array(3.0)})
    copy.copy(layer).parameters()["w"].set_value(0.0)
    assert layer(1.0).item() == 3


def test_loading_leaves_the_scripts_own_class_as_it_was():
    class Doubling:
        def __call__(self, p, x):
            return 2 * x

    method = Doubling.__call__
    assert COPIERS["pickle"](distrt.trace(Doubling(), {}))(1.0).item() == 2
    assert Doubling.__call__ is method


def test_another_process_needs_none_of_the_files(tmp_path, monkeypatch):
    def step(layer, inputs, path):
        optimizer = distrt.optim.SGD(layer.parameters(), 0.1)
        output = layer(*inputs)
        ops.sum(output * output).backward()
        optimizer.step()
        layer.save(path)
        return output.numpy(), layer.state_dict()

    monkeypatch.setattr(sys.modules["distrt.ops.custom"], "_MAP", distrt.OpMetaInfoMap())
    builder = distrt.OpMetaInfoBuilder("cube").inputs(["X"]).outputs(["Y"])
    builder.set_kernel_fn(lambda x: [x**3])
    distrt.register_all_custom_operator()
    source = shutil.copytree(PADDLE, tmp_path / "source", ignore=shutil.ignore_patterns("*.xz"))
    large, tokens = normal(0, w=(800, 800)), onnx_models.padded_tokens([3, 2])
    jobs = [
        (distrt.trace(lambda p, x: ops.custom("cube", x) @ p["w"], large), [large["w"][0]], "t"),
        (onnx_models.load(onnx_models.encoder(1), source), [*tokens.values()], "saved.onnx"),
        (distrt.load(source / "mlp"), [np.ones((2, 8), np.float32)], "saved"),
    ]
    sent = list(map(pickle.dumps, jobs))
    monkeypatch.chdir(source)
    expected = tuple(step(*job) for job in jobs)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(source)
    assert_same(tuple(elsewhere(step, sent, tmp_path)), expected, 0)
    for number, name in [(1, "saved.onnx"), (2, "saved")]:
        assert_same(distrt.load(name).state_dict(), expected[number][1], 0)


@pytest.mark.parametrize("protocol", [4, 5])
def test_writing_holds_only_pieces_and_reading_one_copy(protocol, tmp_path):
    weights = {f"w{number}": np.ones(1 << 20) for number in range(8)}
    layer, nbytes = distrt.trace(lambda p, x: x, weights), 64 << 20
    tracemalloc.start()
    try:
        with (tmp_path / "layer").open("w+b") as file:
            pickle.dump(layer, file, protocol)
            writing = tracemalloc.get_traced_memory()[1]
            file.seek(0)
            twin = pickle.load(file)
            kept, reading = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (writing < nbytes / 2, reading < nbytes * 1.4, kept < nbytes / 10) == (True,) * 3
    assert_same(twin.state_dict(), weights, 0)
