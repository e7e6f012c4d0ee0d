"""Actors on GPUs. Without hardware Ray is told of two, and the actors import the stand-in."""

import os
import runpy
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray
from numpy.testing import assert_allclose

from distrt.driver.cluster.ray_session import ray_session
from distrt.errors import IndexRangeError
from support.gpu_models import VOCABULARY, history, language_model, text, training, unsplit_history
from support.models import assert_same

pytestmark = pytest.mark.ray

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "multi_gpu.py")


@pytest.fixture(scope="module")
def cards(cuda_environment):
    """Starts the module's cluster, and gives the names of its GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cuda_environment.items():
            patch.setenv(name, value)
        with ray_session("local", timeout=60):
            count, visible = int(ray.cluster_resources()["GPU"]), os.getenv("CUDA_VISIBLE_DEVICES")
            yield [f"gpu:{card}" for card in (visible.split(",") if visible else range(count))]


def assert_best_links(pipeline):
    devices, plan = [worker.device for worker in pipeline.workers], pipeline.plan(*text())
    for first in range(len(devices) - 1):
        pair = devices[first : first + 2]
        kind = "pinned memory" if "cpu" in pair else "CUDA IPC" if len(set(pair)) == 1 else "NCCL"
        assert f"workers {first} and {first + 1} are linked by {kind}" in str(plan)


def assert_recovers_and_matches_the_cpu(layer, pipeline):
    tokens, labels = text()
    with pytest.raises(IndexRangeError, match="labels"):
        pipeline.train_step(tokens, labels + VOCABULARY)
    assert_allclose(history(layer, pipeline), unsplit_history(), rtol=1e-8, atol=1e-10)


def test_two_stages_get_a_card_each_or_share_one_and_survive_a_death(cards):
    layer = language_model()
    with training(layer, cluster=None, device="gpu", stages=2, microbatches=3) as pipeline:
        # The stand-in's cards are 2 and 3, and it refuses any device but an actor's own 0.
        devices = {worker.device for worker in pipeline.workers}
        assert (len(devices), devices - set(cards)) == (min(2, len(cards)), set())
        assert_best_links(pipeline)
        assert_recovers_and_matches_the_cpu(layer, pipeline)
        weights, step = layer.state_dict(), pipeline.step
        os.kill(pipeline.workers[1].pid, signal.SIGKILL)
        pipeline.forward_backward(*text())
        assert_same(layer.state_dict(), weights, 0)
        assert pipeline.train_step(*text()).step == step + 1


@pytest.mark.slow
def test_four_stages_share_the_cards_evenly(cards):
    layer = language_model()
    with training(layer, cluster=None, device="gpu", stages=4, microbatches=4) as pipeline:
        sharing = Counter(worker.device for worker in pipeline.workers)
        assert max(sharing.values()) == -(-4 // len(cards))
        assert_best_links(pipeline)
        assert_recovers_and_matches_the_cpu(layer, pipeline)


@pytest.mark.slow
def test_a_stage_that_fails_midway_leaves_no_transfer_behind(cards):
    """A CPU stage raises at once, so the GPUs before it are aborted while they wait."""
    layer, resources = language_model(), [{"GPU": 1 if cards[1:] else 0.5}] * 2 + [{}]
    with training(layer, cluster=None, resources=resources, microbatches=3) as pipeline:
        assert [worker.device == "cpu" for worker in pipeline.workers] == [False, False, True]
        assert_best_links(pipeline)
        assert_recovers_and_matches_the_cpu(layer, pipeline)


def test_the_example_uses_every_card(cards, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE])
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    assert [printed.count(f"ran on {card} ") for card in cards] == [1] * len(cards)
    assert "all gradients match" in printed


def test_without_a_gpu_the_example_says_what_is_missing(cards, monkeypatch):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 2})
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(sys, "argv", [EXAMPLE])
    with pytest.raises(SystemExit, match=r"needs CuPy.*distrt\[gpu\]"):
        runpy.run_path(EXAMPLE, run_name="__main__")
