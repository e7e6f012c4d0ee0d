"""The links of GPU workers, as the probe makes them, with threads in place of the workers."""

import itertools

import numpy as np
import pytest

from distrt.driver.cluster import inprocess
from distrt.scheduler.network import Network, Route
from distrt.scheduler.schedules import SCHEDULES
from distrt.workers.watch import Watch
from support.gpu_models import history, language_model, text, training, unsplit_history
from support.links import ARRAY, LinkContract, pair, pass_one
from support.networks import NCCL, pretend

LONG = [pytest.mark.slow, pytest.mark.long]


class TestPinnedMemory(LinkContract):
    @pytest.fixture(params=["shared memory", "tcp", "tcp with TLS"])
    def ends(self, cuda, linked, request):
        if "TLS" in request.param:
            request.getfixturevalue("tls")
        nodes = "ab" if "tcp" in request.param else "aa"
        devices = ("cpu", "gpu:0") if "tcp" in request.param else ("gpu:0", "cpu")
        return pair(linked(*devices, nodes=nodes), f"pinned memory and {request.param}")


class TestCudaIpc(LinkContract):
    """A real card refuses handles from the same process; test_gpu_ray.py uses two."""

    @pytest.fixture
    def ends(self, stand_in, linked):
        return pair(linked("gpu:1", "gpu:1"), "CUDA IPC")

    def test_slots_are_used_again_even_after_an_abort(self, ends):
        for attempt in range(0, 40, 2):
            ends[0].send((attempt, 0), ARRAY)  # which nobody receives
            pass_one(*ends, attempt + 1)
            pass_one(*ends[::-1], attempt + 1)  # and so the releases have arrived
        assert len(ends[0].link._ours) == 2


def test_each_pair_gets_the_best_link_that_it_can_have(stand_in, linked):
    workers = linked("gpu:0", "gpu:0", "gpu:1", "cpu", "gpu:0", nodes="aaaab")
    assert {peer: end.link.name for peer, end in workers[0].items()} == {
        1: "CUDA IPC",
        2: "NCCL",
        3: "pinned memory and shared memory",
        # The stand-in's NCCL sees through the pretence of a second node.
        4: "pinned memory and tcp (no NCCL: NCCL_ERROR_INVALID_USAGE: two ranks are on one GPU)",
    }
    for peer, end in workers[0].items():
        pass_one(end, workers[peer][0], 0)


def test_under_tls_nccl_crosses_nodes_only_if_it_is_allowed(stand_in, linked, tls):
    workers = linked("gpu:0", "gpu:1", "gpu:1", nodes="aab")
    assert {peer: end.link.name for peer, end in workers[0].items()} == {
        1: "NCCL",
        2: "pinned memory and tcp with TLS "
        "(no NCCL: it cannot encrypt, and unencrypted_nccl is not set)",
    }
    pass_one(workers[0][2], workers[2][0], 0)
    pass_one(*pair(linked("gpu:0", "gpu:1", nodes="ab", unencrypted_nccl=True), "NCCL"), 0)


def test_a_card_that_refuses_handles_falls_back_and_says_why(cuda, linked, monkeypatch):
    monkeypatch.delenv("STAND_IN_PEERS_ARE_THREADS")
    workers = linked("gpu:0", "gpu:0")
    assert workers[0][1].link.name.startswith("pinned memory and shared memory (no CUDA IPC: cuda")
    pass_one(workers[0][1], workers[1][0], 0)


@pytest.fixture
def outlives_faults(stand_in, linked, monkeypatch):
    """Trains a pipeline of threads over the probe's links, after steps that fail midway."""

    def check(devices, moments, **settings):
        expected, backends = unsplit_history(), []

        def route(a, b):
            return NCCL if len({devices[a], devices[b]} - {"cpu"}) == 2 else Route()

        def connect(watches):
            workers = linked(*devices, watches=watches)
            backends.extend(next(iter(ends.values())).backend for ends in workers)
            return [{peer: end.link for peer, end in ends.items()} for ends in workers]

        monkeypatch.setattr(inprocess, "connect_threads", connect)
        monkeypatch.setattr(inprocess, "open_backend", lambda device: backends.pop(0))
        monkeypatch.setattr(inprocess, "StagedLink", lambda link, backend: link)
        pretend(monkeypatch, Network(route, True))
        layer, advance = language_model(), Watch.advance
        with training(layer, **settings) as pipeline:
            for moment in moments:
                countdown = itertools.count(moment, -1)

                def fail_at_last(*arguments, countdown=countdown):
                    return 1 / next(countdown) and advance(*arguments)

                with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
                    patch.setattr(Watch, "advance", fail_at_last)
                    pipeline.train_step(*text())
            np.testing.assert_allclose(history(layer, pipeline), expected, rtol=1e-8, atol=1e-10)

    return check


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_pipeline_over_every_kind_of_link_outlives_a_fault_at_any_moment(
    outlives_faults, schedule
):
    devices = ["gpu:0", "gpu:1", "cpu", "gpu:0"]
    kinds = [device[:3] for device in devices]
    outlives_faults(devices, range(3, 80, 19), device=kinds, microbatches=4, schedule=schedule)


@pytest.mark.parametrize(
    ("cards", "settings"),
    [
        ("01", {"tensor_parallel": 2}),
        pytest.param(
            "0123", {"tensor_parallel": 2, "replicas": 2, "shard_optimizer": True}, marks=LONG
        ),
        pytest.param("012345", {"tensor_parallel": 3, "stages": 2}, marks=LONG),
        pytest.param("011", {"tensor_parallel": 3}, marks=LONG),  # by a ring
    ],
)
def test_shards_outlive_a_fault_at_any_moment(outlives_faults, stand_in, cards, settings):
    devices = [f"gpu:{card}" for card in cards]
    moments = range(5, 9 * len(cards), 13)
    outlives_faults(devices, moments, device="gpu", microbatches=2, **{"stages": 1} | settings)
    assert any("tree" in one._routes for one in stand_in.communicators) == (cards != "011")


@pytest.mark.slow
@pytest.mark.long
def test_nccl_scatters_and_gathers_large_tensors_in_place(outlives_faults, monkeypatch):
    monkeypatch.setattr("distrt.scheduler.lowering.buckets._ALONE_BYTES", 600)  # only the table
    settings = {"stages": 1, "replicas": 3, "shard_optimizer": True}
    outlives_faults(["gpu:0", "gpu:1", "gpu:2"], [9], device="gpu", **settings)


@pytest.mark.parametrize(
    ("cards", "schedule", "largest_group"),
    [("0123", "1f1b", 4), ("012345", "zero_bubble_v", 3), ("0120", "gpipe", 2)],
)
def test_replicas_with_tied_weights_sum_by_nccl_where_no_two_share_a_card(
    outlives_faults, stand_in, monkeypatch, cards, schedule, largest_group
):
    monkeypatch.setattr("distrt.executable._NCCL_BUCKET_BYTES", 600)
    settings = {"workers": 2, "replicas": len(cards) // 2, "microbatches": 2, "schedule": schedule}
    outlives_faults([f"gpu:{card}" for card in cards], range(7, 60, 17), device="gpu", **settings)
    summing = [one for one in stand_in.communicators if "tree" in one._routes]
    assert max(one._size for one in summing) == largest_group
