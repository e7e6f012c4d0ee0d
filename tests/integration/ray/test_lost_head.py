"""Ray would end each of these drivers, which here is brought forward from a minute."""

import sys
from pathlib import Path

import pytest

from support.processes import (
    DRIVER,
    environment_in,
    eventually,
    free_port,
    output_of,
    short_home,
    started,
)

pytestmark = pytest.mark.ray

# Each time that it disconnects, Ray would spend up to 15 s on reports to its dead processes.
SHORT_REPORTS = {
    "RAY_task_events_shutdown_flush_timeout_ms": "200",
    "OTEL_EXPORTER_OTLP_METRICS_TIMEOUT": "200ms",
}


def play(scenes, environment, limit=4):
    path = f"{environment.get('PYTHONPATH', '')}:{Path(__file__).parents[2]}".lstrip(":")
    environment |= {"PYTHONPATH": path, "RAY_gcs_rpc_server_reconnect_timeout_s": str(limit)}
    environment |= SHORT_REPORTS
    command = [sys.executable, DRIVER.with_name("bereaved.py"), *scenes]
    played = output_of(command, env=environment, start_new_session=True, timeout=280).splitlines()
    assert [line for line in played if line in scenes] == scenes


@pytest.mark.parametrize(
    "scenes",
    [
        "the_weights_outlive_the_head",
        pytest.param(
            "gcs_in_a_step gcs_in_a_restart raylet_between_steps",
            marks=[pytest.mark.slow, pytest.mark.long],
        ),
    ],
)
def test_a_driver_outlives_each_private_cluster_that_it_starts(scenes):
    with short_home() as home:
        play(scenes.split(), environment_in(home))
        assert not list(home.glob("distrt*"))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("scene", "victims", "limit"),
    [("joined_head", "gcs_server raylet", 4), ("users_own_connection", "gcs_server", 12)],
)
def test_a_driver_outlives_the_head_that_it_joined(scene, victims, limit):
    with short_home() as home:
        environment, port, log = environment_in(home), free_port(), home / "head.log"
        command = ["ray", "start", "--head", "--block", "--num-cpus=2", f"--port={port}"]
        command += ["--include-dashboard=false", "--dashboard-agent-listen-port=0"]
        command += [f"--ray-client-server-port={free_port()}", "--no-monitor"]
        environment["PYTHONUNBUFFERED"] = "1"
        with log.open("w") as file, started(command, env=environment, stdout=file) as head:
            eventually(lambda: "Ray runtime started" in log.read_text())
            told = {"HEAD": f"127.0.0.1:{port}", "HEAD_PID": str(head.pid), "VICTIMS": victims}
            play([scene], environment | told, limit)
