"""Costs measured on the workers, once for each distinct op and link, and cached on disk."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrt.driver.chunks import chunks
from distrt.driver.dispatch import Dispatcher
from distrt.folders import cache_home
from distrt.ir.strides import View
from distrt.ir.types import FLOAT32, TensorType
from distrt.opset.linalg import MatMul
from distrt.plan import Probe
from distrt.scheduler.cost import Cost, Costs, Device, Speeds

_FORMAT = 7  # of the cache, and of the kernels whose speed it records
_MOST_ENTRIES = 20_000
_BATCH_BYTES, _LARGEST_PROBE = 1 << 26, 1 << 29
_LONGEST_PROBE_SECONDS = 0.5
# Users' kernels must see real data only, and a loop's cost depends on its data.
_UNMEASURED = ("distrt.opset.custom", "distrt.opset.native", "distrt.ops.")
_YARDSTICK = Probe(
    MatMul(),
    ((FLOAT32, View.dense((256, 512))), (FLOAT32, View.dense((512, 512)))),
    (TensorType((256, 512), FLOAT32),),
    accumulate=False,
)


class MeasuredCosts(Costs):
    """What has not been measured is estimated, and scaled as the measured ops suggest."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.is_measured = True
        self.may_measure = True
        self._dispatcher, self._cluster = dispatcher, dispatcher.cluster
        self._tables: dict[Path, dict[str, Any]] = {}
        self._speeds: dict[Device, Speeds] = {}
        self._scales: dict[Path, float] = {}

    def speeds(self, device: Device) -> Speeds:
        if device not in self._speeds:
            table, links = self._table(device), self._cluster.links
            kinds = {f"link {links[a, b]}": (a, b) for a, b in sorted(links) if b == a + 1}
            if "memory" not in table or not table.keys() >= kinds.keys():
                table["memory"] = statistics.mean(self._on_peers(device, "time_memory"))
                for kind, (a, b) in kinds.items():
                    commands = {a: ("time_link", b), b: ("time_link", a)}
                    table[kind] = self._dispatcher.call(commands)[a]
                self._store(device)
            link = min((table[kind] for kind in kinds), default=table["memory"])
            self._speeds[device] = (
                super().speeds(device)._replace(memory=table["memory"], link=link)
            )
        return self._speeds[device]

    def of(self, device: Device, probes: Sequence[Probe]) -> list[Cost]:
        table, estimates = self._table(device), super().of(device, probes)
        keys = list(map(_key, probes))
        missing = {
            key: probe
            for key, probe, estimate in zip(keys, probes, estimates, strict=True)
            if key not in table
            and estimate.seconds < _LONGEST_PROBE_SECONDS
            and _bytes(probe) < min(_LARGEST_PROBE, device.memory / 4)
            and not type(probe.op).__module__.startswith(_UNMEASURED)
        }
        if missing and self.may_measure:
            limit = min(_BATCH_BYTES, device.memory / 4)
            for batch in chunks(missing, lambda key: _bytes(missing[key]), limit):
                found = self._at_usual_pace(device, [missing[key] for key in batch])
                table.update(zip(batch, found, strict=True))
            self._store(device)
        known = [
            (table[k][0], e.seconds) for k, e in zip(keys, estimates, strict=True) if table.get(k)
        ]
        path = _path(device)
        if known and (self.may_measure or path not in self._scales):
            self._scales[path] = sum(pair[0] for pair in known) / sum(pair[1] for pair in known)
        scale = self._scales.get(path, 1.0)
        return [
            Cost(table[key][0], int(table[key][1])) if table.get(key) else Cost(one.seconds * scale)
            for key, one in zip(keys, estimates, strict=True)
        ]

    def _at_usual_pace(self, device: Device, probes: Sequence[Probe]) -> list[Cost | None]:
        """A shared core may run at half speed for a while, which would count against whichever
        plan was being timed then. So times are scaled by that of a yardstick among them.
        """
        alone = replace(device, threads=1)  # on several, the yardstick would be mostly latency
        if device.kind != "cpu" or (device != alone and not self._cluster.cores):
            return self._timed(device, probes)
        table = self._table(alone)
        if "pace" not in table:
            table["pace"] = _median_seconds(self._timed(alone, [_YARDSTICK] * 5))
            self._store(alone)
        if device == alone:
            half = len(probes) // 2
            mixed = [_YARDSTICK, *probes[:half], _YARDSTICK, *probes[half:], _YARDSTICK]
            found = self._timed(device, mixed)
            paces = [found.pop(at) for at in (0, half, -1)]
        else:
            paces = self._timed(alone, [_YARDSTICK] * 2)
            found = self._timed(device, probes)
            paces += self._timed(alone, [_YARDSTICK] * 2)
        scale = table["pace"] / _median_seconds(paces)
        return [one and one._replace(seconds=one.seconds * scale) for one in found]

    def _timed(self, device: Device, probes: Sequence[Probe]) -> list[Cost | None]:
        """Workers wait for one another, so the slowest counts."""
        by_probe = zip(*self._on_peers(device, "time_ops", probes), strict=True)
        return [
            None if None in found else Cost(*map(max, zip(*found, strict=True)))
            for found in by_probe
        ]

    def _on_peers(self, device: Device, *command: Any) -> list[Any]:
        """Equal workers measure together, since they will compete for memory when they work."""
        cluster = self._cluster
        peers = [
            worker
            for worker, other in enumerate(cluster.devices)
            if other.hardware == device.hardware
            and (cluster.cores or other.threads == device.threads)
        ]
        threads = device.threads if cluster.cores else None
        peers = peers[: max(1, cluster.cores // device.threads)] if cluster.cores else peers
        return list(self._dispatcher.call(dict.fromkeys(peers, (*command, threads))).values())

    def _table(self, device: Device) -> dict[str, Any]:
        if (path := _path(device)) not in self._tables:
            self._tables[path] = {}
            with contextlib.suppress(OSError, ValueError, TypeError):  # it is only a cache
                self._tables[path] = dict(json.loads(path.read_bytes()))
        return self._tables[path]

    def _store(self, device: Device) -> None:
        path, newest = _path(device), list(self._table(device).items())[-_MOST_ENTRIES:]
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
                draft.write(json.dumps(newest))
            os.replace(draft.name, path)


def _median_seconds(costs: Sequence[Cost | None]) -> float:
    return statistics.median([cost.seconds for cost in costs if cost] or [1.0])


def cache_folder() -> Path:
    return cache_home() / "distrt" / "costs"


def _path(device: Device) -> Path:
    return cache_folder() / f"{_digest((_FORMAT, device.hardware, device.threads))}.json"


def _key(probe: Probe) -> str:
    operands = [(dtype.str, view.shape, view.strides) for dtype, view in probe.operands]
    return _digest((probe.op, operands, probe.accumulate))


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=10).hexdigest()


def _bytes(probe: Probe) -> int:
    operands = (TensorType(view.shape, dtype) for dtype, view in probe.operands)
    return sum(kind.nbytes for kind in (*operands, *probe.results))
