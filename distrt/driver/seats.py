"""Decide how many workers there are, and the device, threads and resources of each."""

import importlib.util
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distrt.config import Config
from distrt.errors import ConfigError

_MOST_CPU_STAGES = 4  # unless the user asks: more stages need more micro-batches to stay busy


@dataclass(frozen=True)
class Seat:
    device: str  # "cpu" or "gpu"
    threads: int
    resources: Mapping[str, float]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def per_worker(setting: Any, count: int) -> list[Any]:
    return list(setting) if isinstance(setting, tuple) else [setting] * count


def assign_seats(config: Config, cpus: int, gpus: int, is_private: bool) -> list[Seat]:
    """A private cluster is ours alone: its cores are shared out, and may be oversubscribed."""
    asked = per_worker(config.resources or {}, 1)
    prefers_gpu = gpus > 0 and (not is_private or has_cupy())
    if config.device == "gpu" or (config.device == "auto" and prefers_gpu):
        count = config.worker_count or max(1, gpus)
    else:
        cores = config.threads if isinstance(config.threads, int) else asked[0].get("CPU", 1)
        count = config.worker_count or max(1, min(int(cpus // cores), _MOST_CPU_STAGES))
    resources = per_worker(config.resources or {}, count)
    names_gpus = any("GPU" in one for one in resources)
    devices = [
        ("gpu" if "GPU" in one or (prefers_gpu and not names_gpus) else "cpu")
        if device == "auto"
        else device
        for device, one in zip(per_worker(config.device, count), resources, strict=True)
    ]
    stages_per_gpu = math.ceil(devices.count("gpu") / gpus) if gpus else 1
    seats = []
    for device, threads, one in zip(
        devices, per_worker(config.threads, count), resources, strict=True
    ):
        if device == "cpu" and "GPU" in one:
            raise ConfigError("resources: a worker whose device is 'cpu' cannot use a GPU")
        if threads == "auto":
            fair_share = cpus // count if is_private and device == "cpu" else 1
            threads = max(1, int(one.get("CPU", fair_share)))
        defaults = {"CPU": 0.001 if is_private else threads}
        if device == "gpu":
            defaults["GPU"] = math.floor(1e4 / stages_per_gpu) / 1e4  # Ray's finest grain
        seats.append(Seat(device, threads, {**defaults, **one}))
    return seats
