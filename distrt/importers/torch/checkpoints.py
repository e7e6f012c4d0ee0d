"""Reentrant activation checkpoints, with the gradients that torch gives them.

What a stage recomputes is the plan's choice, so the function is simply run. But torch runs it with
autograd off at first, and that shows: gradients enter only by the tensors that it returns, and only
if one of its arguments needs a gradient. The other form of checkpoint needs no help.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from distrt.importers.torch.markers import markers, takes_gradient
from distrt.importers.torch.substitution import (
    Intercepting,
    gradient_request,
    substituted,
    substituting,
)


class Checkpoints:
    def __init__(self, state: Sequence[Any]) -> None:
        self._weights = set(map(id, state))
        self._inside: set[int] = set()  # the numbers of autograd's steps in finished checkpoints
        # For autograd's steps: whether a tensor before it asked for a gradient, whatever is frozen.
        self._asked: dict[Any, bool] = {None: False}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with substituting(self._outside), Intercepting(self._note_requests):
            yield

    def run(self, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        """In the place of `CheckpointFunction.apply`."""
        if not torch.is_grad_enabled():
            return function(*args)
        conditions = [substituted(one) for one in args if takes_gradient(one)]
        start = torch.autograd._get_sequence_nr()
        returned = function(*args)
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        values = [substituted(one) for one in outputs if takes_gradient(one)]
        end = torch.autograd._get_sequence_nr()
        if values and conditions and not any(map(self._has_asked, conditions)):
            values = markers().gate_gradients(values, conditions)
        made = iter([value.clone() if conditions else value.detach() for value in values])
        self._inside.update(range(start, end))
        results = [next(made) if takes_gradient(one) else one for one in outputs]
        return tuple(results) if isinstance(returned, tuple) else results[0]

    def _outside(self, tensor: Any) -> Any:
        """A value that left in another way, as in a dict or by a hook, takes no gradient."""
        if self._inside and (step := tensor.grad_fn) and step._sequence_nr() in self._inside:
            return tensor.detach()
        return tensor

    def _note_requests(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Such as that of transformers' `enable_input_require_grads`, behind frozen embeddings."""
        if gradient_request(function, args, kwargs) and args[0].grad_fn:
            self._asked[args[0].grad_fn] = True
            return args[0]
        return function(*args, **kwargs)

    def _has_asked(self, tensor: Any) -> bool:
        if tensor.grad_fn is None:
            return tensor.requires_grad and id(tensor) not in self._weights
        pending, seen = [tensor.grad_fn], set()
        while pending:
            step = pending.pop()
            leaf = getattr(step, "variable", None)
            if self._asked.get(step) or (leaf is not None and id(leaf) not in self._weights):
                self._asked[tensor.grad_fn] = True
                return True
            if step not in self._asked and step not in seen:
                seen.add(step)
                pending += [before for before, _ in step.next_functions]
        self._asked |= dict.fromkeys(seen, False)
        return False
