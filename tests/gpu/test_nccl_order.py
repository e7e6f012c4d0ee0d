"""Play the workers' own transfers against links at which both ends must meet, as NCCL's do.

The transfers are recorded from real steps, so the exchange of tied weights is among them.
"""

from collections import defaultdict, deque

import pytest

import distrt
from distrt import ops
from distrt.scheduler.network import Route
from distrt.scheduler.schedules import SCHEDULES
from distrt.workers.transport.inprocess import QueueLink
from support.gpu_models import language_model, text, training
from support.networks import pretend


def record_transfers(monkeypatch):
    """By attempt and worker: whether each is a send, its peer, its message and its size."""
    transfers = defaultdict(lambda: defaultdict(deque))

    def recording(method, is_send):
        def call(link, tag, arrays, *merge):
            size = sum(array.nbytes for array in arrays)
            transfers[tag.attempt][link._watch].append((is_send, link._peer, tag.message, size))
            method(link, tag, arrays, *merge)

        return call

    monkeypatch.setattr(QueueLink, "send", recording(QueueLink.send, True))
    monkeypatch.setattr(QueueLink, "receive", recording(QueueLink.receive, False))
    return transfers


def stuck(queues):
    """What is left when no worker's next transfer is the match of its peer's next."""
    while any(queues):
        for worker, queue in enumerate(queues):
            if queue and queues[peer := queue[0][1]]:
                is_send, _, message, size = queue[0]
                if queues[peer][0] == (not is_send, worker, message, size):
                    queue.popleft()
                    queues[peer].popleft()
                    break
        else:
            return [queue[0] for queue in queues if queue]
    return []


def play(monkeypatch, rendezvous, calls, **settings):
    """What `stuck` leaves of each attempt, and the pairs of workers that exchanged anything."""
    pretend(monkeypatch, Route(rendezvous=rendezvous))
    monkeypatch.setattr(QueueLink, "rendezvous", rendezvous)
    transfers, layer = record_transfers(monkeypatch), language_model()
    with training(layer, device="cpu", **settings) as pipeline:
        calls(layer, pipeline)
        watches = pipeline._session.rpc.cluster._watches
    attempts = [[by_worker[watch] for watch in watches] for by_worker in transfers.values()]
    pairs = {(w, one[1]) for queues in attempts for w, queue in enumerate(queues) for one in queue}
    return list(map(stuck, attempts)), pairs


def train(layer, pipeline):
    pipeline.train_step(*text())


def infer_and_backpropagate(layer, pipeline):
    tokens, labels = text()
    ops.cross_entropy(layer(tokens), labels).backward()
    with distrt.no_grad():
        layer(tokens)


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
    assert [is_send for is_send, *_ in left] == [True, True]
