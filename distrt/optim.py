"""Optimizers with torch's update rules. They run wherever the parameters are."""

from __future__ import annotations

import copy
import logging
import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from distrt.driver.checkpoints.checkpointer import offer_saved_state
from distrt.driver.optimizers import OptimizerState, Share
from distrt.driver.state.parcels import Parcel
from distrt.driver.step import take_step
from distrt.driver.storage import clear_gradients
from distrt.errors import ArgumentError
from distrt.opset.updates import AdamRule, SgdRule, UpdateRule
from distrt.pickling import Code, Shared
from distrt.tracing.tensor import Tensor

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

logger = logging.getLogger(__name__)

Params: TypeAlias = Mapping[str, Tensor] | Iterable[Tensor]
Rate: TypeAlias = float | Callable[[int], float]
"""A number, or a function of how many steps have been taken: 0 for the first."""


class Optimizer(Shared):
    """Frozen parameters, and those without a gradient, are left alone."""

    _awaited: Sequence[Tensor] = ()  # came out of a pickle, and their layer is to take them again

    def __init__(self, params: Params, lr: Rate, rule: UpdateRule) -> None:
        is_iterable = isinstance(params, Iterable) and not isinstance(params, Tensor)
        given = list(
            params.values() if isinstance(params, Mapping) else params if is_iterable else ()
        )
        if not given or not all(isinstance(tensor, Tensor) for tensor in given):
            raise ArgumentError("expected params to hold Tensors, as layer.parameters() does")
        tensors = list({id(tensor): tensor for tensor in given}.values())
        self._own(OptimizerState(tensors, rule, lr if callable(lr) else _within("lr", lr)))
        offer_saved_state(self._state)

    @property
    def lr(self) -> Rate:
        return self._state.lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        self._state.lr = lr if callable(lr) else _within("lr", lr)

    @property
    def steps(self) -> int:
        return self._state.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._state.steps = steps

    def step(self) -> None:
        """Update from the gradients, after the `clip_norm` of the pipeline that holds them.

        On a pipeline, a gradient that is not finite changes nothing.
        """
        if not take_step(self._state, self._rate()).is_finite:
            logger.warning("Skipping an update: the gradient is not finite.")

    def zero_grad(self) -> None:
        def clear(shares: Sequence[Share]) -> None:
            for session, names, _ in shares:
                clear_gradients(session, names)
                session.abandon_step()

        self._state.locked(clear)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An optimizer of copies of the tensors, which goes on as this one would."""
        twin = memo[id(self)] = object.__new__(type(self))
        attributes, tensors = copy.deepcopy((self._attributes(), self._state.tensors), memo)
        twin.__setstate__((attributes, tensors, self._settings(), self._state.held(), []))
        return twin

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        state, owner = self._state, "the optimizer"
        held = [({n: Parcel(x) for n, x in one.buffers.items()}, one.steps) for one in state.held()]
        pairs = zip(state.tensors, state.parameters(), strict=True)
        of_layers = [tensor for tensor, one in pairs if not one.is_adopted] + list(self._awaited)
        attributes, settings = Code(self._attributes(), owner), Code(self._settings(), owner)
        return attributes, state.tensors, settings, held, of_layers

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        attributes, tensors, (rule, lr, initial_lr, steps), held, awaited = saved
        vars(self).update(attributes, _awaited=awaited)
        self._own(state := OptimizerState(tensors, rule, lr))
        state.initial_lr, state.steps = initial_lr, steps
        state.take(held)

    def _attributes(self) -> dict[str, Any]:
        """Those that a subclass or a user has added."""
        return {k: v for k, v in vars(self).items() if k not in ("_state", "_awaited")}

    def _settings(self) -> tuple[Any, ...]:
        return self._state.rule, self._state.lr, self._state.initial_lr, self._state.steps

    def _require_layers(self) -> None:
        if any(getattr(tensor._storage, "is_adopted", False) for tensor in self._awaited):
            raise ArgumentError(
                "this optimizer was pickled apart from its layer, so it would train only its own "
                "copies of the parameters. Send the two in one object, as (layer, optimizer), or "
                "make the optimizer where the layer has arrived"
            )
        self._awaited = ()

    def _own(self, state: OptimizerState) -> None:
        self._state = state
        weakref.finalize(self, setattr, state, "is_dropped", True).atexit = False

    def _rate(self) -> float:
        if self._awaited:
            self._require_layers()
        return _within("lr", self.lr(self.steps)) if callable(self.lr) else self.lr


class SGD(Optimizer):
    def __init__(self, params: Params, lr: Rate, momentum: float = 0, weight_decay: float = 0):
        rule = SgdRule(_within("momentum", momentum), _within("weight_decay", weight_decay))
        super().__init__(params, lr, rule)


class Adam(Optimizer):
    """The weight decay is added to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, _adam(betas, eps, weight_decay, decoupled=False))


class AdamW(Optimizer):
    """The weight decay shrinks the weights directly."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, _adam(betas, eps, weight_decay, decoupled=True))


def _adam(betas: Sequence[float], eps: float, weight_decay: float, decoupled: bool) -> AdamRule:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ArgumentError(f"expected betas to be two numbers, got {betas!r}")
    first, second = (_within("each of betas", beta, 1) for beta in betas)
    decay = _within("weight_decay", weight_decay)
    return AdamRule(first, second, _within("eps", eps), decay, decoupled)


def _within(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise ArgumentError(f"expected {name} to be a number from 0{limit}, got {value!r}")
    return float(value)
