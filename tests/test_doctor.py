"""The doctor with no cluster. tests/integration/ray/test_tls_cluster.py gives it one."""

import itertools
import socket
from collections import Counter

import pytest
from click.testing import CliRunner

from distrt.cli import main
from distrt.doctor import checkup, cluster, findings, links, machine
from distrt.doctor.findings import Finding
from support.processes import environment_in

GIB = 1 << 30
CARD = {"name": "H100", "memory": 80 * GIB, "used": 0}
EXTRA = {"cupy-cuda13x": "14.3", "nvidia-nccl-cu13": "2.30", "nvmath-python": "1.1"}
HEALTHY = {
    "python": "3.11.7",
    "libraries": {"numpy": "2.4.0", "numba": "0.68"},
    "packages": EXTRA,
    "cuda": "13.0",
    "cards": [CARD] * 2,
    "driver": "580.1",
    "driver_fault": None,
    "memory": 64 * GIB,
    "available": 32 * GIB,
}


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """On a machine with no `nvidia-smi`, where no Ray has ever run."""
    monkeypatch.delenv("RAY_USE_TLS", raising=False)
    variables = environment_in(tmp_path) | {"PATH": str(tmp_path)}
    return lambda *arguments: CliRunner(env=variables).invoke(main, ["doctor", *arguments])


@pytest.fixture
def closed_address():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


def nvidia_smi(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize("is_stale", [False, True])
def test_no_cluster_and_no_gpu_are_no_fault(
    doctor, tmp_path, monkeypatch, closed_address, is_stale
):
    monkeypatch.delattr(checkup, "_from_a_child")  # so that nothing is started
    if is_stale:
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray" / "ray_current_cluster").write_text(closed_address)
    result = doctor()
    assert result.exit_code == 0
    assert "no GPU" in result.output
    assert "No Ray cluster is running" in result.output
    assert (f"at {closed_address}, is gone" in result.output) == is_stale


def test_nvidias_tools_with_no_card_are_no_fault(doctor, tmp_path):
    nvidia_smi(tmp_path, "echo No devices were found; exit 6")
    result = doctor()
    assert (result.exit_code, "No devices were found" in result.output) == (0, True)


def test_a_gpu_without_cupy_is_a_fault(doctor, tmp_path, monkeypatch):
    nvidia_smi(
        tmp_path, "echo 'Card, large, 81920, 4, 580.1'; echo 'Card, large, 81920, [N/A], 580.1'"
    )
    monkeypatch.setattr(machine, "_packages", dict)
    result = doctor()
    assert result.exit_code == 1
    assert "2 x Card, large (80.0 GiB)" in result.output
    assert "NVIDIA driver 580.1" in result.output
    assert "To mend\n  this machine: there is a GPU, but no CuPy" in result.output


@pytest.mark.slow
def test_a_head_that_never_answers_is_given_up(doctor):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        result = doctor("--address", f"127.0.0.1:{mute.getsockname()[1]}", "--timeout", "0.5")
    assert result.exit_code == 1
    assert "did not answer within 0.5 s" in result.output


def judged(gpus=2, **changes):
    """What is said of a node, and the GPUs that would be tried there, or None for no trial."""
    said, total = [], {"GPU": gpus}

    def run():
        said.append(
            (yield from cluster._judged("id", "n", HEALTHY | changes, HEALTHY, total, total))
        )

    text = "\n".join(one.text if isinstance(one, Finding) else one for one in run())
    return text, said[0] and said[0].gpus


@pytest.mark.parametrize(
    ("changes", "advice", "gpus"),
    [
        ({"libraries": {"numpy": "1.26"}}, "pip install numpy==2.4.0", None),
        ({"libraries": {"numba": None}}, "numba is missing there", None),
        (
            {"packages": EXTRA | {"nvidia-nccl-cu12": "2.2"}},
            "nvidia-nccl-cu12, nvidia-nccl-cu13 clash",
            0,
        ),
        ({"packages": EXTRA | {"cupy": "14"}}, "clash", 0),
        ({"packages": {}, "cuda": "12.4"}, "no CuPy. Install distrt[gpu-cuda12]", 0),
        ({"packages": {"cupy-cuda13x": "14.3"}}, "nvmath-python is missing", 0),
        ({"cuda": "12.4"}, "needs a newer NVIDIA driver", 0),
        ({"cards": [], "cuda": None}, "no NVIDIA driver", 0),
        ({"gpus": 0}, "--num-gpus", 0),
        ({"cards": [CARD, CARD | {"used": GIB}]}, "its GPUs are not tried", 0),
        ({"available": 4 * GIB}, "little free memory", None),
    ],
)
def test_a_nodes_trouble_is_named_and_no_trial_runs_into_it(changes, advice, gpus):
    text, tried = judged(**changes)
    assert (advice in text, tried) == (True, gpus)


def test_a_healthy_node_has_its_gpus_tried():
    assert judged(libraries={"numpy": "2.1.0"}) == ("", 2)


def test_a_link_that_fell_back_gets_the_cure_for_its_reason():
    link = "tcp with TLS (no NCCL: it cannot encrypt, and unencrypted_nccl is not set)"
    assert "set unencrypted_nccl=True" in links.fallback_of("a and b", link).text
    assert links.fallback_of("a and b", "NCCL") is None


@pytest.mark.parametrize("count", [1, 2, 4, 5, 1000])
def test_trials_grow_with_the_nodes_and_never_share_one(count):
    hosts = [links.Host(str(number), str(number), 0) for number in range(count)]
    trials = links.trials_for(hosts)
    rounds = list(links.in_rounds(trials))
    assert Counter(itertools.chain(*rounds)) == Counter(trials)
    assert len(trials) <= count + 3
    assert {guest.host for trial in trials[: count // 2 + 1] for guest in trial} == set(hosts)
    for some in rounds:
        used = [host for trial in some for host in {guest.host for guest in trial}]
        assert len(used) == len(set(used))


def test_nodes_with_the_same_trouble_share_a_line():
    lines = findings.grouped((f"n{number}", "ab"[number == 7]) for number in range(100))
    assert list(lines) == ["n0, n1, n2, n3, n4, n5 and 93 more: a", "n7: b"]
