"""One worker: the same code in a Ray actor and in a thread of the driver."""

from __future__ import annotations

import contextlib
import resource
import sys
import threading
from collections import ChainMap, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from distrt.errors import OutOfMemoryError
from distrt.executable import Command, Job, Order, Outcome, Probe, Span, Status, WorkerPlan
from distrt.ir.stopping import STOP_CHECK
from distrt.ir.types import Array, TensorType
from distrt.kernels.backend import Backend, copy_of, empty_like
from distrt.opset.updates import UpdateRule
from distrt.schedule import Action
from distrt.workers import profile
from distrt.workers.arena import Arena
from distrt.workers.collectives import Exchange
from distrt.workers.scope import GRADIENT, VALUE, BufferKind, Scope
from distrt.workers.steps import OperationError, Turn
from distrt.workers.thread_limit import set_threads, threads_for_now
from distrt.workers.transport.link import Link
from distrt.workers.transport.local import LocalLink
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

    def __init__(self, index: int, backend: Backend, links: dict[int, Link], watch: Watch):
        self._index, self._backend, self._watch = index, backend, watch
        # Not a copy, since links between threads open on first use.
        self._links = ChainMap[int, Link]({index: LocalLink(backend)}, links)
        self._lock = threading.Lock()
        self._recent: deque[tuple[int, list[tuple[Action, float, float]]]] = deque(maxlen=32)
        self._earlier_peak = 0
        self._scope = Scope(backend)
        self._arena = Arena(backend, self._scope, self._links, watch)
        self._undo: list[tuple[Array, Array]] = []  # arrays that the last job changed, as they were
        self._undo_attempt = -1
        self._queued_done = 0

    def execute(self, order: Order) -> Any:
        """An order that was given up may come late, by another route than its successor."""
        with self._lock:
            return self._execute(order) if order.attempt >= self._watch.attempt else None

    def _execute(self, order: Order) -> Any:
        watch = self._watch
        watch.attempt = order.attempt
        STOP_CHECK.set(watch.check)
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
            place = f" at {error.place}" if isinstance(error, OperationError) else ""
            raise OutOfMemoryError(
                f"{self._role_in(order.command)} ran out of memory{place} ({cause}). Use more "
                "micro-batches or stages, a smaller batch, train_step in place of eager calls, or "
                "a lower precision."
            ) from error
        finally:
            watch.doing = watch.waiting_for = None

    def _role_in(self, command: Command) -> str:
        """Such as "stage 0 and stage 3 on worker 2"."""
        stages = self._arena.stages(command[1].plan) if command[0] == "run" else []
        listed = " and ".join(f"stage {stage}" for stage in stages)
        return f"{listed} on worker {self._index}" if stages else f"worker {self._index}"

    def status(self) -> Status:
        watch = self._watch
        doing = None if watch.doing is None else str(watch.doing)
        peak = max(self._earlier_peak, self._backend.peak_bytes())
        peak += sum(link.shared_bytes for link in self._links.values())
        unit = 1 if sys.platform == "darwin" else 1024
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return Status(watch.progress, doing, watch.waiting_for, peak, resident)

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

    def write(self, arrays: Mapping[tuple[str, BufferKind], Array]) -> None:
        for key, array in arrays.items():
            self._backend.upload(self._scope.array(*key), array)

    def read(self, keys: Sequence[tuple[str, BufferKind]]) -> list[Array]:
        return [self._backend.download(self._scope.array(*key)) for key in keys]

    def add_gradient(self, name: str, gradient: Array) -> None:
        total = self._scope.array(name, GRADIENT)
        term = empty_like(self._backend, total)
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

    def run(self, job: Job, fed: Mapping[str, Array], stream: int, pause: int | None) -> Outcome:
        """Whatever this changes stands unless `roll_back` comes next.

        `stream` is for dropout. `pause` names the activations that one part leaves for the next.
        """
        backend, scope = self._backend, self._scope
        self._undo, self._undo_attempt = [], self._watch.attempt
        earlier = [self._keep(run) for run in scope.runs(job.accumulated, GRADIENT)]
        for run in scope.runs(job.written, VALUE):
            self._keep(run)
        for run in scope.runs(job.trained, GRADIENT):
            backend.clear(run)
        turn = Turn(fed, stream)
        self._recent.append((self._watch.attempt, turn.passes))
        exchange = Exchange(self._index, scope, backend, self._links, self._watch)
        if job.plan is not None:
            executor = self._arena.executor(job.plan, job.part, pause)
            executor.run(job.part, turn, exchange.early_sends(job.ties))
        for group in job.ties:
            exchange.all_reduce(group)
        if job.loss_scale != 1:
            for run in scope.runs(job.trained, GRADIENT):
                backend.xp.multiply(run, 1 / job.loss_scale, out=run)
        for run, saved in earlier:
            backend.xp.add(run, saved, out=run)
        self._watch.advance("the end of its pass")
        backend.finish()
        collected = {
            name: array if isinstance(array, np.ndarray) else backend.download(array)
            for name, array in turn.collected.items()
        }
        busy = sum(end - start for _, start, end in turn.passes)
        return Outcome(collected, self.measure(job.measured), busy)

    def roll_back(self, attempt: int) -> None:
        with contextlib.suppress(Exception):  # or what a GPU put off would fail the next job
            self._backend.finish()
        if attempt == self._undo_attempt:
            for target, saved in self._undo:
                self._backend.xp.copyto(target, saved)
        self._undo = []

    def spans(self, attempts: Sequence[int]) -> list[Span]:
        recent = (passes for attempt, passes in self._recent if attempt in attempts)
        return [Span(action, self._index, *times) for one in recent for action, *times in one]

    def limit_threads(self, threads: int) -> None:
        set_threads(threads)

    def time_ops(self, probes: Sequence[Probe], threads: int | None) -> list[Any]:
        with self._profiling(threads):
            return profile.time_ops(self._backend, probes)

    def time_memory(self, threads: int | None) -> float:
        with self._profiling(threads):
            return profile.memory_speed(self._backend)

    def time_link(self, peer: int) -> float:
        with self._profiling(None):
            link, attempt = self._links[peer], self._watch.attempt
            return profile.link_speed(self._backend, link, attempt, self._index < peer)

    @contextlib.contextmanager
    def _profiling(self, threads: int | None) -> Iterator[None]:
        self._earlier_peak = max(self._earlier_peak, self._backend.peak_bytes())
        with threads_for_now(threads) if threads else contextlib.nullcontext():
            yield
        self._backend.forget_peak()

    def _keep(self, array: Array) -> tuple[Array, Array]:
        self._undo.append((array, copy_of(self._backend, array)))
        return self._undo[-1]
