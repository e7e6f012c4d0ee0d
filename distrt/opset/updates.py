"""The optimizers' update rules, as torch defines them."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from distrt.ir.arrays import ArrayModule
from distrt.ir.types import Array


@dataclass(frozen=True)
class SgdRule:
    momentum: float
    weight_decay: float

    @property
    def moments(self) -> int:
        """How many arrays of state each parameter needs. They start as zeros."""
        return 1 if self.momentum else 0

    def apply(
        self, xp: ArrayModule, lr: float, step: int, weight: Array, grad: Array, *moments: Array
    ) -> None:
        """Update `weight` and `moments` in place. `step` counts this parameter's updates from 1."""
        if self.weight_decay:
            grad = grad + self.weight_decay * weight
        for velocity in moments:
            velocity *= self.momentum
            velocity += grad
            grad = velocity
        weight -= lr * grad


@dataclass(frozen=True)
class AdamRule:
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool  # AdamW shrinks the weight; Adam adds the decay to the gradient

    @property
    def moments(self) -> int:
        return 2

    def apply(
        self, xp: ArrayModule, lr: float, step: int, weight: Array, grad: Array, *moments: Array
    ) -> None:
        mean, square = moments
        if self.decoupled:
            weight *= 1 - lr * self.weight_decay
        elif self.weight_decay:
            grad = grad + self.weight_decay * weight
        mean += (1 - self.beta1) * (grad - mean)
        square += (1 - self.beta2) * (grad * grad - square)
        spread = xp.sqrt(square) / math.sqrt(1 - self.beta2**step) + self.eps
        weight -= lr / (1 - self.beta1**step) * mean / spread


UpdateRule: TypeAlias = SgdRule | AdamRule
