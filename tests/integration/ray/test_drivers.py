"""Whole programs, each with a Ray of its own."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from distrt.errors import ClusterError
from support.models import mlp
from support.processes import (
    DRIVER,
    environment_in,
    eventually,
    free_port,
    in_namespace,
    is_running,
    short_home,
    started,
)

pytestmark = pytest.mark.ray

RUN_DRIVER = shlex.join([sys.executable, str(DRIVER)])


@pytest.fixture
def home():
    with short_home() as folder:
        yield folder


def test_a_private_cluster_listens_on_loopback_and_contacts_nobody(home):
    script = f"HOME={home} {RUN_DRIVER} '{{}}' listeners; grep ^Ip: /proc/net/snmp"
    seen, names, counts = in_namespace(script, cwd=home).splitlines()
    assert dict(zip(names.split(), counts.split(), strict=True))["OutNoRoutes"] == "0"
    assert set(json.loads(seen)["listeners"]) <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}
    assert json.loads(seen)["changed"] == []
    assert not (home / ".ray").exists()


@pytest.mark.parametrize(
    "ending", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_nothing_outlives_the_driver(home, ending):
    command = [sys.executable, DRIVER, "{}", "forever"]
    shared_before = set(Path("/dev/shm").glob("*distrt*"))
    with started(command, stdout=subprocess.PIPE, env=environment_in(home)) as driver:
        pids = json.loads(driver.stdout.readline())["pids"]
        driver.send_signal(ending)
        driver.wait(60)
        eventually(lambda: not any(map(is_running, pids)), 30)
    assert set(Path("/dev/shm").glob("*distrt*")) == shared_before
    assert ending == signal.SIGKILL or not list(home.glob("distrt*"))


def test_nobody_at_the_address_is_a_prompt_error():
    with pytest.raises(ClusterError, match=r"cannot join the Ray cluster at 127.0.0.1"):
        mlp().pipeline(cluster=f"127.0.0.1:{free_port()}")


@pytest.mark.slow
def test_two_nodes_in_separate_networks(home):
    environment = environment_in(home)
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    script = f"""
        unshare -n sleep 600 & other=$!
        until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do :; done
        ip link add name near type veth peer name far netns $other
        ip address add 10.77.0.1/30 dev near; ip link set near up
        nsenter -t $other -n sh -ec 'ip link set lo up; ip address add 10.77.0.2/30 dev far
            ip link set far up'
        ray start --head --node-ip-address=10.77.0.1 --num-cpus=1 --include-dashboard=false >&2
        nsenter -t $other -n ray start --address=10.77.0.1:6379 --node-ip-address=10.77.0.2 \\
            --num-cpus=1 >&2
        {RUN_DRIVER} '{{"cluster": "10.77.0.1:6379"}}'
    """
    seen = json.loads(in_namespace(script, env=environment, cwd=home).splitlines()[-1])
    assert seen["nodes"] == 2
    assert "linked by tcp" in seen["plan"]
