"""Instructions that are bound to their arrays and links, so that running one looks nothing up."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from distrt.errors import ClusterError, DistrtError
from distrt.executable import Receive, Run, Send
from distrt.ir.layout import PARTIAL, Shard, Sharding
from distrt.ir.program import CONTEXT
from distrt.ir.strides import View
from distrt.ir.types import INT64, Array, TensorType
from distrt.kernels.backend import Backend, Call
from distrt.schedule import Action, Phase
from distrt.workers.binding import BoundStage
from distrt.workers.transport.link import Link, Tag
from distrt.workers.watch import AbortedError, Watch


class OperationError(DistrtError):
    """Carries what an op raised, and where, to the driver."""

    def __init__(self, error: BaseException, place: str) -> None:
        super().__init__(error, place)
        self.error, self.place = error, place


Timing: TypeAlias = tuple[Action, float, float, float]
"""A pass, its start and end, and its seconds in collectives."""


@dataclass(slots=True)
class Turn:
    """All that differs from one run of a list of steps to the next."""

    fed: Mapping[str, Array]
    stream: int  # for dropout
    passes: list[Timing] = field(default_factory=list)
    collected: dict[str, Array] = field(default_factory=dict)  # still on the device


Step: TypeAlias = Callable[[Turn], None]


class Work:
    """It prints as the op that is running, which is looked up only if somebody asks."""

    def __init__(
        self, stage: BoundStage, bind: Callable[[], list[Call]], title: object, watch: Watch
    ) -> None:
        self._stage, self._bind, self._title, self._watch = stage, bind, title, watch
        self._running: Call | None = None

    def run(self, turn: Turn) -> None:
        self._running = None
        watch, attempt = self._watch, self._watch.attempt
        watch.advance(self)
        try:
            self._begin(turn)
            for call in self._calls:
                self._running = call
                call()
                if attempt <= watch.aborted:
                    watch.check()
        except (AbortedError, ClusterError):  # of a collective, which is not at fault
            raise
        except Exception as error:
            raise OperationError(error, str(self)) from error

    def _begin(self, turn: Turn) -> None:
        """Put in place what the calls need of `turn`."""

    @cached_property
    def _calls(self) -> list[Call]:
        """Bound by the first run, so that a long compilation shows as this work."""
        return self._bind()

    def __str__(self) -> str:
        operation = self._stage.operation_of(self._running)
        return f"{operation.describe()}, in {self._title}" if operation else str(self._title)


class Pass(Work):
    def __init__(
        self, stage: BoundStage, run: Run, first_row: int, backend: Backend, watch: Watch
    ) -> None:
        bind = partial(stage.calls, run.action.phase, run.start, run.stop)
        super().__init__(stage, bind, run.action, watch)
        self._run, self._first_row, self._backend = run, first_row, backend
        self._needs_context = run.action.phase is Phase.FORWARD and stage.has(CONTEXT.name)

    def run(self, turn: Turn) -> None:
        if self._run.start:  # it goes on with a pass
            start = turn.passes.pop()[1]
        else:
            start, self._watch.collective_seconds = time.time(), 0.0
        super().run(turn)
        turn.passes.append((self._run.action, start, time.time(), self._watch.collective_seconds))

    def _begin(self, turn: Turn) -> None:
        if self._needs_context:
            context = np.array([turn.stream, self._first_row], INT64)
            self._backend.upload(self._stage.array(CONTEXT.name), context)


def transfer(
    instruction: Send | Receive, arrays: Sequence[Array], link: Link, watch: Watch
) -> Step:
    action, peer, message = instruction.action, instruction.peer, instruction.message
    move = link.send if isinstance(instruction, Send) else link.receive

    def step(turn: Turn) -> None:
        watch.advance(action, peer)
        move(Tag(watch.attempt, message), arrays)

    return step


def feed(
    name: str, target: Array, kind: TensorType, sharding: Sharding, span: range, backend: Backend
) -> Step:
    """`span` gives the micro-batch's rows within the fed array, whose type is `kind`."""
    upload = backend.upload
    if isinstance(sharding, Shard):
        opened, index = sharding.opened(kind.shape), sharding.index(span.start, len(span))
        rows = target.reshape(sharding.opened(target.shape))
        return lambda turn: upload(rows, turn.fed[name].reshape(opened)[index])
    if sharding is PARTIAL and span.start:  # the first piece is the whole sum
        return lambda turn: backend.clear(target)
    return lambda turn: upload(target, turn.fed[name])


def make_room(name: str, kind: TensorType, backend: Backend) -> Step:
    """For an array that is collected. It is new every time, since the driver keeps it."""
    nbytes, view = kind.nbytes, View.dense(kind.shape)

    def step(turn: Turn) -> None:
        turn.collected[name] = backend.window(backend.allocate(nbytes), 0, kind.dtype, view)

    return step


def collect(
    name: str, source: Array, sharding: Sharding, span: range, is_first: bool, backend: Backend
) -> Step:
    """`span` gives the micro-batch's rows within the collected array."""
    copy, add = backend.xp.copyto, backend.xp.add

    def step(turn: Turn) -> None:
        merged = turn.collected[name]
        if isinstance(sharding, Shard):
            rows = sharding.window(merged, span.start, len(span))
            copy(rows, source.reshape(rows.shape))
        elif is_first:
            copy(merged, source)
        elif sharding is PARTIAL:
            add(merged, source, out=merged)

    return step
