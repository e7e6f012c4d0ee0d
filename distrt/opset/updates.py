"""The optimizers' update rules and the clipping of gradients, as torch defines them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from distrt.ir.arrays import ArrayModule
from distrt.ir.types import FLOAT64, Array

MOST_MOMENTS = 2


@dataclass(frozen=True)
class SgdRule:
    momentum: float
    weight_decay: float
    nesterov: bool = False  # step along the gradient, and then the velocity of the next step

    @property
    def moments(self) -> int:
        """How many arrays of state each parameter needs. They start as zeros."""
        return 1 if self.momentum else 0

    def coefficients(self, lr: float, step: int) -> tuple[float, float, float]:
        """The decay, the momentum and the rate, in the order in which kernels take them."""
        return self.weight_decay, self.momentum, lr

    def apply(
        self, xp: ArrayModule, lr: float, step: int, weight: Array, grad: Array, *moments: Array
    ) -> None:
        """Update `weight` and `moments` in place. `step` counts this parameter's updates from 1."""
        if self.weight_decay:
            grad = grad + self.weight_decay * weight
        for velocity in moments:
            velocity *= self.momentum
            velocity += grad
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        weight -= lr * grad


class AdamCoefficients(NamedTuple):
    """The numbers of one step, in the order in which kernels take them."""

    decay: float  # the share of the weight that joins the gradient
    shrink: float  # the share of the weight that stays
    mean_rate: float
    square_rate: float
    pace: float  # the learning rate, with the mean's bias corrected
    correction: float  # of the bias of the square's root
    eps: float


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

    def coefficients(self, lr: float, step: int) -> AdamCoefficients:
        return AdamCoefficients(
            decay=0.0 if self.decoupled else self.weight_decay,
            shrink=1 - lr * self.weight_decay if self.decoupled else 1.0,
            mean_rate=1 - self.beta1,
            square_rate=1 - self.beta2,
            pace=lr / (1 - self.beta1**step),
            correction=1 / math.sqrt(1 - self.beta2**step),
            eps=self.eps,
        )

    def apply(
        self, xp: ArrayModule, lr: float, step: int, weight: Array, grad: Array, *moments: Array
    ) -> None:
        mean, square = moments
        now = self.coefficients(lr, step)
        if now.decay:
            grad = grad + now.decay * weight
        if self.decoupled:
            weight *= now.shrink
        mean += now.mean_rate * (grad - mean)
        square += now.square_rate * (grad * grad - square)
        weight -= now.pace * mean / (xp.sqrt(square) * now.correction + now.eps)


UpdateRule: TypeAlias = SgdRule | AdamRule


def clip_factor(norm: float, limit: float) -> float:
    """As `torch.nn.utils.clip_grad_norm_` has it. A norm that is NaN gives NaN."""
    return min(limit / (norm + 1e-6), 1.0)


def norm_of(x: Array, order: float) -> float:
    """Of a host array's elements as one vector."""
    sizes = np.abs(x.astype(FLOAT64))
    if order == math.inf:
        return float(sizes.max(initial=0))
    with np.errstate(all="ignore"):
        return float((sizes**order).sum() ** (1 / order))


def joined_norm(norms: Sequence[float], order: float) -> float:
    """Of several vectors end to end, from the norm of each."""
    return norms[0] if len(norms) == 1 else norm_of(np.array(norms), order)
