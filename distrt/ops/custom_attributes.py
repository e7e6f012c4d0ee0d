"""Check the values that a call gives to the attributes of a custom op."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from distrt.errors import ArgumentError, suggestion
from distrt.opset.attribute_types import ACCEPTED
from distrt.opset.custom import OpMetaInfo


def checked(info: OpMetaInfo, given: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """The `given` attributes as plain values of their declared types, with tuples for lists."""
    if info.attrs is None:
        _require_signature(info, given)
    else:
        for name in given.keys() - info.attrs.keys():
            hint = suggestion(name, info.attrs)
            raise ArgumentError(f"{info.name}: unknown attribute {name!r}; {hint}")
        if missing := [name for name in info.attrs if name not in given]:
            raise ArgumentError(f"{info.name}: expected a value for the attributes {missing}")
    types = info.attrs or {}
    return tuple(
        (name, _plain(value, types.get(name, ""), f"{info.name}: expected the attribute {name!r}"))
        for name, value in sorted(given.items())
    )


def _require_signature(info: OpMetaInfo, given: Mapping[str, Any]) -> None:
    assert callable(info.kernel_fn)  # a library declares its attributes
    try:
        inspect.signature(info.kernel_fn).bind(*info.inputs, **given)
    except TypeError as error:
        raise ArgumentError(f"{info.name}: expected the kernel's attributes: {error}") from None
    except ValueError:
        if given:
            raise ArgumentError(f"{info.name}: expected attributes declared by attrs()") from None


def _plain(value: Any, kind: str, complaint: str) -> Any:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple) and (not kind or kind.endswith("[]")):
        return tuple(_plain(item, kind.removesuffix("[]"), complaint) for item in value)
    if not kind and isinstance(value, int | float | str | None):
        return value
    if not isinstance(value, ACCEPTED.get(kind, ())):
        expected = kind or "a number, a string or a list of them"
        raise ArgumentError(f"{complaint} to be {expected}, got {value!r}")
    return ACCEPTED[kind][0](value)
