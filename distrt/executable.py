"""Plans and their instructions: all that the scheduler and the workers share."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from distrt.ir.layout import Sharding
from distrt.ir.op import Op
from distrt.ir.program import Operation, Value
from distrt.ir.strides import View
from distrt.ir.types import Array, DType, TensorType
from distrt.schedule import Action, Phase

TIE_GROUP_BYTES = 1 << 23  # shared gradients are exchanged in groups of about this size


class Span(NamedTuple):
    action: Action
    worker: int
    start: float
    end: float


class Probe(NamedTuple):
    """An op on operands that lie in memory as they will in a plan."""

    op: Op
    operands: tuple[tuple[DType, View], ...]
    results: tuple[TensorType, ...]
    accumulate: bool


class Region(enum.Enum):
    SCRATCH = "lasts for one action; shared by all of a worker's stages"
    SLOT = "lasts while a micro-batch is in flight"
    CONSTANT = "part of the program"
    PARAMETER = "a parameter's own array"
    GRADIENT = "a parameter's gradient; writing to it means adding"


@dataclass(frozen=True, slots=True)
class Place:
    """Where a value lies. `key` is a byte offset in scratch and slots, and elsewhere a name."""

    region: Region
    key: int | str
    dtype: DType
    view: View


@dataclass(frozen=True)
class StageCode:
    """One stage at one micro-batch size. Views have no operation left; they are only places."""

    operations: Mapping[Phase, tuple[Operation, ...]]
    constants: tuple[Operation, ...]
    updates: tuple[tuple[Value, Value], ...]  # state, and its value after the forward pass
    places: Mapping[str, Place]
    slot_bytes: int
    scratch_bytes: int


@dataclass(frozen=True, slots=True)
class Feed:
    """Copy in this micro-batch's piece of arrays that the driver sent."""

    action: Action
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Receive:
    action: Action
    names: tuple[str, ...]
    peer: int
    message: int  # its number within the plan, the same at both ends


@dataclass(frozen=True, slots=True)
class Run:
    action: Action


@dataclass(frozen=True, slots=True)
class Send:
    action: Action
    names: tuple[str, ...]
    peer: int
    message: int


@dataclass(frozen=True, slots=True)
class Collect:
    """Merge this micro-batch's piece into arrays that go back to the driver."""

    action: Action
    names: tuple[str, ...]


Instruction: TypeAlias = Feed | Receive | Run | Send | Collect


@dataclass(frozen=True)
class WorkerPlan:
    """All that one worker does for one kind of call."""

    spans: tuple[range, ...]  # the rows of each micro-batch
    code: Mapping[tuple[int, int], StageCode]  # by stage and number of rows
    parts: tuple[tuple[Instruction, ...], ...]  # two if the call pauses before its backward pass
    slots: Mapping[tuple[int, int], int]  # by stage and micro-batch: a byte offset
    slot_bytes: int
    scratch_bytes: int
    workspace_bytes: int  # that kernels are known to need; they may ask for more
    whole: Mapping[str, tuple[TensorType, Sharding]]  # what is fed and collected
    backlog: Mapping[int, int]  # by peer: the most bytes that can be sent and not yet received


class Job(NamedTuple):
    """One worker's share of one part of a call, without what changes from call to call."""

    plan: int | None  # None for a worker that only holds copies of the parameters below
    part: int
    trained: tuple[str, ...]
    accumulated: tuple[str, ...]  # those of `trained` that have a gradient already
    written: tuple[str, ...]  # state
    ties: tuple[tuple[Collective, ...], ...]  # in groups
    measured: tuple[str, ...]  # gradients that count towards this worker's share of the norm
    loss_scale: float


class Collective(NamedTuple):
    """Copies that must end up equal. The first holder sums gradients, or is the state's writer."""

    name: str
    holders: tuple[int, ...]
    is_gradient: bool
    message: int


class Outcome(NamedTuple):
    collected: dict[str, Array]
    squared_norm: float
    busy_seconds: float


class Status(NamedTuple):
    """What a worker answers, at any time, when asked how it is getting on."""

    progress: int  # rises with every instruction
    doing: str | None
    waiting_for: int | None
    peak_bytes: int
    process_bytes: int


Command: TypeAlias = tuple[Any, ...]
"""The name of a method of `Worker`, and its arguments."""


class Order(NamedTuple):
    """One call to a worker. Queued commands are sent until a call succeeds, but run only once."""

    attempt: int
    first_queued: int  # how many were queued before these
    queued: tuple[Command, ...]
    command: Command
