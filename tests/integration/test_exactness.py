"""The cut never changes the answer: random programs, cuts, schedules and batches."""

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.opset.fused import LEAST_FUSED
from support.batch_models import captions
from support.models import assert_same, gradients
from support.random_programs import (
    SMOOTH_STEPS,
    STEPS,
    RandomProgram,
    custom_settings,
    dropout,
    named_settings,
    permuted_case,
    random_batch,
    random_cuts,
)

STATISTICS_OF = [None, "weights", "activations"]


pytestmark = pytest.mark.usefixtures("estimated_costs")


def pipeline_of(layer, **settings):
    return distrt.Pipeline(
        layer, loss=ops.cross_entropy, cluster="inprocess", timeout=60, **settings
    )


def random_settings(random, layer, ids, statistics_of=None):
    draw = random.choice([named_settings, custom_settings])
    limits = {"most_microbatches": 1} if statistics_of == "activations" else {}
    settings = draw(random, **limits)
    if random.random() < 0.5:
        settings["cuts"] = random_cuts(random, layer, ids, settings)
    return settings


def values(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("statistics_of", STATISTICS_OF)
def test_two_calls_give_the_losses_gradients_and_statistics_of_the_eager_tape(seed, statistics_of):
    random = np.random.default_rng([1, seed])
    program = RandomProgram(random, statistics_of=statistics_of)
    layer, tensors = program.layer(program.logits), program.tensors()
    first = random_batch(random)
    with pipeline_of(layer, **random_settings(random, layer, first[0], statistics_of)) as pipeline:
        for ids, labels in (first, random_batch(random, first[0].shape)):
            expected = ops.cross_entropy(program.logits(tensors, distrt.Tensor(ids)), labels)
            expected.backward()
            assert_same(pipeline.forward_backward(ids, labels).loss, expected.item())
            assert_same(gradients(layer.parameters()), gradients(tensors))
            assert_same(layer.state_dict(), values(tensors))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("statistics_of", STATISTICS_OF)
def test_overlapping_eager_calls_equal_the_eager_tape(seed, statistics_of):
    random = np.random.default_rng([2, seed])
    program = RandomProgram(random, statistics_of=statistics_of)
    layer, tensors = program.layer(program.outputs), program.tensors()
    shapes = [random_batch(random)[0].shape for _ in range(2)]
    batches = [random_batch(random, shapes[index])[0] for index in (0, 0, 1, 0)]
    with pipeline_of(layer, **random_settings(random, layer, batches[0], statistics_of)):
        alive = []
        while batches or alive:
            if batches and (len(alive) < 2 or random.random() < 0.5):
                ids = batches.pop()
                alive.append((layer(ids), program.outputs(tensors, distrt.Tensor(ids))))
                assert_same(*(tuple(one.numpy() for one in outputs) for outputs in alive[-1]))
                continue
            used = random.choice(3, random.integers(1, 4), replace=False)
            for outputs in alive.pop(random.integers(len(alive))):
                sum(ops.tanh(outputs[index]).mean() for index in used).backward()
            actual, expected = gradients(layer.parameters()), gradients(tensors)
            assert_same(actual, expected)
        assert_same(layer.state_dict(), values(tensors))


@pytest.mark.parametrize("seed", range(16))
def test_training_equals_that_of_one_stage_on_whole_batches(seed):
    random = np.random.default_rng([3, seed])
    program = RandomProgram(random, (*STEPS, dropout))
    batches = [random_batch(random) for _ in range(3)]

    def train(**settings):
        layer = program.layer(program.logits)
        optimizer = distrt.optim.SGD(layer.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        with pipeline_of(layer, optimizer=optimizer, clip_norm=0.5, **settings) as pipeline:
            results = [pipeline.train_step(*batch) for batch in batches]
        return [(one.loss, one.grad_norm) for one in results], layer.state_dict()

    settings = random_settings(random, program.layer(program.logits), batches[0][0])
    assert_same(train(**settings), train(stages=1, microbatches=1))


@pytest.mark.parametrize("seed", range(12))
def test_inputs_in_any_order_of_axes_and_of_equal_sizes_give_the_same_result(seed):
    random = np.random.default_rng([5, seed])
    program = RandomProgram(random, (*STEPS, dropout))
    case = permuted_case(random, program)
    settings = named_settings(random, most_replicas=2)
    settings |= {"microbatches": int(random.integers(2, 5)), "workers": int(random.integers(1, 3))}

    def run(**settings):
        layer, (state, *rest) = case.layer(), case.inputs
        state = distrt.Tensor(state, stop_gradient=False)
        with case.pipeline(layer, **settings) as pipeline:
            loss = pipeline.forward_backward((state, *rest), case.targets).loss
            assert pipeline._session.recent_plan.rows > 1
        return loss, state.grad.numpy(), gradients(layer.parameters())

    assert_same(run(**settings), run(stages=1, microbatches=1))


@pytest.mark.parametrize("seed", range(6))
def test_pictures_give_the_same_result_however_they_are_spread_over_the_rows(seed):
    random = np.random.default_rng([6, seed])
    counts = np.full(random.integers(2, 8), random.integers(1, 3))
    if seed % 2:  # as many in all, so that only the values tell
        counts[random.choice(len(counts), 2, replace=False)] += [1, -1]
    settings = named_settings(random, most_replicas=2)
    settings |= {"microbatches": int(random.integers(2, 5)), "workers": int(random.integers(1, 3))}
    captions(counts.tolist()).check(**settings)


@pytest.mark.parametrize("seed", range(3))
def test_float32_on_the_tuned_kernels_is_float64_to_within_rounding(seed):
    random, width, length = np.random.default_rng([4, seed]), 128, 64
    # Without `select`, since a sign that rounding flips would change the result by more.
    program = RandomProgram(random, (*SMOOTH_STEPS, dropout), width)
    settings = custom_settings(random, most_microbatches=2, most_replicas=1)
    rows = settings["schedule"].microbatches * LEAST_FUSED // (width * length) + 1
    batch = random_batch(random, (rows, length))

    def run(dtype, **settings):
        rounded = {name: w.astype(np.float32).astype(dtype) for name, w in program.weights.items()}
        layer = distrt.trace(program.logits, rounded)
        with pipeline_of(layer, **settings) as pipeline:
            loss = pipeline.forward_backward(*batch).loss
            return {"loss": loss} | gradients(layer.parameters())

    actual, expected = run(np.float32, **settings), run(np.float64, stages=1, microbatches=1)
    assert actual.keys() == expected.keys()
    # A sum of 128 products is off by about sqrt(128) roundings of 2**-24. Over 11 steps there and
    # back that is 1.5e-5, and a step may magnify it a few times. A wrong or missing row of the
    # batch's 600 or fewer would cost more than 1e-3.
    for name, exact in expected.items():
        assert np.linalg.norm(actual[name] - exact) <= 1e-4 * np.linalg.norm(exact), name
