"""What a step does under the default settings."""

import copy
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.buffers import Moment
from distrt.errors import ClosedError, GradientError, OutOfMemoryError, PlanError
from distrt.ir.types import BFLOAT16
from distrt.workers.scope import Scope
from support.models import assert_same, gradients, mlp, normal, normalised

HALVES = pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])


def scaling(dtype):
    """Its gradient is the mean of its input, whatever its weight."""
    return distrt.trace(
        lambda p, x: (x * p["w"]).astype(np.float32).mean(0).sum(), {"w": np.ones(4, dtype)}
    )


@HALVES
@pytest.mark.parametrize("place", ["a pipeline", "a layer", "a tensor"])
def test_half_precision_weights_keep_updates_that_are_too_small_for_them(dtype, place):
    layer, x = scaling(dtype), np.array([[1, -1, 1e-4, 0]] * 2, dtype)
    weight = layer.parameters()["w"]
    if place == "a tensor":
        weight = distrt.Tensor(np.ones(4, dtype), stop_gradient=False)
    optimizer = distrt.optim.Adam([weight], lr=2**-13)
    with distrt.Pipeline(layer if place == "a pipeline" else scaling(dtype), cluster="inprocess"):
        for _ in range(128):
            ((weight * x[0]).sum() if place == "a tensor" else layer(x)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert weight.dtype == dtype
    assert weight.numpy().astype(float).tolist() == [1 - 2**-6, 1 + 2**-6, 1 - 2**-6, 1]


@HALVES
def test_half_precision_gradients_are_summed_in_float32(dtype):
    layer, x = scaling(dtype), np.ones((256, 4), dtype)
    x[1:] = 2**-9  # each is lost if it is added to the first in half precision
    with distrt.Pipeline(layer, cluster="inprocess", microbatches=64, replicas=2) as pipeline:
        for _ in range(3):
            pipeline.forward_backward(x)
    np.testing.assert_allclose(layer.parameters()["w"].grad, 3 * x.astype(float).mean(0), 2e-3)


@HALVES
def test_masters_outlast_a_death_and_a_checkpoint_but_not_an_assignment(reaper, tmp_path, dtype):
    def train(steps):
        layer = scaling(dtype)
        optimizer = distrt.optim.SGD(layer.parameters(), lr=2**-13)
        settings = {"cluster": "inprocess", "checkpoint_dir": tmp_path}
        with distrt.Pipeline(layer, optimizer=optimizer, **settings) as pipeline:
            while pipeline.step < steps:
                reaper.kill_in(*[2] * (pipeline.step % 9 == 5))
                pipeline.train_step(np.ones((2, 4), dtype))
            if steps > 32:
                layer.set_state_dict({"w": np.zeros(4)})
                pipeline.train_step(np.ones((2, 4), dtype))
        return layer.state_dict()["w"].astype(float).tolist()

    assert [train(steps) for steps in range(1, 33, 1)][-1] == [1 - 2**-8] * 4
    assert train(33) == [-(2**-13)] * 4


def test_a_run_that_skips_every_step_is_ended():
    case = mlp()
    layer = case.layer()
    with case.pipeline(layer, optimizer=distrt.optim.Adam(layer.parameters())) as pipeline:
        for targets in [case.targets[0] * np.nan] * 99 + [case.targets]:
            pipeline.train_step(case.inputs, targets)
        with pytest.raises(GradientError, match="100 batches in a row"):  # noqa: PT012
            for _ in range(100):
                pipeline.train_step(case.inputs, case.targets[0] * np.nan)
        assert not pipeline.train_step(case.inputs, case.targets).skipped


def test_an_empty_batch_changes_nothing():
    case = mlp()
    layer, ((x,), (y,)) = case.layer(), (case.inputs, case.targets)
    with case.pipeline(layer, optimizer=distrt.optim.AdamW(layer.parameters())) as pipeline:
        assert pipeline.train_step(x[:0], y[:0]).skipped
        assert pipeline.forward_backward(x[:0], y[:0]).skipped
    assert_same((pipeline.step, layer.state_dict()), (0, case.weights), 0)


@pytest.mark.parametrize("source", ["the input", "a tensor behind it", "a layer behind it"])
def test_what_the_optimizer_holds_is_trained_through_an_input(source):
    case, shift = mlp(), normal(3, shift=(8, 6))

    def train(is_eager):
        layer, front = case.layer(), distrt.trace(lambda p, x: x + p["shift"], shift)
        tensor = distrt.Tensor(shift["shift"], stop_gradient=False)
        if source == "a layer behind it":
            tensor = front.parameters()["shift"]
        optimizer = distrt.optim.SGD([*layer.parameters().values(), tensor], lr=0.5)
        settings = {"stages": 2, "microbatches": 3, "clip_norm": 0.05}
        with case.pipeline(layer, optimizer=optimizer, **settings) as pipeline:
            for _ in range(2):
                x = front(*case.inputs) if source == "a layer behind it" else tensor
                x = x * 2 if source == "a tensor behind it" else x
                if not is_eager:
                    pipeline.train_step(x, case.targets)
                    continue
                case.loss(layer(x), *case.targets).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert not np.array_equal(tensor.numpy(), shift["shift"])
        return layer.state_dict(), tensor.numpy()

    assert_same(train(False), train(True))


def test_a_teachers_output_counts_as_data():
    case = mlp()
    layer, teacher = case.layer(), mlp(seed=1).layer()
    with case.pipeline(layer, optimizer=distrt.optim.Adam(layer.parameters())) as pipeline:
        targets = teacher(*case.inputs) + layer(*case.inputs)
        for _ in range(2):
            pipeline.train_step(case.inputs, targets)
    assert gradients(teacher.parameters()) == {}


@pytest.mark.parametrize("is_asked_to_train", [False, True])
def test_map_changes_no_state_and_is_in_eval_mode_unless_asked(is_asked_to_train):
    case = normalised()
    layer, twin = case.layer(), case.layer()
    with case.pipeline(layer.train() if is_asked_to_train else layer, loss=None) as pipeline:
        outputs = list(pipeline.map([case.inputs] * 3))
    assert_same(layer.state_dict(), case.weights, 0)
    assert_same(
        outputs[-1].numpy(), (twin if is_asked_to_train else twin.eval())(*case.inputs).numpy()
    )


def dropping():
    return distrt.trace(lambda p, x: ops.dropout(x * p["w"], 0.5), {"w": np.ones(1)})


ONES = np.ones((4, 2000))


def test_a_layers_masks_go_on_from_one_pipeline_to_the_next():
    def masks(layer, calls):
        with distrt.Pipeline(layer, cluster="inprocess"):
            return [layer(ONES).numpy() for _ in range(calls)]

    layer = dropping()
    assert_same(tuple(masks(layer, 1) + masks(layer, 2)), tuple(masks(dropping(), 3)), 0)
    local = [layer.to("cpu")(ONES).numpy() for _ in range(2)]
    assert abs(np.mean(local[0] * local[1] != 0) - 0.25) < 0.03


def test_two_layers_draw_their_own_masks():
    assert abs(np.mean(dropping()(ONES).numpy() * dropping()(ONES).numpy() != 0) - 0.25) < 0.03
    first, second = dropping(), dropping()
    with distrt.Pipeline(first, cluster="inprocess"), distrt.Pipeline(second, cluster="inprocess"):
        assert abs(np.mean(second(first(ONES)).numpy() != 0) - 0.25) < 0.03


def test_statistics_that_microbatches_pass_on_refuse_another_order():
    order = [(phase, 0, number) for phase in ("forward", "backward") for number in (1, 0)]
    with pytest.raises(PlanError, match="forward passes in order"):
        normalised().run(schedule=distrt.Schedule([order]), batch_coupling="per_microbatch")


def test_clipping_counts_the_gradient_that_a_weight_gets_as_an_input():
    (weight,), target = normal(0, w=(4, 4)).values(), np.ones((4, 4))
    layer = distrt.trace(lambda p, x: x @ p["w"], {"w": weight})
    settings = {"loss": ops.mse_loss, "cluster": "inprocess", "clip_norm": 0.01}
    with distrt.Pipeline(layer, optimizer=distrt.optim.SGD(layer.parameters(), 1), **settings) as p:
        norm = p.train_step(layer.parameters()["w"], target).grad_norm
    seed = (weight @ weight - target) / 8
    assert_same(norm, np.linalg.norm(weight.T @ seed + seed @ weight.T))
    assert_same(np.linalg.norm(layer.state_dict()["w"] - weight), 0.01, 1e-6)


@pytest.mark.parametrize("dtype", [np.float64, BFLOAT16])
def test_a_layer_and_its_optimizer_copied_together_go_on_as_they_would(dtype):
    def train(layer, optimizer):
        with distrt.Pipeline(layer, optimizer=optimizer, cluster="inprocess") as pipeline:
            for batch in normal(optimizer.steps, a=(2, 4), b=(2, 4), c=(2, 4)).values():
                pipeline.train_step(batch.astype(dtype))
        return {"w": layer.state_dict()["w"].astype(float), "steps": optimizer.steps}

    layer = scaling(dtype)
    optimizer = distrt.optim.Adam(layer.parameters(), 0.01)
    train(layer, optimizer)
    assert_same(train(*copy.deepcopy((layer, optimizer))), train(layer, optimizer), 0)


def test_a_closed_pipeline_refuses_a_step_that_would_move_statistics():
    case = normalised()
    with case.pipeline(stages=1, microbatches=1) as pipeline:
        pass
    with pytest.raises(ClosedError):
        pipeline.forward_backward(case.inputs, case.targets)


def test_gradients_that_were_thrown_away_do_not_hold_a_checkpoint_back(tmp_path):
    case, settings = normalised(), {"stages": 1, "microbatches": 1, "checkpoint_dir": tmp_path}
    layer, resumed = case.layer(), case.layer()
    with case.pipeline(layer, **settings) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        distrt.optim.SGD(layer.parameters(), 1).zero_grad()
        pipeline.user_state["is_validated"] = True
    with case.pipeline(resumed, **settings) as pipeline:
        assert pipeline.user_state == {"is_validated": True}
    assert_same(resumed.state_dict(), layer.state_dict(), 0)


@pytest.mark.parametrize("action", ["set_value", "set_state_dict", "step", "zero_grad"])
def test_a_change_that_waits_while_another_thread_closes_the_pipeline_is_made(action):
    layer = scaling(np.float64)
    weight = layer.parameters()["w"]
    weight.grad, optimizer = np.ones(4), distrt.optim.SGD([weight], 1)
    change = {
        "set_value": lambda: weight.set_value(np.zeros(4)),
        "set_state_dict": lambda: layer.set_state_dict({"w": np.zeros(4)}),
    }.get(action) or getattr(optimizer, action)
    with ThreadPoolExecutor(1) as pool:
        pipeline = distrt.Pipeline(layer, cluster="inprocess")
        with layer._store.lock, pipeline:
            made = pool.submit(change)
            assert not wait([made], 0.05).done
        made.result()
    assert weight.grad is None if action == "zero_grad" else not weight.numpy().any()


def test_a_step_that_finds_no_room_for_its_moments_can_be_taken_again(monkeypatch):
    def reset(scope, names, kind, real=Scope.reset):
        if isinstance(kind, Moment) and faults:
            raise faults.pop()
        real(scope, names, kind)

    def train():
        layer = case.layer()
        optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        with case.pipeline(layer, optimizer=optimizer, stages=2) as pipeline:
            if faults:
                with pytest.raises(OutOfMemoryError):
                    pipeline.train_step(case.inputs, case.targets)
            pipeline.train_step(case.inputs, case.targets)
        return layer.state_dict()

    case, faults = mlp(), [MemoryError()]
    monkeypatch.setattr(Scope, "reset", reset)
    assert_same(train(), train(), 0)
