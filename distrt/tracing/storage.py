"""Where a tensor's value, gradient and optimizer state are kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from distrt.ir.types import Array, TensorType


@dataclass(frozen=True)
class Moments:
    """One optimizer's state for one parameter."""

    steps: int
    arrays: tuple[Array, ...]


class Storage(Protocol):
    """Arrays that pass through here are never written to afterwards, by either side."""

    @property
    def type(self) -> TensorType: ...

    def read(self) -> Array: ...

    def write(self, value: Array) -> None: ...

    def read_grad(self) -> Array | None: ...

    def add_grad(self, gradient: Array) -> None: ...

    def clear_grad(self) -> None: ...


@dataclass
class Record:
    """Storage in this process, and the form in which a parameter travels to and from workers."""

    value: Array
    grad: Array | None = None
    moments: dict[int, Moments] = field(default_factory=dict)  # by optimizer

    @property
    def type(self) -> TensorType:
        return TensorType.of(self.value)

    def read(self) -> Array:
        return self.value

    def write(self, value: Array) -> None:
        self.value = value

    def read_grad(self) -> Array | None:
        return self.grad

    def add_grad(self, gradient: Array) -> None:
        self.grad = gradient if self.grad is None else self.grad + gradient

    def clear_grad(self) -> None:
        self.grad = None
