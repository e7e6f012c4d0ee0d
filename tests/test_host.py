"""The limits are read from made-up /proc and /sys files, laid out as Linux lays them out."""

import os

import pytest

from distrt import host
from distrt.kernels.cpu.backend import CpuBackend

MACHINE = 64, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
V2 = "30 25 0:26 / {0} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = """37 36 0:33 /docker/a {0}/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct
40 36 0:36 /docker/a {0}/memory ro - cgroup cgroup rw,memory"""
CASES = {
    "no cgroups": ("", "", {}, MACHINE),
    "no limits": ("0::/", V2, {"cpu.max": "max 100000", "memory.max": "max"}, MACHINE),
    "v2": ("0::/", V2, {"cpu.max": "250000 100000", "memory.max": 4096}, (2, 4096)),
    "part of a core": ("0::/", V2, {"cpu.max": "50000 100000", "memory.high": 512}, (1, 512)),
    "v2, nested": (
        "0::/pod/job",
        V2,
        {
            "pod/job/cpu.max": "300000 100000",
            "pod/cpu.max": "800000 100000",
            "pod/job/memory.max": "max",
            "pod/memory.max": 8192,
            "other/memory.max": 1,
        },
        (3, 8192),
    ),
    "v1, nested in a container": (
        "4:memory:/docker/a/job\n1:cpu,cpuacct:/docker/a/job",
        V1,
        {
            "cpu,cpuacct/job/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/cpu.cfs_period_us": 50000,
            "memory/job/memory.limit_in_bytes": 1024,
            "memory/memory.limit_in_bytes": 9223372036854771712,
        },
        (4, 1024),
    ),
}


def lay_out(tmp_path, monkeypatch, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "_PROCESS", tmp_path)


@pytest.mark.parametrize(("groups", "mounts", "limits", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_holds(tmp_path, monkeypatch, groups, mounts, limits, expected):
    files = {"cgroup": groups, "mountinfo": mounts.format(tmp_path), **limits}
    lay_out(tmp_path, monkeypatch, files if groups else {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (host.usable_cores(), CpuBackend().describe()[1]) == expected


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        (
            "0::/",
            V2,
            {
                "memory.max": 9000,
                "memory.current": 8000,
                "memory.stat": "file 5000\nshmem 2000\nactive_file 1000\ninactive_file 2000",
            },
        ),
        (
            "4:memory:/docker/a",
            V1,
            {
                "memory/memory.limit_in_bytes": 9000,
                "memory/memory.usage_in_bytes": 8000,
                "memory/memory.stat": "active_file 1\ntotal_active_file 3000",
            },
        ),
    ],
)
def test_cached_files_count_as_free_memory_and_shared_memory_does_not(
    tmp_path, monkeypatch, groups, mounts, files
):
    lay_out(
        tmp_path, monkeypatch, {"cgroup": groups, "mountinfo": mounts.format(tmp_path), **files}
    )
    assert host.available_memory() == 4000


@pytest.mark.parametrize(("kind", "expected"), [("tmpfs", True), ("ext4", False)])
def test_a_tmpfs_is_known_to_be_memory(tmp_path, monkeypatch, kind, expected):
    device = tmp_path.stat().st_dev
    mount = f"31 25 {os.major(device)}:{os.minor(device)} / /tmp rw shared:5 - {kind} none rw"
    lay_out(tmp_path, monkeypatch, {"mountinfo": f"30 25 999:9 / /run rw - tmpfs none rw\n{mount}"})
    monkeypatch.setattr(host, "_file_system", host._file_system.__wrapped__)
    assert host.is_in_memory(str(tmp_path)) is expected
