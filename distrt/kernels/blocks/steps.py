"""What a branch or a loop is lowered to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from distrt.ir.op import Op
from distrt.ir.strides import View
from distrt.ir.types import DType, TensorType
from distrt.opset.shape import Constant

WORKSPACE = -1


@dataclass(frozen=True)
class Place:
    """An array within a buffer. With `adds`, what is written here is added to what it holds."""

    buffer: int | Constant  # a position among the operands and then the results, or WORKSPACE
    start: int  # in bytes
    dtype: DType
    view: View
    adds: bool = False

    @staticmethod
    def dense(buffer: int | Constant, kind: TensorType, start: int = 0) -> Place:
        return Place(buffer, start, kind.dtype, View.dense(kind.shape))

    @property
    def is_dense(self) -> bool:
        return self.view == View.dense(self.view.shape)

    def seen_through(self, op: Op) -> Place | None:
        """The result of `op` on this, unless it has to move data."""
        view = op.view(self.view)
        return None if view is None else replace(self, view=view)


@dataclass(frozen=True)
class Run:
    op: Op
    operands: Sequence[Place]
    results: Sequence[Place]


@dataclass(frozen=True)
class Copy:
    source: Place
    target: Place


@dataclass(frozen=True)
class Branch:
    predicate: Place
    if_true: Sequence[Step]
    if_false: Sequence[Step]


@dataclass(frozen=True)
class Repeat:
    """Take turns while the predicate holds. `state` is the bytes of all that a turn changes."""

    predicate: Place
    state: Place
    turn: Sequence[Step]


@dataclass(frozen=True)
class Reverse:
    """Run `backward` on the state before each turn of `loop`, from the last turn to the first."""

    loop: Repeat
    checkpoints: Place  # each row has room for one state
    backward: Sequence[Step]


Step: TypeAlias = Run | Copy | Branch | Repeat | Reverse
