"""Whole pipelines whose workers sum their gradients in a ring."""

import itertools
import threading
from collections import Counter

import numpy as np
import pytest

from distrt.errors import StalledError
from distrt.executable import Collective, Run
from distrt.scheduler.network import Route
from distrt.scheduler.schedules import SCHEDULES
from distrt.workers.steps import Pass
from distrt.workers.transport.inprocess import QueueLink
from distrt.workers.transport.ring import Ring
from support.models import Case, assert_same, gradients, mlp, normal, normalised, tied_gpt
from support.networks import TCP, pretend

ROUTES = pytest.mark.parametrize("route", [Route("queue"), TCP], ids=["near", "far"])


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr("distrt.executable._BUCKET_BYTES", 200)


def installed(pipeline):
    (prepared,) = pipeline._session.plans._plans.values()
    return prepared.installed.workers


@ROUTES
@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_no_worker_moves_more_than_twice_the_gradients(monkeypatch, route, replicas):
    def counting(method, moved):
        def call(link, tag, arrays, *merge):
            moved[link._watch] += sum(array.nbytes for array in arrays)
            method(link, tag, arrays, *merge)

        return call

    case, sent, received = mlp(rows=16, width=20), Counter(), Counter()
    pretend(monkeypatch, route)
    monkeypatch.setattr(QueueLink, "send", counting(QueueLink.send, sent))
    monkeypatch.setattr(QueueLink, "receive", counting(QueueLink.receive, received))
    case.check(stages=1, replicas=replicas)
    nbytes = sum(weight.nbytes for weight in case.weights.values())
    ring = [2 * (replicas - 1) / replicas * nbytes] * replicas
    assert list(sent.values()) == list(received.values()) == pytest.approx(ring)


@ROUTES
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.usefixtures("small_buckets")
def test_tied_weights_and_uneven_replicas_give_the_unsplit_gradients(monkeypatch, route, schedule):
    pretend(monkeypatch, route)
    tied_gpt(rows=7).check(workers=2, replicas=3, microbatches=2, schedule=schedule)


@ROUTES
def test_a_replica_without_rows_still_gets_the_sums(monkeypatch, route):
    pretend(monkeypatch, route)
    full, short = mlp(rows=6), mlp(rows=2)
    layer = full.layer()
    with full.pipeline(layer, stages=1, replicas=3) as pipeline:
        pipeline.forward_backward(full.inputs, full.targets)
        pipeline.forward_backward(short.inputs, short.targets)
        (_, first), (_, second) = full.reference(), short.reference()
        assert_same(gradients(layer.parameters()), {n: first[n] + second[n] for n in first})


@pytest.mark.usefixtures("small_buckets")
def test_the_bits_do_not_depend_on_the_links(monkeypatch):
    case, settings = tied_gpt(rows=9), {"cuts": ["b1"], "replicas": 3, "microbatches": 3}
    near = case.run(schedule="1f1b", **settings)
    pretend(monkeypatch, TCP)
    assert_same(case.run(schedule="1f1b", **settings), near, tolerance=0)


def test_gradients_of_several_types_and_of_no_elements_are_summed():
    weights = normal(0, a=(3, 3), b=(3, 3), empty=(0, 3))
    weights["b"] = weights["b"].astype(np.float32)
    x, y = normal(1, x=(6, 3), y=(6, 3)).values()
    case = Case(lambda p, x: x @ p["a"] @ p["b"] + p["empty"].sum(0), weights, (x,), (y,))
    assert_same(case.run(stages=1, replicas=3), case.reference(), tolerance=1e-6)


@ROUTES
def test_every_replica_gets_the_statistics_of_the_last(monkeypatch, route):
    pretend(monkeypatch, route)
    case = normalised(rows=9)
    layer = case.layer()
    with case.pipeline(layer, stages=1, replicas=3, batch_coupling="per_microbatch") as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        rows = layer.eval()(np.repeat(case.inputs[0][:1], 3, axis=0)).numpy()
    assert_same(rows, np.repeat(rows[:1], 3, axis=0), tolerance=0)
    assert layer.state_dict()["mean"].any()


@pytest.mark.usefixtures("small_buckets")
def test_over_a_network_sums_run_during_the_backward_pass(monkeypatch):
    def all_reduce(ring, tag, arrays, real=Ring.all_reduce):
        real(ring, tag, arrays)
        has_summed.set()

    def run(step, turn, real=Pass.run):
        assert not step._run.start or has_summed.wait(30)  # the rest of a pass that was cut
        real(step, turn)

    case, has_summed = mlp(), threading.Event()
    pretend(monkeypatch, TCP)
    monkeypatch.setattr(Ring, "all_reduce", all_reduce)
    monkeypatch.setattr(Pass, "run", run)
    with case.pipeline(stages=1, replicas=2) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        (instructions,) = installed(pipeline)[0].parts
    kinds = [type(one) for one in instructions if isinstance(one, Run | Collective)]
    assert list(itertools.pairwise(kinds)).count((Collective, Run)) >= 4  # one for each layer


@pytest.mark.usefixtures("small_buckets")
def test_a_fault_beside_a_running_ring_leaves_the_earlier_gradients(monkeypatch):
    def run(step, turn, real=Pass.run):
        if step._run.start and next(countdown) == 0:
            raise ZeroDivisionError
        real(step, turn)

    case = mlp(rows=9)
    layer, countdown = case.layer(), itertools.repeat(1)
    pretend(monkeypatch, TCP)
    monkeypatch.setattr(Pass, "run", run)
    with case.pipeline(layer, stages=1, replicas=3) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        for moment in range(0, 12, 2):
            countdown = itertools.count(moment, -1)
            with pytest.raises(ZeroDivisionError):
                pipeline.forward_backward(case.inputs, case.targets)
        countdown = itertools.repeat(1)
        pipeline.forward_backward(case.inputs, case.targets)
        twice = {name: 2 * gradient for name, gradient in case.reference()[1].items()}
        assert_same(gradients(layer.parameters()), twice)


@ROUTES
@pytest.mark.deadline
def test_a_stall_in_a_ring_names_the_tensor_and_the_member(monkeypatch, route):
    case = mlp()
    pretend(monkeypatch, route)
    with case.pipeline(stages=1, replicas=2, timeout=1, max_failures=0) as pipeline:
        with monkeypatch.context() as patch:
            patch.setattr(QueueLink, "send", lambda link, tag, arrays: None)
            with pytest.raises(StalledError, match="waits for worker 1, at the all-reduce of fc3"):
                pipeline.forward_backward(case.inputs, case.targets)
        assert_same(pipeline.forward_backward(case.inputs, case.targets).loss, case.reference()[0])
