"""The batch is found where the program has it, and is never guessed where that matters."""

import cProfile
import pstats

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import BatchCoupledError, ConfigError
from distrt.ir.layout import Shard
from distrt.opset.elementwise import Multiply
from distrt.transforms.batch.find import Outcome, find_batch
from distrt.transforms.labels import label_axes
from support import batch_models as models
from support.batch_models import WIDTH, case_of, normalise
from support.models import assert_same, gradients
from support.splitting import traced

LOOSE = {"microbatches": 2, "batch_coupling": "per_microbatch"}
FOUND = {
    models.sequence_first: (4, {"x": 1, "target0": 1}),
    models.layers_first: (2, {"state": 1, "x": 0, "target0": 0}),
    models.square_mask: (4, {"mask": None, "places": None, "x": 0, "target0": 0}),
    models.class_weights: (4, {"x": 0, "target0": 0, "target1": None}),
    models.two_towers: (4, {"real": 0, "fake": 0}),
    models.folded: (3, {"pictures": 0, "target0": 0}),
    models.flat_target: (3, {"x": 1, "target0": 0}),
}


def plan_of(case, **settings):
    with case.pipeline(stages=1, **settings) as pipeline:
        return pipeline.plan(case.inputs, case.targets)


def halves(case, axis):
    """The loss of a loop over two micro-batches."""
    pairs = zip(*(np.split(one, 2, axis) for one in (*case.inputs, *case.targets)), strict=True)
    outputs = ((case.fn(case.tensors(), distrt.Tensor(x)), y) for x, y in pairs)
    return np.mean([case.loss(*pair).item() for pair in outputs])


def test_labels_join_where_an_op_lines_axes_up_and_not_where_sizes_agree():
    square = np.ones((3, 3))
    program, _ = traced(lambda x, y, w: (x.T @ w + y).reshape(9), [square] * 2, [square])
    labelling, (x, y), (w,) = label_axes(program), program.inputs, program.parameters
    (x0, x1), (y0, y1), (w0, w1) = ([labelling.on_axis(v, a) for a in (0, 1)] for v in (x, y, w))
    assert (x1, x0, y1) == (y0, w0, w1)
    assert len({x0, x1, y1}) == 3
    assert labelling.places["y0"] == {Shard(0, inner=3): y0, Shard(0, outer=3): y1}


@pytest.mark.parametrize("make", FOUND)
def test_each_input_is_divided_where_it_has_rows(make):
    case = make()
    layer = case.layer()
    with case.pipeline(layer, stages=1, microbatches=2, replicas=2) as pipeline:
        plan = pipeline.plan(case.inputs, case.targets)
        loss = pipeline.forward_backward(case.inputs, case.targets).loss
    assert (plan.rows, plan.batch_axes) == FOUND[make]
    assert_same((loss, gradients(layer.parameters())), case.reference())


def test_the_plan_shows_the_batch_and_its_settings_give_it_again(tmp_path):
    case = models.square_mask()
    plan = plan_of(case, microbatches=2, batch_axis={"x": 0, "mask": None})
    assert "batch of 4 rows; whole: mask, places; on axis 0: x, target0" in str(plan)
    plan.config.to_yaml(tmp_path / "plan.yaml")
    assert distrt.Config.from_yaml(tmp_path / "plan.yaml") == plan.config
    assert plan.config.batch_axis == {"x": 0, "mask": None}


def test_eager_calls_map_and_run_program_find_it_too():
    case = models.layers_first(rows=3)

    def call(function):
        inputs = [distrt.Tensor(one, stop_gradient=False) for one in case.inputs]
        output = function(*inputs)
        (output**2).sum().backward()
        return output.numpy(), *(one.grad.numpy() for one in inputs)

    def by_run_program(state, x):
        state.name, x.name, output = "state", "x", distrt.Tensor(name="out")
        block = layer.program(*case.inputs).block()
        distrt.run_program([state, x], layer.parameters(), [output], global_block=block)
        return output

    layer, expected = case.layer(), call(lambda *inputs: case.fn(case.tensors(), *inputs))
    with case.pipeline(layer, stages=2, microbatches=2) as pipeline:
        assert_same(call(layer), expected)
        assert_same(call(by_run_program), expected)
        assert_same(next(pipeline.map([case.inputs])).numpy(), expected[0])
        assert pipeline._session.recent_plan.microbatches == 2


@pytest.mark.parametrize("settings", [{"microbatches": 2}, LOOSE])
@pytest.mark.parametrize("make", [models.sequence_first, models.layers_first, models.square_mask])
def test_a_batch_of_one_row_is_not_divided_along_another_axis(make, settings):
    plan = plan_of(make(rows=1), **settings)
    assert (plan.rows, plan.microbatches) == (1, 1)


@pytest.mark.parametrize("make", [models.sequence_first, models.layers_first, models.square_mask])
def test_a_batch_with_no_rows_is_skipped_wherever_they_would_be(make, caplog):
    case = make(rows=0)
    with case.pipeline(stages=1) as pipeline:
        assert pipeline.forward_backward(case.inputs, case.targets).skipped
    assert "no rows" in caplog.text


def test_an_empty_input_is_not_an_empty_batch():
    def fn(p, past, x):
        return ops.softmax(ops.concat([past, x @ p["a"]], 0), 0)

    case_of(fn, [(0, 4, WIDTH), (3, 4, WIDTH)], [(3, 4, WIDTH)]).check(stages=1, microbatches=2)


@pytest.mark.parametrize(
    ("counts", "axis"),
    [([1] * 4, 0), ([2] * 5, 0), ([2, 0, 1, 1], None), ([1, 0, 0, 1], None), ([1, 2, 0, 2], None)],
)
def test_pictures_go_with_their_rows_if_each_row_has_as_many(counts, axis):
    case = models.captions(counts)
    assert plan_of(case, microbatches=2).batch_axes == {"ids": 0, "pictures": axis, "target0": 0}
    case.check(stages=2, microbatches=2, replicas=2)
    case.check(stages=1, **LOOSE)


def test_each_call_is_asked_whether_its_rows_have_as_many_pictures():
    cases = [models.captions(counts) for counts in ([1] * 4, [0, 0, 3, 1], [1] * 4)]
    layer = cases[0].layer()
    with cases[0].pipeline(layer, stages=2, microbatches=2) as pipeline:
        outputs = list(pipeline.map(case.inputs for case in cases))
        for case, output in zip(cases, outputs, strict=True):
            expected = case.fn(case.tensors(), *map(distrt.Tensor, case.inputs))
            assert_same(output.numpy(), expected.numpy())
            loss = case.loss(layer(*case.inputs), *case.targets)
            loss.backward()
            assert_same((loss.item(), gradients(layer.parameters())), case.reference())
            for weight in layer.parameters().values():
                weight.clear_grad()


def test_pictures_that_are_mixed_go_whole_and_the_text_is_still_divided():
    case = models.captions([1] * 4, mix=normalise)
    assert plan_of(case, microbatches=2).batch_axes == {"ids": 0, "pictures": None, "target0": 0}
    case.check(stages=1, microbatches=2)


@pytest.mark.parametrize(
    ("shuffle", "splits"),
    [
        (lambda h: ops.take(h, np.arange(4), 0), True),
        (lambda h: ops.take(h, np.array([0, 2, 1, 3]), 0), False),
        (lambda h: ops.concat([h[:1], h[1:]], 0), True),
        (lambda h: ops.concat([h[1:], h[:1]], 0), False),
        (lambda h: ops.concat([h[:1], ops.tanh(h)[1:]], 0), False),
    ],
)
def test_rows_that_are_taken_apart_split_only_if_they_are_put_back_in_order(shuffle, splits):
    case = case_of(lambda p, x: shuffle(ops.softmax(x @ p["a"], 1)), [(4, WIDTH)], [(4, WIDTH)])
    case.check(stages=1, microbatches=2 if splits else 1)
    if not splits:
        with pytest.raises(BatchCoupledError):
            plan_of(case, microbatches=2)


def test_a_first_axis_that_has_weights_of_its_own_still_splits():
    case = case_of(lambda p, x: (x + p["own"]) @ p["a"], [(6, WIDTH)], [(6, WIDTH)], own=(6, 1))
    assert plan_of(case, microbatches=3).batch_axes == {"x": 0, "target0": 0}


def _with_side_input():
    def fn(p, x, noise):
        return (normalise(x @ p["a"]) @ p["b"]).mean() + (noise @ p["b"]).mean()

    return case_of(fn, [(16, WIDTH), (2, WIDTH)], [], lambda loss: loss)


def _mixing_time_too():
    def fn(p, x):
        return normalise(ops.cumsum(x @ p["a"], 0))

    return case_of(fn, [(4, 4, WIDTH)], [(4, 4, WIDTH)])


@pytest.mark.parametrize(
    ("case", "where"),
    [
        (models.sequence_first(mix=normalise), "axis 1 of 'x'"),
        (_mixing_time_too(), "axis 1 of 'x'"),
        (_with_side_input(), "axis 0 of 'x'"),
    ],
)
def test_the_error_names_the_op_that_couples_the_real_batch(case, where):
    with pytest.raises(BatchCoupledError, match=rf"(?s)batches: batch_norm .*{where}"):
        plan_of(case, microbatches=2)


def test_per_microbatch_takes_the_one_axis_that_can_be_the_batch():
    case = models.sequence_first(mix=normalise)
    assert_same(case.run(stages=1, **LOOSE)[0], halves(case, 1))


@pytest.mark.parametrize(
    "mix", [normalise, lambda h: ops.softmax(h, 1), lambda h: normalise(ops.softmax(h, 1))]
)
def test_per_microbatch_takes_the_first_axis_if_no_op_singles_it_out(mix):
    def loss(output, target):
        return ((output - target) ** 2).mean((1, 2)).mean()

    case = case_of(lambda p, x: mix(x @ p["a"]), [(4, 6, WIDTH)], [(4, 6, WIDTH)], loss)
    assert_same(case.run(stages=1, **LOOSE)[0], halves(case, 0))


@pytest.mark.parametrize(
    "mix", [lambda h: ops.softmax(h, 0), lambda h: normalise(ops.tanh(h - h.mean(0)))]
)
def test_per_microbatch_asks_which_of_two_axes_it_is(mix):
    case = case_of(lambda p, x: mix(x @ p["a"]), [(4, 6, WIDTH)], [(4, 6, WIDTH)])
    for count in (2, "auto"):
        with pytest.raises(BatchCoupledError, match=r"(?s)axis 0 of 'x' or axis 1 .*batch_axis"):
            case.run(stages=2, microbatches=count, batch_coupling="per_microbatch")
    case.check(stages=1, microbatches=1, batch_coupling="per_microbatch")
    for setting, axis in [(0, 0), (-2, 1), ({"target0": 1}, 1)]:
        assert_same(case.run(stages=1, batch_axis=setting, **LOOSE)[0], halves(case, axis))


def test_per_microbatch_asks_about_an_input_that_only_an_op_with_no_rule_reads():
    class Opaque(Multiply):
        split = None

    def fn(p, x, other):
        return Opaque()(x @ p["a"], other) @ p["b"]

    # Only one reading fits the shapes.
    case_of(fn, [(6, WIDTH), (6, 1)], [(6, WIDTH)]).check(stages=1, **LOOSE)
    case = case_of(fn, [(WIDTH, WIDTH), (WIDTH,)], [(WIDTH, WIDTH)])
    with pytest.raises(BatchCoupledError, match="'other' may have rows too"):
        plan_of(case, **LOOSE)
    case.check(stages=1, batch_axis={"other": None}, **LOOSE)


def test_the_setting_overrides_what_would_be_found():
    case = case_of(lambda p, x, y: x @ p["a"] + y, [(2, 3, WIDTH)] * 2, [(2, 3, WIDTH)])
    for setting, axes in [
        ("auto", [0, 0, 0]),
        (1, [1, 1, 1]),
        ({"y": 1, "target0": None}, [1, 1, None]),
        ({"y": None}, [0, None, 0]),
        (None, [None] * 3),
    ]:
        assert [*plan_of(case, microbatches=2, batch_axis=setting).batch_axes.values()] == axes
    case.check(stages=1, microbatches=2, batch_axis={"y": 1, "x": None})


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ("first", ConfigError, "expected an axis such as 1, or one for each input"),
        (True, ConfigError, "expected an axis"),
        ({"x": 0.5}, ConfigError, "expected an axis"),
        (3, ConfigError, r"no input has an axis 3; x is float64\[4, 3, 4\]"),
        ({"x": -4}, ConfigError, "'x' is .* no axis -4"),
        ({"xs": 1}, ConfigError, "no input or target 'xs'; did you mean 'x'"),
        ({"target1": 1}, ConfigError, "no input or target 'target1'"),
        ({"x": 1, "target0": 0}, ConfigError, "'x' has 3 on axis 1, 'target0' has 4 on axis 0"),
        (0, BatchCoupledError, "(?s)recurrence .*axis 0 of 'x', give batch_axis"),
    ],
)
def test_a_setting_that_does_not_fit_says_why(setting, error, message):
    with pytest.raises(error, match=message):
        plan_of(models.sequence_first(rows=3), microbatches=2, batch_axis=setting)


def test_finding_takes_work_in_proportion_to_the_program_and_its_inputs():
    def calls(count):
        def fn(x, *rest):
            *pasts, w = rest
            for past in pasts:
                x = ops.softmax(ops.concat([past, x @ w], 1), 1)[:, :3]
            return ops.concat([x, *pasts], 1)

        program, _ = traced(fn, [np.ones((3, 3, 3))] * count, [np.ones((3, 3))])
        attempts = []
        with cProfile.Profile() as profile:
            find_batch(program, "auto", set(), lambda one: attempts.append(one) or Outcome.REFUSED)
        assert len(attempts) <= 4
        return pstats.Stats(profile).total_calls

    assert calls(80) < 8 * 1.2 * calls(10)


def test_a_repeated_step_does_not_look_again(monkeypatch):
    case = models.square_mask()
    with case.pipeline(stages=1, microbatches=2, batch_axis={"x": 0}) as pipeline:
        first = [pipeline.forward_backward(case.inputs, case.targets).loss for _ in range(2)]
        monkeypatch.delattr("distrt.transforms.batch.survey.label_axes")
        assert pipeline.forward_backward(case.inputs, case.targets).loss == first[0]
