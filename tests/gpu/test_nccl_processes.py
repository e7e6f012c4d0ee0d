"""NCCL between processes, on however few cards: NVIDIA's on hardware, and the stand-in's on one.

NCCL refuses two ranks on one card only if their host ids are equal, so each process gets its own.
The data then goes through sockets. That shows NCCL's ordering and aborts, and not its speed.
"""

import os
import runpy
import signal
import sys
import threading
from functools import partial
from itertools import combinations
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from distrt.driver.cluster.ray_session import ray_session
from distrt.errors import IndexRangeError
from distrt.executable import Means, Peers
from distrt.kernels.cuda.backend import device_count
from distrt.scheduler.schedules import SCHEDULES
from distrt.workers.transport import nccl, nccl_team, probe
from distrt.workers.transport.mesh import Address, Listener
from distrt.workers.watch import Watch
from distrt.workers.worker import open_backend
from support.gpu_models import VOCABULARY, history, language_model, text, training, unsplit_history
from support.group_ops import check_member
from support.groups import GroupContract, nccl_member
from support.links import End, NcclContract, together
from support.remote import Process

SECONDS = 120
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "multi_gpu.py")
MORE_SETTINGS = [
    {"stages": 2, "replicas": 2, "microbatches": 2},
    {"stages": 1, "tensor_parallel": 3, "microbatches": 2},
    {"stages": 2, "tensor_parallel": 2, "microbatches": 2},
    {"stages": 1, "tensor_parallel": 2, "replicas": 2, "shard_optimizer": True},
    {"stages": 1, "replicas": 3, "shard_optimizer": True},
    *({"workers": 3, "microbatches": 6, "schedule": schedule} for schedule in SCHEDULES),
]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS)]


@pytest.fixture(scope="module")
def separate_hosts(cuda_environment, tmp_path_factory):
    """Says whether the cards are real."""
    folder = tmp_path_factory.mktemp("hosts")
    (folder / "sitecustomize.py").write_text(
        "import os\n\nos.environ['NCCL_HOSTID'] = str(os.getpid())\n"
    )
    one_card = {"CUDA_VISIBLE_DEVICES": "2", "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (cuda_environment and cuda_environment | one_card).items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield not cuda_environment


@pytest.fixture(scope="module")
def processes(separate_hosts):
    """Tests share these, and start them again if they are missing."""
    running = []
    yield running
    kill(running)


def kill(processes):
    while processes:
        processes.pop().kill()


@pytest.fixture
def linked(processes, separate_hosts):
    """`linked(count)[a].get(b)` is process a's end of its link to b."""
    made = []

    def listen():
        if not separate_hosts:
            from support import stand_in

            stand_in.install()  # a spawned process has this one's `sys.path`
        nccl_team.PIECE_BYTES = 2**20 + 8
        nccl.use_interface_of("127.0.0.1")
        return Listener("node", "127.0.0.1", False)

    def connect(index, door, addresses):
        backend, watch = open_backend(f"gpu:{index % device_count()}"), Watch()
        chooser = probe.Probe(index, "node", backend, 60)
        links = door.connect(index, addresses, b"secret", watch, 60, chooser.link)
        assert {link.name for link in links.values()} == {"NCCL"}
        return {peer: End(link, watch, backend) for peer, link in links.items()}

    def make(count):
        doors = [process.call(listen) for process in processes[:count]]
        addresses = [Address("node", door.address.local, None, None) for door in doors]
        calls = (partial(processes[n].call, connect, n, doors[n], addresses) for n in range(count))
        made.extend(together(*calls))
        return made

    processes[:] = processes or together(Process, Process, Process)
    limit = threading.Timer(SECONDS / 2, kill, [processes])  # which frees a test that hangs
    limit.start()
    yield make
    for process, ends in zip(processes, made, strict=False):
        process.call(lambda ends: [end.link.close() for end in ends.values()], ends)
    limit.cancel()


@pytest.mark.rehearsal
class TestLink(NcclContract):
    @pytest.fixture
    def ends(self, linked):
        first, second = linked(2)
        return [first.get(1), second.get(0)]


class TestGroup(GroupContract):
    @pytest.fixture
    def members(self, linked, processes):
        ends = linked(3)
        return [processes[n].call(nccl_member, n, (0, 1, 2), ends[n]) for n in range(3)]


@pytest.mark.rehearsal
def test_the_ops_of_a_pass_agree_with_numpy(linked, processes):
    ends, peers = linked(3), Peers((2, 1, 0), Means.NCCL)
    together(*(partial(processes[n].call, check_member, n, ends[n], peers) for n in range(3)))


@pytest.fixture(scope="module")
def cluster(separate_hosts, processes):
    kill(processes)  # they hold memory on the card
    with ray_session("local", timeout=60):
        yield


def assert_linked_by_nccl(pipeline):
    network, workers = pipeline._session.rpc.cluster.network, range(len(pipeline.workers))
    assert {network.route(*pair).name for pair in combinations(workers, 2)} == {"NCCL"}


@pytest.mark.ray
@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 1, "replicas": 3},
        *(pytest.param(settings, marks=pytest.mark.rehearsal) for settings in MORE_SETTINGS),
    ],
    ids=lambda settings: "-".join(f"{name}={value}" for name, value in settings.items()),
)
def test_training_gives_what_the_cpu_does_even_after_a_failed_step(cluster, settings):
    layer, (tokens, labels) = language_model(), text()
    with training(layer, cluster=None, device="gpu", **settings) as pipeline:
        assert_linked_by_nccl(pipeline)
        with pytest.raises(IndexRangeError, match="labels"):
            pipeline.train_step(tokens, labels + VOCABULARY)
        assert_allclose(history(layer, pipeline), unsplit_history(), rtol=1e-8, atol=1e-10)


@pytest.mark.ray
@pytest.mark.parametrize(
    "mesh",
    [{"stages": 3}, pytest.param({"stages": 1, "tensor_parallel": 3}, marks=pytest.mark.rehearsal)],
    ids=["stages", "shards"],
)
def test_a_peer_that_is_killed_while_others_wait_for_it_costs_no_step(cluster, mesh):
    def losses(pipeline, seeds):
        return [pipeline.train_step(*text(seed)).loss for seed in seeds]

    with training(language_model(), device="cpu", stages=1, microbatches=1) as pipeline:
        expected = losses(pipeline, range(4))
    settings = {"cluster": None, "device": "gpu", "microbatches": 3, **mesh}
    with training(language_model(), **settings) as pipeline:
        before, middle = losses(pipeline, range(2)), pipeline.workers[1].pid
        os.kill(middle, signal.SIGSTOP)
        threading.Timer(1, os.kill, [middle, signal.SIGKILL]).start()
        assert_allclose(before + losses(pipeline, range(2, 4)), expected, rtol=1e-8)
        assert pipeline.workers[1].pid != middle
        assert_linked_by_nccl(pipeline)


@pytest.mark.ray
@pytest.mark.rehearsal
def test_the_example_runs_on_three_workers(cluster, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--stages", "3"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("ran on gpu") == 3
    assert "all gradients match" in printed
