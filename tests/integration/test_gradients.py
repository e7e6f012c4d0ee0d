import dataclasses

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.buffers import Role
from distrt.errors import BatchCoupledError, GradientError
from distrt.protocol import Piece, Read
from distrt.scheduler.schedules import SCHEDULES
from support.hooks import hook
from support.models import Case, assert_same, gradients, mlp, normal, normalised, tied_gpt


@pytest.mark.parametrize("eager", [False, True])
def test_two_backward_passes_add_up(eager):
    first, second = tied_gpt(seed=1), tied_gpt(rows=3, seed=2)
    layer = first.layer()
    with first.pipeline(layer, stages=2) as pipeline:
        for case in (first, second):
            if eager:
                case.loss(layer(*case.inputs), *case.targets).backward()
            else:
                pipeline.forward_backward(case.inputs, case.targets)
    one, two = first.reference()[1], second.reference()[1]
    assert_same(gradients(layer.parameters()), {name: one[name] + two[name] for name in one})


@pytest.mark.parametrize(("rows", "count"), [(16, 1), (16, 2), (16, 4), (16, 16), (8, 3), (2, 9)])
def test_the_number_of_microbatches_changes_nothing(rows, count):
    mlp(rows).check(stages=2, microbatches=count)


def test_a_masked_loss_with_an_empty_microbatch():
    case = tied_gpt(rows=3, length=7)
    labels = np.full((3, 7), -100)
    labels[0, 2], labels[1] = 4, np.arange(7)
    dataclasses.replace(case, targets=(labels,)).check(stages=2, microbatches=3)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_copies_of_a_tied_weight_stay_equal_bit_for_bit(schedule):
    case = tied_gpt()
    layer, tensors = case.layer(), case.tensors()
    optimizer, plain = (distrt.optim.Adam(one, 1e-3) for one in (layer.parameters(), tensors))
    with case.pipeline(layer, optimizer=optimizer, workers=3, schedule=schedule) as pipeline:
        for _ in range(50):
            pipeline.train_step(case.inputs, case.targets)
            case.eager_loss(tensors).backward()
            plain.step()
            plain.zero_grad()
        held = layer._store["table"].placement.items()
        reads = {worker: Read([Piece("table", Role.VALUE, *one.blocks)]) for worker, one in held}
        copies = pipeline._session.rpc.call(reads).values()
    assert len(copies) == (1 if schedule.endswith("_v") else 2)
    assert len({copy[0].tobytes() for copy in copies}) == 1
    assert_same(layer.state_dict(), {name: t.numpy() for name, t in tensors.items()}, 1e-7)


@pytest.mark.parametrize("eager", [False, True])
def test_clipping_uses_one_norm_that_counts_a_tied_weight_once(eager):
    case = tied_gpt()
    expected = case.reference()[1]
    norm = np.sqrt(sum((one**2).sum() for one in expected.values()))
    layer = case.layer()
    optimizer = distrt.optim.SGD(layer.parameters(), lr=1)
    with case.pipeline(layer, optimizer=optimizer, stages=3, clip_norm=0.1) as pipeline:
        if eager:
            case.loss(layer(*case.inputs), *case.targets).backward()
            optimizer.step()
        else:
            assert_same(pipeline.train_step(case.inputs, case.targets).grad_norm, norm)
    moved = {name: case.weights[name] - one * 0.1 / (norm + 1e-6) for name, one in expected.items()}
    assert_same(layer.state_dict(), moved)


def test_dropout_masks_depend_on_the_seed_the_step_and_the_layer_alone():
    def fn(p, x):
        return tuple(ops.dropout(x * p["w"] + i, 0.5) for i in range(4))

    def masks(**settings):
        layer = distrt.trace(fn, {"w": np.ones(16)})
        with distrt.Pipeline(layer, cluster="inprocess", **settings):
            return np.array([[y.numpy() != 0 for y in layer(np.ones((8, 16)))] for _ in range(2)])

    expected = masks(stages=1)
    assert len({mask.tobytes() for step in expected for mask in step}) == 8
    for stages, count in [(2, 3), (4, 8)]:
        np.testing.assert_array_equal(masks(stages=stages, microbatches=count), expected)
    assert not np.array_equal(masks(stages=1, seed=1), expected)


def test_batch_norm_in_training_is_refused_by_name_or_run_whole(caplog):
    case = normalised()
    with pytest.raises(BatchCoupledError, match=r"(?s)4 micro-batches.*models.py.*per_microbatch"):
        case.run(stages=2, microbatches=4)
    case.check(stages=2)
    assert "one micro-batch" in caplog.text


def test_batch_norm_per_microbatch_equals_a_loop():
    case = normalised()
    layer, tensors = case.layer(), case.tensors()
    settings = {"stages": 2, "microbatches": 4, "batch_coupling": "per_microbatch"}
    with case.pipeline(layer, **settings) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
    for x, y in zip(np.split(*case.inputs, 4), np.split(*case.targets, 4), strict=True):
        (ops.mse_loss(case.fn(tensors, distrt.Tensor(x)), y) / 4).backward()
    assert_same(gradients(layer.parameters()), gradients(tensors))
    assert_same(layer.state_dict(), {name: t.numpy() for name, t in tensors.items()})


@pytest.mark.parametrize(("trained", "backward_calls"), [("first", 2), ("last", 0)])
def test_frozen_layers_get_no_needless_backward(trained, backward_calls):
    seen = []
    middle = hook(backward=seen.append)
    weights = normal(0, first=(3, 3), last=(3, 3))
    x, y = normal(1, x=(4, 3), y=(4, 3)).values()
    case = Case(lambda p, x: ops.tanh(middle(x @ p["first"])) @ p["last"], weights, (x,), (y,))
    layer = case.layer()
    for name, tensor in layer.parameters().items():
        tensor.stop_gradient = name != trained
    with case.pipeline(layer, stages=3, microbatches=2) as pipeline:
        pipeline.forward_backward(x, y)
    assert len(seen) == backward_calls
    assert_same(gradients(layer.parameters()), {trained: case.reference()[1][trained]})


def test_only_real_gradients_travel_back_over_a_crowded_cut():
    def fn(p, x):
        h = ops.tanh(x @ p["a"])
        mask, stopped, unused = (h > 0).astype(np.int32), ops.stop_gradient(h * 2), ops.exp(h)
        table = np.arange(3.0)
        return (h @ p["b"]) * mask + stopped + table, unused + 1

    x, y = normal(1, x=(4, 3), y=(4, 3)).values()
    case = Case(fn, normal(0, a=(3, 3), b=(3, 3)), (x,), (y,), lambda o, y: ops.mse_loss(o[0], y))
    case.check(cuts=["b"], microbatches=2)
    with case.pipeline(cuts=["b"], microbatches=1) as pipeline:
        forward, backward = (stage.sent_bytes for stage in pipeline.plan(x, y).stage_summaries)
    assert backward == 128 < forward  # one 4 x 3 array of doubles, aligned


def test_an_op_without_a_gradient_rule_matters_only_on_the_path_to_the_loss():
    opaque = hook(differentiable=False)
    x, y = normal(1, x=(4, 3), y=(4, 3)).values()

    def fn(p, x):
        return opaque(x) @ p["w"], opaque(x @ p["w"])

    def case(output):
        return Case(fn, normal(0, w=(3, 3)), (x,), (y,), lambda o, y: ops.mse_loss(o[output], y))

    with pytest.raises(GradientError, match=r"hook\d+.*no gradient"):
        case(1).run(stages=2)
    case(0).check(stages=2)
    layer = case(0).layer()
    ops.mse_loss(layer(x)[0], y).backward()
    assert_same(gradients(layer.parameters()), case(0).reference()[1])
    with pytest.raises(GradientError, match=r"hook\d+.*no gradient"):
        layer(x)[1].sum().backward()


def test_a_loss_may_use_parameters_and_a_penalty_counts_once():
    case = mlp()
    layer, tensors = case.layer(), case.tensors()
    weight = layer.parameters()["fc0.w"]
    with case.pipeline(
        layer, loss=lambda o, y: ops.mse_loss(o, y) + (weight**2).sum(), stages=3, microbatches=4
    ) as pipeline:
        loss = pipeline.forward_backward(case.inputs, case.targets).loss
    expected = case.eager_loss(tensors) + (tensors["fc0.w"] ** 2).sum()
    expected.backward()
    assert_same((loss, gradients(layer.parameters())), (expected.item(), gradients(tensors)))
