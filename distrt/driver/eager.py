"""One eager call of a program: a fill-drain plan that pauses until `backward` is called."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Set
from dataclasses import replace

from distrt.buffers import Role
from distrt.driver.call import Call
from distrt.driver.execution import Execution
from distrt.driver.session import Session
from distrt.errors import ClosedError, DoesNotFitError, GradientError
from distrt.ir.builder import free_values, needed_for
from distrt.ir.program import Program
from distrt.ir.types import Array
from distrt.scheduler.choice import CallSpec
from distrt.tracing.reverse import influenced_by


class _Usage:
    """What is known of a program's calls for one set of wanted gradients."""

    def __init__(self, program: Program, wanted: Set[str]) -> None:
        sources = (v for v in (*program.inputs, *program.parameters) if v.name in wanted)
        active = influenced_by(program.operations, sources)
        self.differentiable = frozenset(v.name for v in program.outputs if v in active)
        # The outputs that the last backward pass came through, or at first a guess.
        self.seeded = self.differentiable & {"loss"} or self.differentiable
        self.written = [statistic.name for statistic, _ in program.updates]
        read = free_values(needed_for(program.operations, program.outputs), program.outputs)
        names = {value.name for value in read}
        self.read_and_written = [name for name in self.written if name in names]
        # A backward pass has its own copy of the statistics that its forward pass moved.
        written = set(self.written)
        self.watched = [value.name for value in program.parameters if value.name not in written]


_USAGES: weakref.WeakKeyDictionary[Program, dict[Set[str], _Usage]] = weakref.WeakKeyDictionary()


class EagerCall:
    """The plan must know beforehand which outputs will get gradients, so it expects the same as
    last time. If that is wrong, or the workers are lost, the backward pass repeats the forward one.
    """

    def __init__(
        self, session: Session, spec: CallSpec, inputs: Mapping[str, Array], depth: int
    ) -> None:
        known = _USAGES.setdefault(spec.program, {})
        if spec.wanted not in known:
            known[spec.wanted] = _Usage(spec.program, spec.wanted)
        self._session, self._usage, store = session, known[spec.wanted], session.store
        self.differentiable = self._usage.differentiable
        with session.lock:
            self._spec, self._statistics = session.with_memory_needs(spec), {}
            if self.differentiable:
                session.begin_step(self._usage.written, has_backward=False)
                for name in self._usage.read_and_written:
                    self._statistics[name] = session.guard(lambda: store.read(name, Role.VALUE))  # noqa: B023
            forward = self._forward(inputs, depth)
            self._versions = {name: store[name].version for name in self._usage.watched}
        self._call, self._pause, self.outputs = forward.call, forward.pause, forward.outputs

    def backward(self, seeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """Add to the parameters' gradients, and return the inputs'."""
        call = self._call._replace(
            spec=self._expecting(frozenset(seeds)),
            seeds=seeds,
            moves_statistics=False,
            statistics=self._statistics,
            loss_scale=None,
        )
        try:
            with self._session.lock:
                self._check_unchanged()
                self._session.begin_step([], has_backward=True)
                backward = self._session.run_program(call, self._pause)
        finally:
            if self._pause:
                self._pause.release()
        self._usage.seeded = call.spec.seeded
        return backward.input_gradients

    def _forward(self, inputs: Mapping[str, Array], depth: int) -> Execution:
        spec = self._expecting(self._usage.seeded)
        try:
            return self._session.run_program(Call(spec, inputs, depth=depth))
        except GradientError:  # which is an error only if a gradient does take that path
            refusal = None
        except DoesNotFitError as error:  # likewise, where nothing shows that the layer will train
            if self._session.is_pipeline or self._session.moments or not spec.seeded:
                raise
            refusal = error
        call = Call(self._expecting(frozenset()), inputs, depth=depth)
        try:
            forward = self._session.run_program(call)
        except DoesNotFitError as error:
            raise refusal or error from None
        self._usage.seeded = frozenset()
        return forward

    def _expecting(self, seeded: frozenset[str]) -> CallSpec:
        if not seeded:
            return CallSpec(self._spec.program, unbatched=self._spec.unbatched)
        return replace(self._spec, seeded=seeded, pauses=True)

    def _check_unchanged(self) -> None:
        if self._session.is_closed:
            raise ClosedError(
                "the saved activations are gone: a pipeline was opened or closed, or the layer was "
                "moved, since the forward pass. Run the forward pass again."
            )
        for name, version in self._versions.items():
            if self._session.store[name].version != version:
                raise GradientError(
                    f"the parameter {name!r} has changed since the forward pass. Call "
                    "backward before optimizer.step() or set_value, or run the forward pass again."
                )
