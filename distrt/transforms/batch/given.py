"""The setting `batch_axis`, applied to the inputs of one program."""

from collections.abc import Mapping, Sequence

from distrt.errors import ConfigError
from distrt.ir.program import Value, public_name


def named_axes(inputs: Sequence[Value], axes: Mapping[str, int | None]) -> dict[Value, int | None]:
    """Those of `inputs` that `axes` names. A call need not have them all."""
    named = {value: axes[name] for value in inputs if (name := public_name(value.name)) in axes}
    for value, axis in named.items():
        if axis is not None and not has_axis(value, axis):
            raise ConfigError(
                f"batch_axis: {public_name(value.name)!r} is {value.type}, which has no axis "
                f"{axis}. Give one of its axes, or None if it goes whole to each micro-batch."
            )
    return {v: None if axis is None else axis % v.type.ndim for v, axis in named.items()}


def having_axis(inputs: Sequence[Value], axis: int) -> dict[Value, int]:
    """Those of `inputs` that have `axis`, with that counted from the front."""
    found = {value: axis % value.type.ndim for value in inputs if has_axis(value, axis)}
    if not found and any(value.type.ndim for value in inputs):
        listed = ", ".join(f"{public_name(value.name)} is {value.type}" for value in inputs[:12])
        raise ConfigError(f"batch_axis: no input has an axis {axis}; {listed}")
    return found


def has_axis(value: Value, axis: int) -> bool:
    return -value.type.ndim <= axis < value.type.ndim


def unequal_lengths(axes: Mapping[Value, int]) -> ConfigError:
    listed = ", ".join(
        f"{public_name(value.name)!r} has {value.type.shape[axis]} on axis {axis}"
        for value, axis in axes.items()
    )
    return ConfigError(f"batch_axis: expected the same number of rows in each, but {listed}")
