"""Two Ray nodes that run with TLS."""

import pytest
import ray

from support import wire_taps
from support.certificates import Authority
from support.two_nodes import two_nodes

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
        assert pipeline._session.rpc.cluster.links == {(0, 1): "tcp with TLS"}
        assert len(relay.recordings) == 4  # the link and the far worker's channel, each way
        assert sum(map(len, relay.recordings)) > 2 * wire_taps.X.nbytes
        assert wire_taps.seen_by(relay) == set()
