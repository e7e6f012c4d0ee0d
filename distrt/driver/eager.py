"""One eager call of a program: a fill-drain plan that pauses until `backward` is called."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np

from distrt.driver.execution import Execution
from distrt.driver.session import Session
from distrt.driver.state.store import Parameter
from distrt.errors import ClosedError, GradientError
from distrt.ir.builder import free_values, needed_for
from distrt.ir.program import Program
from distrt.ir.types import Array
from distrt.scheduler.choice import CallSpec
from distrt.tracing.reverse import influenced_by


class _Habits:
    """What is known of a program's calls for one set of wanted gradients."""

    def __init__(self, program: Program, wanted: Set[str]) -> None:
        sources = (v for v in (*program.inputs, *program.parameters) if v.name in wanted)
        active = influenced_by(program.operations, sources)
        self.differentiable = frozenset(v.name for v in program.outputs if v in active)
        self.seeded = self.differentiable  # the outputs that the last backward came through
        operations = needed_for(program.operations, program.outputs)
        read = set(free_values(operations, program.outputs))
        self.stateless = None  # the program without its updates, if it can be run again
        if not any(state in read for state, _ in program.updates):
            used = tuple(value for value in program.parameters if value in read)
            self.stateless = replace(program, parameters=used, operations=operations, updates=())


_HABITS: weakref.WeakKeyDictionary[Program, dict[Set[str], _Habits]] = weakref.WeakKeyDictionary()


class EagerCall:
    """The plan must know beforehand which outputs will get gradients, so it expects the same as
    last time. When that is wrong, the backward pass repeats the forward one under the right plan.
    """

    def __init__(
        self,
        session: Session,
        spec: CallSpec,
        inputs: Mapping[str, Array],
        parameters: Mapping[str, Parameter],
        frozen: Set[str],
    ) -> None:
        known, wanted = _HABITS.setdefault(spec.program, {}), spec.wanted
        if wanted not in known:
            known[wanted] = _Habits(spec.program, wanted)
        self._session, self._habits, self._request = session, known[wanted], spec
        self._inputs, self._frozen = inputs, frozen
        self.differentiable, self._seeded = self._habits.differentiable, self._habits.seeded
        with session.lock:
            session.surviving(self._forward, is_eager=True)
            self._versions = [(one, one.version) for one in parameters.values()]
        self.outputs = self._call.outputs

    def backward(self, seeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """Add to the parameters' gradients, and return the inputs'."""
        try:
            with self._session.lock:
                self._session.surviving(lambda: None)  # ends a recovery that Ctrl-C broke into
                self._check_unchanged()
                self._session.surviving(lambda: self._backward(seeds), is_eager=True)
        finally:
            self._call.release()
        return self._call.input_gradients

    def _forward(self) -> None:
        try:
            self._call = self._begin(self._expecting(self._seeded))
        except GradientError:  # which is an error only if a gradient does take that path
            if self._habits.stateless is None:
                raise
            self._seeded = self._habits.seeded = frozenset()
            self._call = self._begin(self._expecting(self._seeded))
        try:
            self._call.forward()
        except BaseException:
            self._call.release()
            raise

    def _backward(self, seeds: Mapping[str, Array]) -> None:
        habits = self._habits
        if habits.stateless is None:
            seeds = {**{name: np.zeros_like(self.outputs[name]) for name in self._seeded}, **seeds}
        elif seeds.keys() != self._seeded:
            self._call.release()
            again = replace(self._request, program=habits.stateless, seeded=frozenset(seeds))
            self._call = self._begin(again, self._call.stream)
            habits.seeded = again.seeded
        self._call.backward(seeds)

    def _begin(self, spec: CallSpec, stream: int | None = None) -> Execution:
        return Execution(self._session, spec, self._inputs, self._frozen, stream)

    def _expecting(self, seeded: frozenset[str]) -> CallSpec:
        if not seeded:
            return replace(self._request, wanted=frozenset())
        return replace(self._request, seeded=seeded, pauses=True)

    def _check_unchanged(self) -> None:
        if self._session.is_closed:
            raise ClosedError(
                "the saved activations are gone: a pipeline was opened or closed, or the layer was "
                "moved, since the forward pass. Run the forward pass again."
            )
        if self._call.is_stale:
            raise self._session.recovery.rewind(self._session)
        for parameter, version in self._versions:
            if parameter.version != version:
                raise GradientError(
                    f"the parameter {parameter.name!r} has changed since the forward pass. Call "
                    "backward before optimizer.step() or set_value, or run the forward pass again."
                )
