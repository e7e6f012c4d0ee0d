"""Operators of distrt's own, which carry into an exported graph what autograd alone knew.

Their meanings are in `converters/gradients.py`. They run only on the exporter's fake tensors.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

SEEDS = "distrt.seeds_for"  # with which each backward pass begins

_SCHEMAS = {
    "seeds_for": "(Tensor[] values) -> Tensor[]",
    "with_gradients": (
        "(Tensor[] values, Tensor[] seeds, Tensor[] sources, Tensor[] gradients) -> Tensor[]"
    ),
    "without_gradients": "(Tensor[] values, Tensor[] sources, str why) -> Tensor[]",
    "gate_gradients": "(Tensor[] values, Tensor[] conditions) -> Tensor[]",
}


@functools.cache
def markers() -> Any:
    for name, schema in _SCHEMAS.items():
        operator = torch.library.custom_op(
            f"distrt::{name}", _alike, mutates_args=(), schema=schema
        )
        operator.register_fake(_alike)
    return torch.ops.distrt


def _alike(values: Sequence[Any], *others: Any) -> list[Any]:
    return [torch.empty_like(value) for value in values]


def takes_gradient(value: Any) -> bool:
    """By its dtype alone, since which weights and inputs are trained is settled at each call."""
    return bool(torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()))
