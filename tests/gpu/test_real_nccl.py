"""NVIDIA's NCCL between processes, on however few cards.

NCCL refuses two ranks on one card only if their host ids are equal, so each process gets its own.
The data then goes through sockets. That shows NCCL's ordering and aborts, and not its speed.
"""

import os
import runpy
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from distrt.driver.cluster.ray_session import ray_session
from distrt.errors import IndexRangeError
from distrt.kernels.cuda.backend import device_count
from distrt.scheduler.schedules import SCHEDULES
from distrt.workers.transport import nccl, nccl_team, probe
from distrt.workers.transport.mesh import Address, Listener
from distrt.workers.watch import Watch
from distrt.workers.worker import open_backend
from support.gpu_models import VOCABULARY, history, language_model, text, training, unsplit_history
from support.links import End, NcclContract, together
from support.remote import Process

SECONDS = 120
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "multi_gpu.py")
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(SECONDS)]


@pytest.fixture(scope="module")
def separate_hosts(hardware, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    (folder / "sitecustomize.py").write_text(
        "import os\n\nos.environ['NCCL_HOSTID'] = str(os.getpid())\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


class TestLink(NcclContract):
    @pytest.fixture
    def ends(self, separate_hosts):
        def listen():
            nccl_team.PIECE_BYTES = 2**20 + 8
            nccl.use_interface_of("127.0.0.1")
            return Listener("node", "127.0.0.1", False)

        def connect(index, door, addresses):
            backend, watch = open_backend(f"gpu:{index % device_count()}"), Watch()
            chooser = probe.Probe(index, "node", backend, 60)
            links = door.connect(index, addresses, b"secret", watch, 60, chooser.link)
            return End(links[1 - index], watch, backend)

        def kill():
            for process in processes:
                process.kill()

        processes = together(Process, Process)
        limit = threading.Timer(SECONDS / 2, kill)  # which frees the threads of a test that hangs
        limit.start()
        try:
            doors = [process.call(listen) for process in processes]
            addresses = [Address("node", door.address.local, None) for door in doors]
            ends = together(
                *(partial(processes[n].call, connect, n, doors[n], addresses) for n in (0, 1))
            )
            assert [end.link.name for end in ends] == ["NCCL", "NCCL"]
            yield ends
        finally:
            limit.cancel()
            kill()


@pytest.fixture(scope="module")
def cluster(separate_hosts):
    with ray_session("local", timeout=60):
        yield


def assert_linked_by_nccl(pipeline):
    assert pipeline._session.rpc.cluster.network.route(0, 1).name == "NCCL"


@pytest.mark.ray
@pytest.mark.parametrize(
    "settings",
    [
        *({"stages": 3, "microbatches": 4, "schedule": schedule} for schedule in SCHEDULES),
        {"stages": 1, "replicas": 3},
        {"stages": 2, "replicas": 2, "microbatches": 2},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_training_gives_what_the_cpu_does_even_after_a_failed_step(cluster, settings):
    layer, (tokens, labels) = language_model(), text()
    with training(layer, cluster=None, device="gpu", **settings) as pipeline:
        assert_linked_by_nccl(pipeline)
        with pytest.raises(IndexRangeError, match="labels"):
            pipeline.train_step(tokens, labels + VOCABULARY)
        assert_allclose(history(layer, pipeline), unsplit_history(), rtol=1e-8, atol=1e-10)


@pytest.mark.ray
def test_a_peer_that_is_killed_while_others_wait_for_it_costs_no_step(cluster):
    def losses(pipeline, seeds):
        return [pipeline.train_step(*text(seed)).loss for seed in seeds]

    with training(language_model(), device="cpu", stages=1, microbatches=1) as pipeline:
        expected = losses(pipeline, range(4))
    settings = {"cluster": None, "device": "gpu", "stages": 3, "microbatches": 3}
    with training(language_model(), **settings) as pipeline:
        before, middle = losses(pipeline, range(2)), pipeline.workers[1].pid
        os.kill(middle, signal.SIGSTOP)
        threading.Timer(1, os.kill, [middle, signal.SIGKILL]).start()
        assert_allclose(before + losses(pipeline, range(2, 4)), expected, rtol=1e-8)
        assert pipeline.workers[1].pid != middle
        assert_linked_by_nccl(pipeline)


@pytest.mark.ray
def test_the_example_runs_on_three_workers(cluster, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--stages", "3"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("ran on gpu") == 3
    assert "all gradients match" in printed
