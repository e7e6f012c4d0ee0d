"""Let a module's code hold one tensor while torch's functions get another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary


class Intercepting(TorchFunctionMode):  # type: ignore[misc]
    """`intercept(function, args, kwargs)` takes the place of each call of a torch function."""

    def __init__(self, intercept: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._intercept = intercept

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as it is for the branches of `torch.cond`
            return func(*args, **(kwargs or {}))
        return self._intercept(func, args, kwargs or {})

    @contextlib.contextmanager
    def replacing(self, owner: Any, name: str, replacement: Any) -> Iterator[None]:
        """Patch a method for the module's own code: not for other threads, nor inside operators."""
        original = next(vars(one)[name] for one in owner.__mro__ if name in vars(one))
        is_classmethod = isinstance(replacement, classmethod)

        def chosen(first: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = self in torch.overrides._get_current_function_mode_stack()
            place = (None, first) if is_classmethod else (first, type(first))
            return (replacement if is_ours else original).__get__(*place)(*args, **kwargs)

        with mock.patch.object(owner, name, classmethod(chosen) if is_classmethod else chosen):
            yield


def substituting(replace: Callable[[Any], Any]) -> Intercepting:
    """Within this, every torch function gets `replace(tensor)` for each of its tensors."""

    def replaced(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return replace(value)
        return type(value)(map(replaced, value)) if type(value) in (list, tuple) else value

    def intercept(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*replaced(args), **{name: replaced(one) for name, one in kwargs.items()})

    return Intercepting(intercept)


def substituted(tensor: Any) -> Any:
    """What a torch function would get for this tensor."""
    if has_torch_function_unary(tensor) and torch._C._is_torch_function_mode_enabled():
        return handle_torch_function(substituted, (tensor,), tensor)
    return tensor


def gradient_request(function: Any, args: Any, kwargs: dict[str, Any]) -> bool | None:
    """What this call sets `requires_grad` of its first argument to, if it sets that."""
    asks = function in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)
    return all([*args[1:], *kwargs.values()]) if asks else None


def storage_of(tensor: Any) -> Any:
    """One object for all the tensors that share memory."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor
