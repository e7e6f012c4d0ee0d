"""Follow one plan's instruction list."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from distrt.errors import DistrtError, WorkerLostError
from distrt.ir.layout import PARTIAL, Rows
from distrt.ir.program import CONTEXT
from distrt.ir.strides import View
from distrt.ir.types import INT64, Array
from distrt.kernels.backend import Call
from distrt.plan import Collect, Feed, Job, Receive, Run, Send, WorkerPlan
from distrt.schedule import Action, Phase
from distrt.workers.binding import BoundStage, Memory, upload_constants
from distrt.workers.transport.link import Link, Tag
from distrt.workers.watch import AbortedError, Watch


class OperationError(DistrtError):
    """Carries what an op raised, and where, to the driver."""

    def __init__(self, error: BaseException, place: str) -> None:
        super().__init__(error, place)
        self.error, self.place = error, place


class _Running:
    """The op that is running, which is looked up only if somebody asks."""

    def __init__(self, stage: BoundStage, action: Action) -> None:
        self.stage, self.action = stage, action
        self.call: Call | None = None

    def __str__(self) -> str:
        operation = self.stage.operation_of(self.call)
        return f"{operation.describe()}, in {self.action}" if operation else str(self.action)


class Executor:
    """A plan on one set of buffers. Stages are bound when they first run."""

    def __init__(
        self, plan: WorkerPlan, memory: Memory, links: Mapping[int, Link], watch: Watch
    ) -> None:
        self.plan, self.memory = plan, memory
        self._backend, self._links, self._watch = memory.backend, links, watch
        self._constants = {k: upload_constants(self._backend, c) for k, c in plan.code.items()}
        bound: dict[tuple[int, int, int], BoundStage] = {}
        self._stages: dict[tuple[int, int], BoundStage] = {}
        for (stage, microbatch), slot in plan.slots.items():
            key = stage, len(plan.spans[microbatch])
            if (*key, slot) not in bound:
                bound[*key, slot] = BoundStage(plan.code[key], memory, self._constants[key], slot)
            self._stages[stage, microbatch] = bound[*key, slot]

    def run(
        self, job: Job, passes: list[tuple[Action, float, float]], when_whole: Mapping[str, Call]
    ) -> dict[str, Array]:
        """Returns what was collected, still on the device. Adds each pass's times to `passes`.

        A parameter's entry in `when_whole` is called as soon as its gradient has its last term.
        """
        hooks: dict[Action, dict[Call, Call]] = defaultdict(dict)
        for name in when_whole.keys() & self._last_terms.keys() if when_whole else ():
            action, call = self._last_terms[name]
            hooks[action][call] = when_whole[name]
        watch, collected = self._watch, dict[str, Array]()
        for instruction in self.plan.parts[job.part]:
            action = instruction.action
            stage = self._stages[action[1:]]
            if isinstance(instruction, Run):
                start = time.time()
                self._run(stage, action, job.stream, hooks.get(action))
                passes.append((action, start, time.time()))
                continue
            arrays = [stage.array(name) for name in instruction.names]
            match instruction:
                case Receive(peer=peer, message=message):
                    watch.advance(action, peer)
                    self._links[peer].receive(Tag(watch.attempt, message), arrays)
                case Send(peer=peer, message=message):
                    watch.advance(action, peer)
                    self._links[peer].send(Tag(watch.attempt, message), arrays)
                case Feed(names=names):
                    self._feed(names, arrays, job.fed, action.microbatch)
                case Collect(names=names):
                    self._collect(names, arrays, collected, action.microbatch)
        return collected

    @cached_property
    def _last_terms(self) -> dict[str, tuple[Action, Call]]:
        runs = (one.action for part in self.plan.parts for one in part if isinstance(one, Run))
        return {
            name: (action, call)
            for action in runs
            for name, call in self._stages[action[1:]].last_terms(action.phase).items()
        }

    def _run(
        self, stage: BoundStage, action: Action, stream: int, hooks: Mapping[Call, Call] | None
    ) -> None:
        running = _Running(stage, action)
        self._watch.advance(running)
        try:
            if action.phase is Phase.FORWARD and stage.has(CONTEXT.name):
                context = np.array([stream, self.plan.spans[action.microbatch].start], INT64)
                self._backend.upload(stage.array(CONTEXT.name), context)
            for call in stage.calls(action.phase):
                running.call = call
                call()
                if hooks and call in hooks:
                    hooks[call]()
                    self._watch.advance(running)
        except (AbortedError, WorkerLostError):
            raise
        except Exception as error:
            raise OperationError(error, str(running)) from error

    def _feed(
        self, names: Sequence[str], arrays: Sequence[Array], fed: Mapping[str, Array], piece: int
    ) -> None:
        span = self.plan.spans[piece]
        for name, target in zip(names, arrays, strict=True):
            layout = self.plan.whole[name][1]
            if isinstance(layout, Rows):
                rows = layout.window(fed[name], span.start, len(span))
                self._backend.upload(target.reshape(rows.shape), rows)
            elif layout is PARTIAL and span.start:  # the first piece is the whole sum
                self._backend.clear(target)
            else:
                self._backend.upload(target, fed[name])

    def _collect(
        self, names: Sequence[str], arrays: Sequence[Array], merged: dict[str, Array], piece: int
    ) -> None:
        backend, span, first = self._backend, self.plan.spans[piece], self.plan.spans[0].start
        for name, source in zip(names, arrays, strict=True):
            kind, layout = self.plan.whole[name]
            is_first = name not in merged
            if is_first:
                if isinstance(layout, Rows):  # a replica has only some of the rows
                    kind = layout.resize(kind, self.plan.spans[-1].stop - first)
                buffer = backend.allocate(kind.nbytes)
                merged[name] = backend.window(buffer, 0, kind.dtype, View.dense(kind.shape))
            if isinstance(layout, Rows):
                rows = layout.window(merged[name], span.start - first, len(span))
                backend.xp.copyto(rows, source.reshape(rows.shape))
            elif is_first:
                backend.xp.copyto(merged[name], source)
            elif layout is PARTIAL:
                backend.xp.add(merged[name], source, out=merged[name])
