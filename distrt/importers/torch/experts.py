"""Bring mixtures of experts to the exporter as grouped products, whose sizes are all static."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def grouping_experts(module: Any) -> Iterator[None]:
    """transformers' experts can run as a loop or as a grouped product, with the same result."""
    with contextlib.ExitStack() as stack:
        for part in module.modules():
            # These attributes come from the decorator that gives a module the choice.
            is_experts = all(
                hasattr(part, name) for name in ("has_gate", "is_transposed", "config")
            )
            if is_experts and part.config._experts_implementation in (None, "eager"):
                choose = functools.partial(setattr, part.config, "_experts_implementation_internal")
                stack.callback(choose, part.config._experts_implementation)
                choose("grouped_mm")
        with _AnyFloat():
            yield


class _AnyFloat(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """torch runs a grouped product of any float type, but exports only one of bfloat16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._grouped_mm:
            func = _grouped_mm
        return func(*args, **(kwargs or {}))


def _grouped_mm(
    input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    is_by_rows = (input.ndim, mat2.ndim) == (2, 3) and offs is not None and bias is None
    if is_by_rows and out_dtype in (None, input.dtype):
        return grouped_operator()(input, mat2, offs)
    return torch._grouped_mm(input, mat2, offs, bias, out_dtype)


@functools.cache
def grouped_operator() -> Any:
    operator = torch.library.custom_op(
        "distrt::grouped_mm",
        lambda x, mat2, offs: torch._grouped_mm(x, mat2, offs),
        mutates_args=(),
        schema="(Tensor x, Tensor mat2, Tensor offs) -> Tensor",
    )
    operator.register_fake(lambda x, mat2, offs: x.new_empty(x.shape[0], mat2.shape[2]))
    return operator
