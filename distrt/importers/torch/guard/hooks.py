"""The gradient hooks that no export can hold, since workers run no torch."""

from collections.abc import Iterator
from typing import Any

import torch

from distrt.importers.torch.gradient_hooks import refusal


def refuse_hooks(module: Any) -> None:
    for hook, place in _hooks(module):
        # torch wraps some hooks in an object of its own.
        raise refusal(type(module).__name__, getattr(hook, "hook", hook), place)


def _hooks(module: Any) -> Iterator[tuple[Any, str]]:
    for name, parameter in module.named_parameters():
        hooks = parameter._post_accumulate_grad_hooks or {}
        yield from ((hook, f"on the parameter {name}") for hook in hooks.values())
    for path, part in module.named_modules():
        if not part._is_full_backward_hook:
            yield from ((hook, f"on {path or 'itself'}") for hook in part._backward_hooks.values())
    everywhere = torch.nn.modules.module
    for hooks in (everywhere._global_backward_hooks, everywhere._global_backward_pre_hooks):
        yield from ((hook, "on every module") for hook in hooks.values())
