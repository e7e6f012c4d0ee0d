"""One worker: the same code in a Ray actor and in a thread of the driver."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrt.errors import OutOfMemoryError
from distrt.ir.strides import View
from distrt.ir.types import Array, TensorType
from distrt.kernels.backend import Backend
from distrt.opset.updates import UpdateRule
from distrt.plan import Command, Job, Order, Outcome, Status, Tie, WorkerPlan
from distrt.workers.arena import Arena
from distrt.workers.executor import OperationError
from distrt.workers.scope import GRADIENT, VALUE, Layer, Scope
from distrt.workers.transport.link import Link, Tag
from distrt.workers.watch import AbortedError, Watch


def open_backend(device: str) -> Backend:
    """`device` is "cpu" or "gpu:N"."""
    if device == "cpu":
        from distrt.kernels.cpu.backend import CpuBackend

        return CpuBackend()
    from distrt.kernels.cuda.backend import CudaBackend

    return CudaBackend(int(device.removeprefix("gpu:")))


class Worker:
    """Holds arrays and follows orders. The driver keeps all the books."""

    def __init__(self, index: int, backend: Backend, links: Mapping[int, Link], watch: Watch):
        self._index, self._backend, self._links, self._watch = index, backend, links, watch
        self._scope = Scope(backend)
        self._arena = Arena(backend, self._scope, links, watch)
        self._undo: list[tuple[Array, Array]] = []  # arrays that the last job changed, as they were
        self._undo_attempt = -1
        self._queued_done = 0

    def execute(self, order: Order) -> Any:
        watch = self._watch
        watch.attempt = order.attempt
        self._backend.xp.activate()
        try:
            with np.errstate(all="ignore"):
                for command in order.queued[self._queued_done - order.first_queued :]:
                    self._queued_done += 1
                    self._obey(command)
                return self._obey(order.command)
        except AbortedError:
            return None
        except (MemoryError, OperationError) as error:
            cause = error.error if isinstance(error, OperationError) else error
            if not isinstance(cause, MemoryError):
                raise
            raise OutOfMemoryError(
                f"stage {self._index} ran out of memory ({cause}). Use more micro-batches or "
                "stages, a smaller batch, train_step in place of eager calls, or a lower precision."
            ) from error
        finally:
            watch.doing = watch.waiting_for = None

    def status(self) -> Status:
        watch = self._watch
        doing = None if watch.doing is None else str(watch.doing)
        return Status(watch.progress, doing, watch.waiting_for, self._backend.peak_bytes())

    def _obey(self, command: Command) -> Any:
        self._watch.progress += 1
        self._watch.doing, self._watch.waiting_for = command[0], None
        return getattr(self, command[0])(*command[1:])

    def install(self, number: int, plan: WorkerPlan) -> None:
        self._arena.install(number, plan)

    def evict(self, number: int) -> None:
        self._arena.evict(number)

    def release(self, pause: int) -> None:
        self._arena.release(pause)

    def declare(self, types: Mapping[str, TensorType]) -> None:
        self._scope.declare(types)

    def forget(self, optimizer: int) -> None:
        self._scope.forget(optimizer)

    def held(self) -> tuple[str, ...]:
        return self._scope.names

    def write(self, arrays: Mapping[tuple[str, Layer], Array]) -> None:
        for key, array in arrays.items():
            self._backend.upload(self._scope.array(*key), array)

    def read(self, keys: Sequence[tuple[str, Layer]]) -> list[Array]:
        return [self._backend.download(self._scope.array(*key)) for key in keys]

    def add_gradient(self, name: str, gradient: Array) -> None:
        total = self._scope.array(name, GRADIENT)
        term = self._like(total)
        self._backend.upload(term, gradient)
        self._backend.xp.add(total, term, out=total)

    def prepare(self, names: tuple[str, ...], optimizer: int, rule: UpdateRule) -> None:
        """Allocate ahead of an update, which must not fail on one worker and succeed on another."""
        for number in range(rule.moments):
            self._scope.runs(names, (optimizer, number))

    def measure(self, names: tuple[str, ...]) -> float:
        return sum(map(self._backend.squared_norm, self._scope.runs(names, GRADIENT)), 0.0)

    def update(
        self,
        names: tuple[str, ...],
        optimizer: int,
        rule: UpdateRule,
        lr: float,
        step: int,
        scale: float,
    ) -> None:
        layers = [VALUE, GRADIENT, *((optimizer, number) for number in range(rule.moments))]
        runs = (self._scope.runs(names, layer) for layer in layers)
        for weight, gradient, *moments in zip(*runs, strict=True):
            self._backend.update(rule, lr, step, scale, weight, gradient, moments)

    def run(self, job: Job) -> Outcome:
        """Whatever this changes stands unless `roll_back` comes next."""
        backend, scope = self._backend, self._scope
        self._undo, self._undo_attempt = [], self._watch.attempt
        earlier = [self._keep(run) for run in scope.runs(job.accumulated, GRADIENT)]
        for run in scope.runs(job.written, VALUE):
            self._keep(run)
        for run in scope.runs(job.trained, GRADIENT):
            backend.clear(run)
        collected = {} if job.plan is None else self._arena.executor(job).run(job)
        for tie in job.ties:
            self._equalise(tie)
        if job.loss_scale != 1:
            for run in scope.runs(job.trained, GRADIENT):
                backend.xp.multiply(run, 1 / job.loss_scale, out=run)
        for run, saved in earlier:
            backend.xp.add(run, saved, out=run)
        self._watch.advance("the end of its pass")
        backend.finish()
        for name, array in collected.items():
            collected[name] = array if isinstance(array, np.ndarray) else backend.download(array)
        return Outcome(collected, self.measure(job.measured))

    def roll_back(self, attempt: int) -> None:
        with contextlib.suppress(Exception):  # or what a GPU put off would fail the next job
            self._backend.finish()
        if attempt == self._undo_attempt:
            for target, saved in self._undo:
                self._backend.xp.copyto(target, saved)
        self._undo = []

    def _keep(self, array: Array) -> tuple[Array, Array]:
        saved = self._like(array)
        self._backend.xp.copyto(saved, array)
        self._undo.append((array, saved))
        return array, saved

    def _like(self, array: Array) -> Array:
        buffer = self._backend.allocate(array.nbytes)
        return self._backend.window(buffer, 0, array.dtype, View.dense(array.shape))

    def _equalise(self, tie: Tie) -> None:
        """One holder adds in a fixed order and sends the sum back, so copies agree bit for bit."""
        array = self._scope.array(tie.name, GRADIENT if tie.is_gradient else VALUE)
        (first, *others), tag = tie.holders, Tag(self._watch.attempt, tie.message)
        doing = f"the exchange of {tie.name}"
        if self._index != first:
            self._watch.advance(doing, first)
            if tie.is_gradient:
                self._links[first].send(tag, [array])
            self._links[first].receive(tag, [array])
            return
        if tie.is_gradient:
            term = self._like(array)
            for other in others:
                self._watch.advance(doing, other)
                self._links[other].receive(tag, [term])
                self._backend.xp.add(array, term, out=array)
        for other in others:
            self._links[other].send(tag, [array])
