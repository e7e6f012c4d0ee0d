import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import PlanError
from distrt.scheduler.schedules import SCHEDULES
from support.models import Case, assert_same, mlp, normal, normalised, tied_gpt, unet


def test_a_table_made_first_and_read_by_every_stage():
    def fn(p, x):
        table = ops.sin(p["angles"])
        for name in "abc":
            x = ops.tanh(x @ p[name]) * table
        return x

    x, y = normal(1, x=(5, 3), y=(5, 3)).values()
    weights = normal(0, angles=(3,), a=(3, 3), b=(3, 3), c=(3, 3))
    Case(fn, weights, (x,), (y,)).check(cuts=["b", "c"], microbatches=2)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_unet_cut_at_every_place(schedule):
    case = unet()
    expected = case.reference()
    for cut in range(1, len(case.layer().program(*case.inputs).block().get_op_list())):
        assert_same(case.run(cuts=[cut], microbatches=3, schedule=schedule), expected)


def test_inputs_reach_the_stage_that_first_reads_them():
    def fn(p, x, mask):
        return (ops.tanh(x @ p["a"]) @ p["b"] * mask) @ p["c"]

    x, y, mask = normal(1, x=(5, 3), y=(5, 3), mask=(5, 3)).values()
    weights = normal(0, a=(3, 3), b=(3, 3), c=(3, 3))
    Case(fn, weights, (x, mask > 0), (y,)).check(cuts=["b", "c"], microbatches=3)


def test_any_number_of_stages_gives_a_plan_or_the_most_possible():
    x = np.ones((2, 3))
    layer = distrt.trace(lambda p, x: ops.exp(ops.tanh(x @ p["w"])), normal(0, w=(3, 3)))
    expected = layer(x).numpy()
    for stages in (1, 2, 3):
        with distrt.Pipeline(layer, stages=stages, cluster="inprocess") as pipeline:
            assert pipeline.plan(x).stages == stages
            assert_same(layer(x).numpy(), expected)
    with distrt.Pipeline(layer, stages=4, cluster="inprocess"), pytest.raises(PlanError) as error:
        layer(x)
    assert "at most 3" in str(error.value)


@pytest.mark.parametrize(
    ("cuts", "message"), [(["fc9"], "did you mean"), ([4, 2], "rising"), ([999], "from 1 to")]
)
def test_a_cut_that_does_not_exist(cuts, message):
    with pytest.raises(PlanError, match=message):
        mlp().run(cuts=cuts)


def test_each_kind_of_output_is_merged_in_its_own_way():
    case = tied_gpt(rows=7)

    def fn(p, ids, labels):
        logits = case.fn(p, ids)
        hits = (ops.argmax(logits, -1) == labels).sum()
        return ops.cross_entropy(logits, labels), logits.transpose(1, 0, 2), hits, p["table"] * 2

    arguments = (*case.inputs, *case.targets)
    expected = fn(case.tensors(), *map(distrt.Tensor, arguments))
    layer = distrt.trace(fn, case.weights)
    with distrt.Pipeline(layer, stages=3, microbatches=3, cluster="inprocess"):
        actual = layer(*arguments)
    assert [one.dtype for one in actual] == [one.dtype for one in expected]
    assert_same(tuple(map(np.asarray, actual)), tuple(map(np.asarray, expected)))


def test_every_row_meets_its_own_label_as_shapes_change():
    layer = distrt.trace(lambda p, x: (x * p["one"]).mean(1) * p["two"], {"one": 1.0, "two": 2.0})
    random = np.random.default_rng(0)
    with distrt.Pipeline(
        layer, loss=ops.mse_loss, stages=2, microbatches=3, cluster="inprocess"
    ) as pipeline:
        for _ in range(50):  # more signatures than the cache holds
            tags = random.permutation(random.integers(1, 12)).astype(float)
            x = np.repeat(tags[:, None], 2 ** random.integers(8), 1)
            assert pipeline.forward_backward(x, 2 * tags).loss == 0


def test_a_short_batch_moves_no_parameter():
    layer = tied_gpt().layer()
    with tied_gpt().pipeline(layer, stages=3) as pipeline:
        held = []
        for case in (tied_gpt(rows=12), tied_gpt(rows=1, length=16)):
            pipeline.forward_backward(case.inputs, case.targets)
            layer(*case.inputs)
            held.append(
                [set(worker._scope._tensors) for worker in pipeline._session.rpc.cluster._workers]
            )
        planned = pipeline.plan(case.inputs, case.targets).stage_summaries
    assert held[0] == held[1] == [set(stage.parameters) for stage in planned]
    assert sum(map(len, held[0])) == len(case.weights) + 1  # only the tied table is held twice


def test_eval_changes_no_state_between_training_steps():
    def weights_after(evaluates):
        layer = normalised().layer()
        optimizer = distrt.optim.SGD(layer.parameters(), 0.1)
        with normalised().pipeline(layer, optimizer=optimizer, stages=2) as pipeline:
            for rows in (8, 5):
                if evaluates:
                    layer.eval()(*normalised(rows + 1).inputs)
                layer.train()
                pipeline.train_step(normalised(rows).inputs, normalised(rows).targets)
        return layer.state_dict()

    assert_same(weights_after(True), weights_after(False), 1e-12)
    assert weights_after(True)["mean"].any()


def test_loaded_weights_train_and_the_callers_arrays_stay_as_they_were():
    case = mlp()
    loaded = {name: array + 1 for name, array in case.weights.items()}
    before, layer = {name: array.copy() for name, array in loaded.items()}, case.layer()
    optimizer = distrt.optim.SGD(layer.parameters(), 0.5)
    with case.pipeline(layer, optimizer=optimizer, stages=2) as pipeline:
        pipeline.train_step(case.inputs, case.targets)
        layer.set_state_dict(loaded)
        handed_out = layer.state_dict()
        pipeline.train_step(case.inputs, case.targets)
    case.weights = before
    expected = {name: before[name] - 0.5 * one for name, one in case.reference()[1].items()}
    assert_same((layer.state_dict(), loaded, handed_out), (expected, before, before))
