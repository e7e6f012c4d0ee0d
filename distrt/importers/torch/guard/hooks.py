"""Gradient hooks are Python that runs in the backward pass, and workers run no torch."""

from collections.abc import Iterator
from typing import Any

import torch

from distrt.errors import ProgramError
from distrt.importers.torch.guard.lines import definition


def refusal(label: str, hook: Any, place: str) -> ProgramError:
    return ProgramError(
        f"{label} has the gradient hook {definition(hook)} {place}, which distrt cannot run. "
        "Remove it before the import. To change a gradient, use a torch.autograd.Function in "
        "forward. To keep some weights fixed, mask them there, as torch.nn.utils.prune does"
    )


def refuse_hooks(module: Any) -> None:
    for hook, place in _hooks(module):
        # torch wraps some hooks in an object of its own.
        raise refusal(type(module).__name__, getattr(hook, "hook", hook), place)


def _hooks(module: Any) -> Iterator[tuple[Any, str]]:
    for name, parameter in module.named_parameters():
        for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
            yield from ((hook, f"on the parameter {name}") for hook in (hooks or {}).values())
    for path, part in module.named_modules():
        for hooks in (part._backward_hooks, part._backward_pre_hooks):
            yield from ((hook, f"on {path or 'itself'}") for hook in hooks.values())
    everywhere = torch.nn.modules.module
    for hooks in (everywhere._global_backward_hooks, everywhere._global_backward_pre_hooks):
        yield from ((hook, "on every module") for hook in hooks.values())
