"""The ops that workers run together inside a pass."""

import pytest

from distrt.executable import Means
from distrt.kernels.cpu.backend import CpuBackend
from distrt.workers.watch import Watch
from support.group_ops import check_group_ops
from support.links import End, connect, doorways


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
