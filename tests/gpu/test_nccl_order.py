"""Play the workers' own transfers against links at which both ends must meet, as NCCL's do.

The transfers are recorded from real steps, so the exchange of tied weights is among them.
"""

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.executable import Means
from distrt.scheduler.groups import NCCL_GROUP_BYTES
from distrt.scheduler.schedules import SCHEDULES
from support.gpu_models import language_model, text, training
from support.meetings import Recording, stuck
from support.models import Case, assert_same, gradients, normal
from support.random_programs import random_schedule


def play(monkeypatch, rendezvous, calls, **settings):
    """What `stuck` leaves of each attempt, and the pairs of workers that exchanged anything."""
    recording, layer = Recording(monkeypatch, rendezvous=rendezvous), language_model()
    with training(layer, device="cpu", **settings) as pipeline:
        calls(layer, pipeline)
        attempts = recording.attempts(pipeline)
    pairs = {one.workers for queues in attempts for queue in queues for one in queue}
    return list(map(stuck, attempts)), pairs


def train(layer, pipeline):
    pipeline.train_step(*text())


def infer_and_backpropagate(layer, pipeline):
    tokens, labels = text()
    ops.cross_entropy(layer(tokens), labels).backward()
    with distrt.no_grad():
        layer(tokens)


LONG = [pytest.mark.slow, pytest.mark.long]
SHAPES = [(2, 1), (2, 4), (4, 2), (4, 7), (6, 6)]  # stages and micro-batches


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_no_schedule_deadlocks(monkeypatch, schedule, shape):
    settings = {"schedule": schedule, "stages": shape[0], "microbatches": shape[1]}
    left, _ = play(monkeypatch, True, train, **settings)
    assert not any(left)


@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_rings_do_not_deadlock(monkeypatch, replicas):
    left, _ = play(monkeypatch, True, train, stages=2, microbatches=2, replicas=replicas)
    assert not any(left)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_neither_half_of_an_eager_call_deadlocks_nor_does_inference(monkeypatch, shape):
    stages, microbatches = shape
    left, pairs = play(
        monkeypatch, True, infer_and_backpropagate, stages=stages, microbatches=microbatches
    )
    assert left == [[], [], []]
    assert {(0, stages - 1), (stages - 1, 0)} <= pairs  # the skip connection and the tie


def test_the_order_for_other_links_would_deadlock(monkeypatch):
    (left,), _ = play(monkeypatch, False, train, schedule="1f1b", stages=2, microbatches=4)
    assert [one.workers for one in left] == [(0, 1), (1, 0)]  # both send


def test_passes_and_gradients_share_their_communicators(monkeypatch):
    case = tied_products(is_coupled=True)
    Recording(monkeypatch, Means.NCCL)
    with case.pipeline(stages=1, replicas=3, memory_limit="1TiB") as pipeline:
        plan = pipeline.plan(case.inputs, case.targets)
    assert [buffers["NCCL"] for buffers in plan.buffers] == [NCCL_GROUP_BYTES] * 3


def tied_products(is_coupled):
    """Each block has a product by columns and one by rows. The last reads the first's weight."""

    def forward(p, x):
        first = x = ops.tanh(x @ p["tied"])
        for block in range(3):
            x = x + ops.tanh(x @ p[f"{block}.up"]) @ p[f"{block}.down"]
            if is_coupled:
                statistics = p[f"{block}.mean"], p[f"{block}.variance"]
                x = ops.batch_norm(x, *statistics)
        return (x + first) @ p["tied"].T

    weights = normal(0, tied=(5, 6))
    for block in range(3):
        weights |= normal(block, **{f"{block}.up": (6, 7), f"{block}.down": (7, 6)})
        if is_coupled:
            weights |= {f"{block}.mean": np.zeros(6), f"{block}.variance": np.ones(6)}
    x, y = normal(1, x=(11, 5), y=(11, 5)).values()
    return Case(forward, weights, (x,), (y,))


def random_mesh(random, is_coupled):
    """Rows that are mixed allow a replica only one micro-batch."""
    microbatches = 1 if is_coupled else int(random.integers(1, 5))
    settings = {
        "tensor_parallel": int(random.integers(1 if is_coupled else 2, 4)),
        "replicas": int(random.integers(2 if is_coupled else 1, 4)),
        "shard_optimizer": bool(random.integers(2)),
        "recompute": bool(random.integers(2)),
    }
    if random.random() < 0.5:
        schedule = random_schedule(random, int(random.integers(2, 5)), microbatches)
        return settings | {"schedule": schedule}
    named = {"schedule": str(random.choice(list(SCHEDULES))), "microbatches": microbatches}
    return settings | named | {"workers": int(random.integers(2, 4))}


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=LONG) for seed in range(4, 200))]
)
def test_no_mesh_deadlocks_in_the_collectives_of_its_passes(monkeypatch, seed):
    """Groups are rings over links that block, or else NCCL's own, which all members enter."""
    is_coupled, means = seed % 2 == 1, [Means.RING, Means.NCCL][seed // 2 % 2]
    case, settings = tied_products(is_coupled), random_mesh(np.random.default_rng(seed), is_coupled)
    recording, layer = Recording(monkeypatch, means), case.layer()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=0)
    with case.pipeline(layer, optimizer=optimizer, memory_limit="1TiB", **settings) as pipeline:
        loss = pipeline.train_step(case.inputs, case.targets).loss
        case.loss(layer(*case.inputs), *case.targets).backward()
        assert_same((loss, gradients(layer.parameters())), case.reference())
        attempts = recording.attempts(pipeline)
    assert not any(map(stuck, attempts))
    assert any(one.message < 0 for queue in attempts[0] for one in queue)  # inside a pass
