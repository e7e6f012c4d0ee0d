"""Optimizers with torch's update rules. They run wherever the parameters are."""

from __future__ import annotations

import itertools
import logging
import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from distrt.driver.cluster import interrupts
from distrt.driver.session import Session
from distrt.driver.state import updates
from distrt.driver.state.store import Parameter
from distrt.errors import ArgumentError
from distrt.opset.updates import AdamRule, SgdRule, UpdateRule
from distrt.tracing.storage import Storage
from distrt.tracing.tensor import Tensor

logger = logging.getLogger(__name__)

Params: TypeAlias = Mapping[str, Tensor] | Iterable[Tensor]
Rate: TypeAlias = float | Callable[[int], float]
"""A number, or a function of how many steps have been taken: 0 for the first."""

_IDS = itertools.count()


class Optimizer:
    """Frozen parameters, and those without a gradient, are left alone."""

    def __init__(self, params: Params, lr: Rate, rule: UpdateRule) -> None:
        is_iterable = isinstance(params, Iterable) and not isinstance(params, Tensor)
        given = list(
            params.values() if isinstance(params, Mapping) else params if is_iterable else ()
        )
        if not given or not all(isinstance(tensor, Tensor) for tensor in given):
            raise ArgumentError("expected params to hold Tensors, as layer.parameters() does")
        self._tensors: list[Tensor] = list({id(tensor): tensor for tensor in given}.values())
        self.lr = lr if callable(lr) else _within("lr", lr)
        self.steps = 0
        self._rule, self._id = rule, next(_IDS)
        storages = [tensor._stored for tensor in self._tensors]
        weakref.finalize(self, updates.forget, storages, self._id).atexit = False

    def step(self) -> None:
        """Update from the gradients, after the `clip_norm` of the pipeline that holds them.

        On a pipeline, a gradient that is not finite changes nothing.
        """
        storages = (tensor._stored for tensor in self._tensors)
        sessions = sorted({one.session for one in storages if isinstance(one, Parameter)}, key=id)
        pipelines = [session for session in sessions if session.is_pipeline]
        # If two could recover, each would take the other's loss for its own.
        can_repeat = sum(session.recovery.is_on for session in pipelines) == 1
        action = partial(self._step, pipelines)
        for session in sessions:
            action = partial(session.surviving, action, is_eager=not can_repeat)
        with interrupts.held_back():
            if action():
                for session in pipelines:
                    session.after_update(self._id)

    @interrupts.held_back(through_waits=True)
    def _step(self, pipelines: Sequence[Session]) -> bool:
        storages, lr = self._ready(), self._rate()
        norm = math.sqrt(updates.squared_norm(storages)) if pipelines else 0.0
        for session in pipelines:
            session.rescale(overflowed=not math.isfinite(norm))
        if not math.isfinite(norm):
            logger.warning("Skipping an update: the gradient is not finite.")
            return False
        limit = min(filter(None, (session.config.clip_norm for session in pipelines)), default=None)
        self._apply(storages, lr, updates.clip_factor(norm, limit))
        return True

    def zero_grad(self) -> None:
        for tensor in self._tensors:
            tensor.clear_grad()

    def _ready(self) -> list[Storage]:
        return updates.with_gradients(t._stored for t in self._tensors if not t.stop_gradient)

    def _rate(self) -> float:
        return _within("lr", self.lr(self.steps) if callable(self.lr) else self.lr)

    def _apply(self, storages: Sequence[Storage], lr: float, scale: float) -> None:
        updates.update(storages, self._id, self._rule, lr, scale)
        self.steps += 1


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
