"""The settings of a pipeline, from keywords or from a YAML file."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

from distrt.errors import ConfigError, suggestion
from distrt.schedule import Schedule

_MAX_FILE_BYTES = 1 << 20
_MAX_WORKERS = 1024
_STAGES_PER_WORKER = {"gpipe": 1, "1f1b": 1, "zero_bubble": 1, "interleaved": 2, "zero_bubble_v": 2}

Auto: TypeAlias = Literal["auto"]
Parser: TypeAlias = Callable[[Any], Any]
"""Gives a value in its one proper form, or raises ValueError with what was expected."""


def _whole(value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise ValueError("a whole number")
    if not least <= float(value) <= most:
        raise ValueError(
            f"a whole number from {least}" + (f" to {most}" if most < math.inf else "")
        )
    return int(value)  # type: ignore[call-overload, no-any-return]


def _positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError("a number above 0")
    return float(value)


def _choice(*names: str) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in names:
            raise ValueError(" or ".join(map(repr, names)))
        return value.strip().lower()

    return parse


def _either(*parsers: Parser) -> Parser:
    def parse(value: Any) -> Any:
        expected = []
        for parser in parsers:
            try:
                return parser(value)
            except ValueError as error:
                expected.append(str(error))
        raise ValueError(", or ".join(expected))

    return parse


def _list_of(parser: Parser, description: str) -> Parser:
    def parse(value: Any) -> tuple[Any, ...]:
        try:
            if isinstance(value, Sequence) and not isinstance(value, str):
                return tuple(map(parser, value))
        except ValueError:
            pass
        raise ValueError(description)

    return parse


def _per_worker(parser: Parser) -> Parser:
    return _either(parser, _list_of(parser, "a list with one of those for each worker"))


def _optional(parser: Parser) -> Parser:
    return lambda value: None if value is None else parser(value)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text")
    return value.strip()


def _cluster(value: Any) -> str:
    address = _text(value)
    return address.lower() if address.lower() in ("inprocess", "auto", "local") else address


def _resources(value: Any) -> Mapping[str, float]:
    if not isinstance(value, Mapping):
        raise ValueError("a mapping such as {'GPU': 0.5}")
    standard = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
    amounts = {standard.get(_text(k).lower(), str(k)): _positive(v) for k, v in value.items()}
    if amounts.get("GPU", 0) > 1:
        raise ValueError("at most 1 GPU for a worker")
    return amounts


def _size(value: Any) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b", str(value).strip().lower()[:64])
    if isinstance(value, str) and found:
        power = " kmgt".index(found[2] or " ")
        value = round(float(found[1]) * (1024 if found[3] else 1000) ** power)
    try:
        return _whole(value)
    except ValueError:
        raise ValueError("a number of bytes, or a size such as '2GiB' or '500MB'") from None


def _flag(value: Any) -> bool:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if not isinstance(value, bool | str) or str(value).strip().lower() not in words:
        raise ValueError("true or false")
    return words[str(value).strip().lower()]


def _schedule(value: Any) -> str | Schedule:
    if isinstance(value, Schedule | list):  # the latter is how YAML holds one
        return value if isinstance(value, Schedule) else Schedule(value)
    name = value.replace("-", "_") if isinstance(value, str) else value
    return str(_choice("auto", *_STAGES_PER_WORKER)(name))


def _location(value: Any) -> str:
    return _text(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _parse_yaml(text: bytes | str) -> Any:
    from ruamel.yaml import YAML  # YAML 1.2, in which 1e-3 is a number
    from ruamel.yaml.error import YAMLError

    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError, TypeError) as error:
        raise ConfigError(f"expected YAML: {error}") from None


_AUTO = _choice("auto")
_COUNT = _either(lambda value: _whole(value, 1, _MAX_WORKERS), _AUTO)
_PARSERS: Mapping[str, Parser] = MappingProxyType(
    {
        "stages": _COUNT,
        "workers": _COUNT,
        "cuts": _optional(
            _list_of(_either(_whole, _text), "a list of layer paths or operation indices from 1")
        ),
        "microbatches": _either(_whole, _AUTO),
        "schedule": _schedule,
        "replicas": _COUNT,
        "memory_limit": _optional(_per_worker(_size)),
        "recompute": _either(
            _flag, _list_of(_flag, "a list with one of those for each stage"), _AUTO
        ),
        "device": _either(_per_worker(_choice("cpu", "gpu")), _AUTO),
        "threads": _either(_per_worker(_whole), _AUTO),
        "cluster": _optional(_cluster),
        "resources": _optional(_per_worker(_resources)),
        "placement": _choice("pack", "spread"),
        "precision": _optional(_choice("bfloat16", "float16")),
        "clip_norm": _optional(_positive),
        "seed": lambda value: _whole(value, 0),
        "batch_coupling": _choice("refuse", "per_microbatch"),
        "checkpoint_dir": _optional(_location),
        "checkpoint_every": _whole,
        "max_failures": _either(lambda value: _whole(value, 0), _AUTO),
        "timeout": _positive,
    }
)


@dataclass(frozen=True, init=False)
class Config:
    """Settings, checked when they are made. The guide explains each."""

    stages: int | Auto = "auto"
    workers: int | Auto = "auto"
    cuts: tuple[int | str, ...] | None = None
    microbatches: int | Auto = "auto"
    schedule: str | Schedule = "auto"
    replicas: int | Auto = 1
    memory_limit: int | tuple[int, ...] | None = None
    recompute: bool | Auto | tuple[bool, ...] = "auto"
    device: str | tuple[str, ...] = "auto"
    threads: int | Auto | tuple[int, ...] = "auto"
    cluster: str | None = None
    resources: Mapping[str, float] | tuple[Mapping[str, float], ...] | None = None
    placement: str = "pack"
    precision: str | None = None
    clip_norm: float | None = None
    seed: int = 0
    batch_coupling: str = "refuse"
    checkpoint_dir: str | None = None
    checkpoint_every: int = 100
    max_failures: int | Auto = "auto"
    timeout: float = 300.0

    def __init__(self, /, **settings: Any) -> None:
        for name, value in settings.items():
            if name not in _PARSERS:
                raise ConfigError(f"there is no setting {name!r}; {suggestion(name, _PARSERS, 20)}")
            try:
                object.__setattr__(self, name, _PARSERS[name](value))
            except ValueError as error:
                shown = repr(value)[:200] if isinstance(value, str | int | float) else None
                got = shown or ("nothing" if value is None else f"a {type(value).__name__}")
                raise ConfigError(f"{name}: expected {error}; got {got}") from None
        self._check_counts()
        if "checkpoint_every" in settings and self.checkpoint_dir is None:
            raise ConfigError("checkpoint_every: expected a checkpoint_dir to go with it")

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Config:
        """Read a file that maps settings to values. Their letter case does not matter."""
        try:
            with Path(path).open("rb") as file:
                text = file.read(_MAX_FILE_BYTES + 1)
            if len(text) > _MAX_FILE_BYTES:
                raise ConfigError("the file is over the limit of 1 MiB")
            document = _parse_yaml(text)
            if not isinstance(document, dict | None):
                raise ConfigError("expected lines of the form `setting: value`")
            settings = {str(k).lower().replace("-", "_"): v for k, v in (document or {}).items()}
            if len(settings) < len(document or {}):
                raise ConfigError("a setting is given twice, in different spellings")
            return cls(**settings)
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path}: {error}") from None

    def replace(self, /, **settings: Any) -> Config:
        """A copy in which `settings` override these."""
        return Config(**{**vars(self), **settings})

    def _replace_from_text(self, settings: Mapping[str, str]) -> Config:
        """As `replace`, with each value written in YAML. A list needs no brackets."""
        values = {name: _parse_yaml(f"[{text}]") for name, text in settings.items()}
        values = {name: one[0] if len(one) == 1 else one for name, one in values.items()}
        if not isinstance(values.get("cuts"), list | None):
            values["cuts"] = [values["cuts"]]
        return self.replace(**values)

    def to_yaml(self, path: str | os.PathLike[str]) -> None:
        """Write the settings that were given."""
        from ruamel.yaml import YAML

        def plain(value: Any) -> Any:
            if isinstance(value, Schedule | tuple):
                return list(map(plain, value.orders if isinstance(value, Schedule) else value))
            return str(value) if isinstance(value, str) else value

        YAML(typ="safe", pure=True).dump({k: plain(v) for k, v in vars(self).items()}, Path(path))

    @property
    def _stage_count(self) -> int | None:
        return next(iter(self._stage_counts().values()), None)

    @property
    def _worker_count(self) -> int | None:
        """Of one replica, if the settings say."""
        stages, each = self._stage_count, _STAGES_PER_WORKER.get(self.schedule, 1)  # type: ignore[arg-type]
        return next(iter(self._worker_counts().values()), stages and max(1, stages // each))

    def _stage_counts(self) -> dict[str, int]:
        counts = {} if self.stages == "auto" else {"stages": self.stages}
        if self.cuts is not None:
            counts["cuts"] = len(self.cuts) + 1
        if isinstance(self.recompute, tuple):
            counts["recompute"] = len(self.recompute)
        if isinstance(self.schedule, Schedule):
            counts["schedule"] = len(self.schedule.owners)
        return counts

    def _worker_counts(self) -> dict[str, int]:
        counts = {} if self.workers == "auto" else {"workers": self.workers}
        for name in ("device", "threads", "resources", "memory_limit"):
            if isinstance(value := getattr(self, name), tuple):
                counts[name] = len(value)
        if isinstance(self.schedule, Schedule):
            counts["schedule"] = len(self.schedule.orders)
        return counts

    def _check_counts(self) -> None:
        for noun, counts in (("stages", self._stage_counts()), ("workers", self._worker_counts())):
            if len(set(counts.values())) > 1 or 0 in counts.values():
                listed = ", ".join(f"{name} gives {count}" for name, count in counts.items())
                raise ConfigError(f"expected one number of {noun}, from 1, but {listed}")
        stages, workers = self._stage_count, self._worker_count
        if isinstance(self.schedule, Schedule):
            if self.microbatches not in ("auto", count := self.schedule.microbatches):
                raise ConfigError(f"microbatches: expected the schedule's {count}")
        elif stages and workers:
            each = [1, 2] if self.schedule == "auto" else [_STAGES_PER_WORKER[self.schedule]]
            if stages / workers not in each:
                raise ConfigError(
                    f"the schedule {self.schedule!r} gives each worker "
                    f"{' or '.join(map(str, each))} stages, "
                    f"which does not make {stages} on {workers} workers"
                )
