"""No mesh changes the answer: random models on random stages, replicas and shards."""

import numpy as np
import pytest

import distrt
from distrt import ops
from support.models import assert_same, gradients, normalised
from support.random_models import RandomModel, random_mesh
from support.random_programs import STEPS, RandomProgram, dropout, random_batch

ONE_PROCESS = {"stages": 1, "microbatches": 1}


pytestmark = pytest.mark.usefixtures("estimated_costs")


def pipeline_of(layer, **settings):
    return distrt.Pipeline(
        layer, loss=ops.cross_entropy, cluster="inprocess", timeout=60, **settings
    )


def trained(layer, batches, **settings):
    optimizer = distrt.optim.AdamW(layer.parameters(), 0.01, eps=1e-3)
    with pipeline_of(layer, optimizer=optimizer, clip_norm=0.5, **settings) as pipeline:
        results = [pipeline.train_step(*batch) for batch in batches]
        assert len(pipeline.workers) % settings.get("tensor_parallel", 1) == 0
    return [(one.loss, one.grad_norm) for one in results], layer.state_dict()


@pytest.mark.parametrize("seed", range(12))
def test_training_on_any_mesh_equals_that_of_one_process(seed):
    random = np.random.default_rng([1, seed])
    model, first = RandomModel(random), random_batch(random)
    batches = [first, random_batch(random, first[0].shape), random_batch(random)]
    expected = trained(model.layer(), batches, **ONE_PROCESS)
    assert_same(trained(model.layer(), batches, **random_mesh(random)), expected)


@pytest.mark.parametrize("seed", range(6))
def test_programs_that_use_each_weight_in_several_ways_train_alike(seed):
    random = np.random.default_rng([2, seed])
    program = RandomProgram(random, (*STEPS, dropout), width=6, statistics_of="weights")
    batches = [random_batch(random) for _ in range(2)]
    expected = trained(program.layer(program.logits), batches, **ONE_PROCESS)
    assert_same(trained(program.layer(program.logits), batches, **random_mesh(random)), expected)


@pytest.mark.parametrize("seed", range(4))
def test_eager_calls_give_whole_outputs_and_the_gradients_of_their_inputs(seed):
    random = np.random.default_rng([3, seed])
    model, (ids, _) = RandomModel(random), random_batch(random)
    scale = random.normal(size=(*ids.shape, 1))

    def outputs(p, ids, scale):
        logits = model.logits(p, ids)
        return logits, ops.tanh(logits * scale).sum(-1)

    def run(**settings):
        layer, given = (
            distrt.trace(outputs, model.weights),
            distrt.Tensor(scale, stop_gradient=False),
        )
        with pipeline_of(layer, **settings):
            logits, sums = layer(ids, given)
            (ops.sin(logits).mean() + sums.mean()).backward()
            return logits.numpy(), sums.numpy(), given.grad.numpy(), gradients(layer.parameters())

    assert_same(run(**random_mesh(random)), run(**ONE_PROCESS))


@pytest.mark.parametrize("mesh", [{"replicas": 2, "tensor_parallel": 3}, {"tensor_parallel": 2}])
def test_statistics_that_an_evaluation_has_divided_are_then_trained(mesh):
    case = normalised()

    def shifted(p, x):  # so that the backward pass reads a statistic that has moved on
        return case.fn(p, x) + ops.tanh(p["mean"] * (x @ p["w1"])) @ p["w2"]

    def run(**settings):
        layer = distrt.trace(shifted, case.weights)
        with case.pipeline(layer, stages=1, **settings):
            before = layer.eval()(*case.inputs).numpy()
            first, second = (layer.train()(*case.inputs) for _ in range(2))
            first.sum().backward()
            ops.sin(second).sum().backward()
            return before, gradients(layer.parameters()), layer.state_dict()

    assert_same(run(**mesh), run())
