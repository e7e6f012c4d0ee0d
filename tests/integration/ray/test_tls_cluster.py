"""Two Ray nodes that run with TLS."""

import re

import pytest
import ray
from click.testing import CliRunner

from distrt.cli import main
from distrt.doctor.cluster import _surveys
from distrt.driver.cluster.ray_session import ray_session
from support import wire_taps
from support.certificates import Authority
from support.nodes import two_nodes
from support.processes import eventually

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in Authority(tmp_path_factory.mktemp("tls")).issue().items():
                patch.setenv(name, value)
            ray._config.initialize("")  # Ray reads its variables only when it is told to
            with two_nodes() as cluster:
                yield cluster
    finally:
        ray._config.initialize("")


def test_no_array_shows_on_the_wire(nodes, monkeypatch):
    """test_two_nodes.py finds these same arrays where Ray has no TLS."""
    with wire_taps.relayed_pipeline(monkeypatch) as (relay, pipeline):
        assert pipeline._session.rpc.cluster.network.route(0, 1).name == "tcp with TLS"
        assert len(relay.recordings) == 4  # the link and the far worker's channel, each way
        assert sum(map(len, relay.recordings)) > 2 * wire_taps.X.nbytes
        assert wire_taps.seen_by(relay) == set()


def test_the_doctor_examines_a_full_cluster(nodes):
    others = ray.util.placement_group([{"CPU": 2}] * 2)
    eventually(lambda: others.wait(1) and not ray.available_resources().get("CPU"))
    try:
        arguments = ["doctor", "--address", nodes.address, "--trials", "1", "--timeout", "120"]
        result = CliRunner().invoke(main, arguments)
    finally:
        ray.util.remove_placement_group(others)
    assert result.exit_code == 0, result.output
    assert "2 nodes, with TLS" in result.output
    assert result.output.count("free are 0 of 2 CPUs") == 2
    assert re.search(r"cpu: tcp with TLS, [\d.]+ [KMG]iB/s", result.output)
    assert "not encrypted" not in result.output


def test_the_doctor_says_why_a_node_gives_no_survey(nodes):
    gone = ray.NodeID.from_random().hex()
    with ray_session(None, 60) as connection:
        assert _surveys(connection, [gone], 60)[gone].startswith("it cannot run a task")
