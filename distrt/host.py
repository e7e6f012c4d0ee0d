"""The cores and memory that this process may use, which in a container are not the machine's."""

import functools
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


def available_memory() -> int:
    """What may still be taken, in bytes. Cached files count as free, since they can be dropped."""
    import psutil

    sizes = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        if limits := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            counts = dict(map(str.split, _read(group / "memory.stat").splitlines()))
            names = ("active_file", "inactive_file")
            cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)
            sizes.append(min(limits) - used + cached)
    return max(0, min(sizes))


def is_in_memory(folder: str) -> bool:
    """Whether its files take memory and not a disk, as on a tmpfs."""
    try:
        return _file_system(os.stat(folder).st_dev) in ("tmpfs", "ramfs")
    except OSError:
        return False


@functools.cache
def _file_system(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split(" ") for line in _read(_PROCESS / "mountinfo").splitlines())
    return next((fields[-3] for fields in mounts if fields[2] == number), "")


def own_memory() -> int:
    """The bytes that this process holds, without the files that it has mapped."""
    import psutil

    held = psutil.Process().memory_info()
    return int(held.rss - getattr(held, "shared", 0))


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
