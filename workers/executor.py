"""Follow one plan's instruction list."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from distrt.executable import Collect, Feed, Instruction, Receive, Run, Send, WorkerPlan
from distrt.ir.layout import Shard
from distrt.kernels.backend import Call
from distrt.schedule import Action
from distrt.workers.binding import BoundStage, Memory, upload_constants
from distrt.workers.steps import Pass, Step, Turn, collect, feed, make_room, transfer
from distrt.workers.transport.link import Link
from distrt.workers.watch import Watch


class Executor:
    """A plan on one set of buffers. Each part is bound when it first runs."""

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
        self._parts: dict[int, list[Step]] = {}

    def run(self, part: int, turn: Turn, when_whole: Mapping[str, Call]) -> None:
        """A parameter's entry in `when_whole` is called as soon as its gradient is whole."""
        if part not in self._parts:
            self._parts[part] = list(self._bind(self.plan.parts[part]))
        for name in when_whole.keys() & self._last_terms.keys() if when_whole else ():
            action, call = self._last_terms[name]
            turn.hooks.setdefault(action, {})[call] = when_whole[name]
        for step in self._parts[part]:
            step(turn)

    @cached_property
    def _last_terms(self) -> dict[str, tuple[Action, Call]]:
        runs = (one.action for part in self.plan.parts for one in part if isinstance(one, Run))
        return {
            name: (action, call)
            for action in runs
            for name, call in self._stages[action[1:]].last_terms(action.phase).items()
        }

    def _bind(self, instructions: Sequence[Instruction]) -> Iterator[Step]:
        """No step may refer to `self`: a cycle would keep the buffers after the plan has gone."""
        spans, whole, backend = self.plan.spans, self.plan.whole, self._backend
        first = spans[0].start  # a replica has only some of the rows
        collects = (one for one in reversed(instructions) if isinstance(one, Collect))
        openers = {name: one for one in collects for name in one.names}
        for name in openers:  # at the start, when the last stage would only wait
            kind, sharding = whole[name]
            if isinstance(sharding, Shard):
                kind = sharding.resize(kind, spans[-1].stop - first)
            yield make_room(name, kind, backend)
        for one in instructions:
            stage, span = self._stages[one.action[1:]], spans[one.action.microbatch]
            match one:
                case Run(action=action):
                    yield Pass(stage, action, span.start, backend, self._watch).run
                case Send(names=names, peer=peer) | Receive(names=names, peer=peer):
                    arrays = [stage.array(name) for name in names]
                    yield transfer(one, arrays, self._links[peer], self._watch)
                case Feed(names=names):
                    for name in names:
                        yield feed(name, stage.array(name), *whole[name], span, backend)
                case Collect(names=names):
                    rows = range(span.start - first, span.stop - first)
                    for name in names:
                        source, sharding = stage.array(name), whole[name][1]
                        yield collect(name, source, sharding, rows, openers[name] is one, backend)
