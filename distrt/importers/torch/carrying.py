"""Run a module for the exporter so that the graph holds all that the module does.

By itself the exporter records only which operators compute the outputs.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from distrt.importers.torch.backward import Backwards
from distrt.importers.torch.checkpoints import Checkpoints
from distrt.importers.torch.functions import applying_functions
from distrt.importers.torch.gradient_hooks import GradientHooks
from distrt.importers.torch.substitution import Intercepting, substituted
from distrt.importers.torch.twin import Twin, state_of_module
from distrt.importers.torch.writes import Assignments, keeping_inputs


def run_carrying(
    twin: Twin,
    run: Callable[[Mapping[str, Any]], list[Any]],
    inputs: Mapping[str, Any],
    excuse: str,
) -> list[Any]:
    """What `run(inputs)` gets from the module, and then results that nobody needs.

    `excuse` is for `Backwards`.
    """
    label, state = type(twin.module).__name__, state_of_module(twin.module)
    backwards, checkpoints = Backwards(state, excuse), Checkpoints(list(state.values()))
    hooked = {name: (state[name], hooks) for name, hooks in twin.hooks.items()}
    assignments, anchors = Assignments(twin.module), list[Any]()
    with (  # a call of a torch function passes these from the last to the first
        _keeping_blocks(anchors),
        GradientHooks(label, backwards, hooked).honoured(),
        assignments.noted(),
        keeping_inputs(inputs),
        checkpoints.watching(),
        applying_functions(backwards, {CheckpointFunction: checkpoints.run}),
        twin.standing_in(twin.module),
    ):
        outputs = [substituted(one) if torch.is_tensor(one) else one for one in run(inputs)]
    return [*assignments.commit(outputs), *anchors]


@contextlib.contextmanager
def _keeping_blocks(anchors: list[Any]) -> Iterator[None]:
    """The exporter drops a `no_grad` or `autocast` block, with all that it writes, unless one of
    its results is used afterwards. So each makes one more, which is to be returned.
    """
    leave = torch.autocast.__exit__

    def intercept(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch._C._set_grad_enabled and not torch.is_grad_enabled():
            anchors.append(torch.zeros(()))
        return function(*args, **kwargs)

    def leave_anchored(block: Any, *exception: Any) -> Any:
        anchors.append(torch.zeros(()))
        return leave(block, *exception)

    with (
        Intercepting(intercept) as mode,
        mode.replacing(torch.autocast, "__exit__", leave_anchored),
    ):
        yield
