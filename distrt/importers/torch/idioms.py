"""Common code that `torch.export` stumbles on, and what it is replaced by while exporting."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.utils import parametrize

from distrt.importers.torch.checks import keeping_checks
from distrt.importers.torch.experts import grouping_experts

# The name and the position of the hint without which these compare their mask with a causal one.
_CAUSAL_HINTS = {
    torch.nn.TransformerEncoder: ("is_causal", 3),
    torch.nn.TransformerDecoder: ("tgt_is_causal", 6),
}


@contextlib.contextmanager
def exportable(module: Any) -> Iterator[None]:
    """No replacement changes a result."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(grouping_experts(module))
        stack.enter_context(mock.patch.object(parametrize, "_maybe_set", _set_unless_same))
        for part in module.modules():
            if hint := _CAUSAL_HINTS.get(type(part)):
                hook = functools.partial(_read_the_mask, *hint)
                stack.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
        with keeping_checks(), _Calls():
            yield


def _set_unless_same(tensor: Any, source: Any, set_data: Any = parametrize._maybe_set) -> None:
    """peft adds a parametrization to experts during each call, which sets a weight to itself."""
    if source is not tensor:
        set_data(tensor, source)


def _read_the_mask(name: str, position: int, module: Any, args: Any, kwargs: Any) -> Any:
    is_open = len(args) <= position and kwargs.get(name) is None
    return args, (kwargs | {name: False} if is_open else kwargs)


def _are_scalars(items: Any) -> bool:
    is_filled = isinstance(items, list | tuple) and len(items) > 0
    return is_filled and all(torch.is_tensor(one) and not one.ndim for one in items)


class _Calls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._draw = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # which the exporter loses track of
            return args[0].detach()
        if func is torch.tensor and args and _are_scalars(args[0]):  # whose elements it would read
            return torch.stack(args[0]).detach().to((kwargs or {}).get("dtype"))
        # transformers' models branch on `torch.rand([]) < 0` when LayerDrop is off.
        compares = getattr(func, "__name__", "") in ("lt", "__lt__") and len(args) == 2
        if compares and args[0] is self._draw and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.ndim == 0:
            self._draw = result
        return result
