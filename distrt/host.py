"""The cores and memory that this process may use, which in a container are not the machine's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """A quota is rounded down, since a thread that is throttled holds up all the others."""
    has_affinity = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(max(1, quota // period))
    return min(counts)


def usable_memory() -> int:
    """In bytes."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _control_groups("memory"):
        sizes += _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(sizes)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those around it, whose limits hold too."""
    paths = {}  # by controller; version 2 has one path for all, under an empty name
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, names, path = line.split(":", 2)
        paths.update(dict.fromkeys(names.split(","), PurePosixPath(path)))
    for line in _read(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, folder, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            own = paths.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
            # A container may see only its own part of the tree.
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, one) for one in (inner, *inner.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Those in the files that exist. "max" and -1, which mean no limit, are left out."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdigit()]


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
