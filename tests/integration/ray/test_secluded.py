"""A cluster that needs namespaces of its own. The assertions are in support/secluded.py."""

import shlex
import sys

import pytest

from support.processes import DRIVER, ROOT, in_namespace

pytestmark = [pytest.mark.ray, pytest.mark.slow]

PLAY = shlex.join([sys.executable, str(DRIVER.with_name("secluded.py"))])
MEMINFO = "MemTotal: 16000000 kB\nMemFree: 12000000 kB\nMemAvailable: 12000000 kB\n" + "".join(
    f"{name}: 0 kB\n" for name in ("Buffers", "Cached", "Shmem", "Active", "Inactive", "Slab")
)


@pytest.mark.long
def test_serve_replicas_answer_and_a_worker_that_ray_kills_for_memory_is_replaced(
    tmp_path, monkeypatch
):
    pytest.importorskip("fastapi", reason="needs ray[serve]")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    (path := tmp_path / "meminfo").write_text(MEMINFO)
    played = in_namespace(f"mount --bind {path} /proc/meminfo; {PLAY} {path}").splitlines()
    assert {"memory", "serve"} <= set(played)
