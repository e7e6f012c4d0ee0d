"""What each setting may be, in the forms in which people write it."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from distrt.errors import ConfigError, PlanError, suggestion
from distrt.schedule import Schedule

_MAX_WORKERS = 1024
STAGES_PER_WORKER = {"gpipe": 1, "1f1b": 1, "zero_bubble": 1, "interleaved": 2, "zero_bubble_v": 2}

Parser: TypeAlias = Callable[[Any], Any]
"""Gives a value in its one proper form, or raises ValueError with what was expected."""


def _whole(value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise ValueError("a whole number")
    whole: int = int(value)  # type: ignore[call-overload]
    if not least <= whole <= most:
        raise ValueError(
            f"a whole number from {least}" + (f" to {most}" if most < math.inf else "")
        )
    return whole


def _positive(value: Any) -> float:
    with contextlib.suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0:
            return float(value)
    raise ValueError("a number above 0")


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
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b", str(value).strip().lower()[:64])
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
    if isinstance(value, Schedule):
        return value
    if isinstance(value, list):  # which is how YAML holds one
        try:
            return Schedule(value)
        except PlanError:
            raise ValueError("a name, or (phase, stage, microbatch)s for each worker") from None
    name = value.replace("-", "_") if isinstance(value, str) else value
    return str(_choice("auto", *STAGES_PER_WORKER)(name))


def _location(value: Any) -> str:
    return _text(os.fspath(value) if isinstance(value, os.PathLike) else value)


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


def parse_setting(name: str, value: Any) -> Any:
    if name not in _PARSERS:
        raise ConfigError(f"there is no setting {name!r}; {suggestion(name, _PARSERS, 20)}")
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        shown = repr(value)[:200] if isinstance(value, str | int | float) else None
        got = shown or ("nothing" if value is None else f"a {type(value).__name__}")
        raise ConfigError(f"{name}: expected {error}; got {got}") from None
