"""Choose a module's modes through its own `train`, which may do more than set flags."""

import contextlib
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

from distrt.errors import ProgramError
from distrt.importers.torch.guard.state import undone
from distrt.importers.torch.lines import current_line
from distrt.importers.torch.substitution import Intercepting, gradient_request
from distrt.importers.torch.twin import state_of_module
from distrt.importers.torch.writes import refusing_writes
from distrt.ir.modes import Modes


@dataclass(frozen=True)
class Setting:
    """What the calls of `train` have done."""

    changes: frozenset[tuple[str, str]] = frozenset()  # to Python state, such as the flags
    frozen: frozenset[str] = frozenset()  # parameters


@contextlib.contextmanager
def in_modes(module: Any, modes: Modes, frozen: Set[str]) -> Iterator[Setting]:
    """`frozen` are the parameters that were so at the import. All is undone at the end."""
    label, state = type(module).__name__, state_of_module(module)

    def refusal(action: str) -> ProgramError:
        return ProgramError(
            f"{label}'s train() or eval() {action}, which a layer cannot follow. Set the mode "
            "before the import and keep it, or stop the method from doing that"
        )

    with undone(module) as snapshot:
        with (
            refusing_writes(state, lambda name: refusal(f"writes to {name} at {current_line()}")),
            _noting_requests(state) as requests,
        ):
            for path, training in modes.choices:
                module.get_submodule(path).train(training)
        now = state_of_module(module)
        for name in state | now:
            if state.get(name) is not now.get(name):
                raise refusal(f"replaces {name}")
            if requests.get(name) and name in frozen:
                raise refusal(f"unfreezes {name}")
        yield Setting(
            frozenset((str(change), repr(change.now)) for change in snapshot.changes()),
            frozenset(name for name, wanted in requests.items() if not wanted),
        )


@contextlib.contextmanager
def _noting_requests(state: Mapping[str, Any]) -> Iterator[dict[str, bool]]:
    """The `requires_grad` that is asked for. It is not set, since an export needs all gradients."""
    names = {id(tensor): name for name, tensor in state.items()}
    requests: dict[str, bool] = {}

    def intercept(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        wanted = gradient_request(function, args, kwargs)
        if wanted is None or id(args[0]) not in names:
            return function(*args, **kwargs)
        requests[names[id(args[0])]] = wanted
        return args[0]

    with Intercepting(intercept):
        yield requests
