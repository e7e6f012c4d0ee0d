"""Run a module for the exporter so that the graph holds all that the module does.

By itself the exporter records only which operators compute the outputs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from distrt.importers.torch.backward import Backwards
from distrt.importers.torch.checkpoints import Checkpoints
from distrt.importers.torch.functions import applying_functions
from distrt.importers.torch.gradient_hooks import GradientHooks
from distrt.importers.torch.substitution import substituted
from distrt.importers.torch.twin import Twin, state_of_module
from distrt.importers.torch.writes import Assignments, keeping_inputs


def run_carrying(
    twin: Twin,
    run: Callable[[Mapping[str, Any]], list[Any]],
    inputs: Mapping[str, Any],
    excuse: str,
) -> list[Any]:
    """`run(inputs)`, which calls the module. `excuse` is for `Backwards`."""
    label, state = type(twin.module).__name__, state_of_module(twin.module)
    backwards, checkpoints = Backwards(state, excuse), Checkpoints(list(state.values()))
    hooked = {name: (state[name], hooks) for name, hooks in twin.hooks.items()}
    assignments = Assignments(twin.module)
    with (  # a call of a torch function passes these from the last to the first
        GradientHooks(label, backwards, hooked).honoured(),
        assignments.noted(),
        keeping_inputs(inputs),
        checkpoints.watching(),
        applying_functions(backwards, {CheckpointFunction: checkpoints.run}),
        twin.standing_in(twin.module),
    ):
        outputs = [substituted(one) if torch.is_tensor(one) else one for one in run(inputs)]
    return assignments.commit(outputs)
