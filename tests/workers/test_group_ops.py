"""The ops that workers run together inside a pass."""

import itertools

import pytest

import distrt
from distrt.driver.cluster import inprocess
from distrt.errors import ClusterError, StalledError
from distrt.executable import Means
from distrt.kernels.cpu.backend import CpuBackend
from distrt.protocol import RecentSpans
from distrt.workers.steps import Work
from distrt.workers.transport import shm
from distrt.workers.transport.inprocess import QueueLink
from distrt.workers.watch import Watch
from support.group_ops import check_group_ops
from support.links import End, connect, doorways
from support.models import assert_same, gradients, mlp, tied_gpt


@pytest.mark.parametrize("nodes", ["aa", "ab", "aaa", "aabc"])
def test_each_op_agrees_with_numpy(monkeypatch, nodes):
    watches = [Watch() for _ in nodes]
    linked = connect(doorways(*nodes), watches)
    workers = [
        {peer: End(link, watch, CpuBackend()) for peer, link in links.items()}
        for links, watch in zip(linked, watches, strict=True)
    ]
    check_group_ops(monkeypatch, workers, Means.BACKGROUND_RING if "b" in nodes else Means.RING)
    for link in (link for links in linked for link in links.values()):
        link.close()


MESH = {"stages": 2, "tensor_parallel": 3, "microbatches": 2}


def fail_in(patch, pipeline, worker, moment):
    """An op raises on that worker alone, in its pass of that number."""
    watch, passes = pipeline._session.rpc.cluster._watches[worker], itertools.count()

    def run(work, turn, real=Work.run):
        calls = work._calls
        if work._watch is watch and next(passes) == moment:
            work._calls = [*calls[: len(calls) // 2], lambda: 1 / 0]
        try:
            real(work, turn)
        finally:
            work._calls = calls

    patch.setattr(Work, "run", run)


def test_an_error_on_one_shard_ends_the_call_and_the_next_one_works(monkeypatch):
    case = tied_gpt()
    layer = case.layer()
    with case.pipeline(layer, **MESH) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        for worker, moment in [(0, 0), (2, 3), (4, 1), (5, 2)]:
            with monkeypatch.context() as patch:
                fail_in(patch, pipeline, worker, moment)
                with pytest.raises(ZeroDivisionError, match=f"stage {worker // 3}"):
                    pipeline.forward_backward(case.inputs, case.targets)
        pipeline.forward_backward(case.inputs, case.targets)
    twice = {name: 2 * gradient for name, gradient in case.reference()[1].items()}
    assert_same(gradients(layer.parameters()), twice)


def test_calls_that_are_paused_or_in_flight_keep_their_collectives_apart():
    cases = [tied_gpt(seed=seed) for seed in range(3)]
    expected = [case.fn(case.tensors(), distrt.Tensor(*case.inputs)).numpy() for case in cases]
    layer = cases[0].layer()
    with cases[0].pipeline(layer, **MESH) as pipeline:
        losses = [case.loss(layer(*case.inputs), *case.targets) for case in cases]
        assert_same(tuple(pipeline.map(case.inputs[0] for case in cases)), tuple(expected))
        for number in (1, 2, 0):
            losses[number].backward()
    terms = [case.reference()[1] for case in cases]
    total = {name: sum(one[name] for one in terms) for name in terms[0]}
    assert_same(gradients(layer.parameters()), total)


@pytest.mark.deadline
def test_a_stall_names_the_op_and_the_member(monkeypatch):
    case = tied_gpt()
    with case.pipeline(stages=1, tensor_parallel=2, timeout=1, max_failures=0) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        with monkeypatch.context() as patch:
            patch.setattr(QueueLink, "send", lambda link, tag, arrays: None)
            with pytest.raises(StalledError, match=r"0 waits for worker 1, at all_.* stage 0"):
                pipeline.forward_backward(case.inputs, case.targets)
        assert_same(pipeline.forward_backward(case.inputs, case.targets).loss, case.reference()[0])


def test_a_link_that_fails_is_not_blamed_on_an_op(monkeypatch):
    def send(link, tag, arrays):
        raise ClusterError("no route")

    monkeypatch.setattr(QueueLink, "send", send)
    with pytest.raises(ClusterError, match=r"^no route$"):
        tied_gpt().run(stages=1, tensor_parallel=2)


def test_only_the_passes_of_a_group_spend_time_in_collectives():
    def spans(shards):
        case = tied_gpt()
        with case.pipeline(stages=1, microbatches=2, tensor_parallel=shards) as pipeline:
            pipeline.forward_backward(case.inputs, case.targets)
            session = pipeline._session
            return session.rpc.call({0: RecentSpans(session.recent_attempts)})[0]

    assert [span.collective_seconds for span in spans(1)] == [0] * 4
    assert [span.collective_seconds > 0 for span in spans(2)] == [True] * 4


@pytest.mark.skipif(not shm.is_available(), reason="this system has no memfd")
@pytest.mark.parametrize("bucket", [1 << 10, 1 << 20])
@pytest.mark.parametrize(("shards", "replicas"), [(2, 2), (3, 1)])
def test_links_take_the_memory_that_is_planned(monkeypatch, shards, replicas, bucket):
    def connect_by_memory(watches):
        linked.extend(connect(doorways(*"a" * len(watches)), watches))
        return linked

    case, linked = mlp(rows=20, width=30), []
    monkeypatch.setattr(inprocess, "connect_threads", connect_by_memory)
    monkeypatch.setattr("distrt.executable._BUCKET_BYTES", bucket)
    with case.pipeline(stages=1, tensor_parallel=shards, replicas=replicas) as pipeline:
        plan = pipeline.plan(case.inputs, case.targets)
        for _ in range(3):
            pipeline.forward_backward(case.inputs, case.targets)
    taken = [sum(link.shared_bytes for link in links.values()) for links in linked]
    for link in (link for links in linked for link in links.values()):
        link.close()
    assert taken == [buffers["messages"] for buffers in plan.buffers]
