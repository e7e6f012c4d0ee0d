"""A store and one set of workers over their life: started, called, replaced and closed."""

from __future__ import annotations

import contextlib
import logging
import math
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TypeVar

from distrt import progress
from distrt.buffers import Role
from distrt.config import Config
from distrt.driver.call import Call
from distrt.driver.cluster import interrupts
from distrt.driver.cluster.inprocess import InProcessCluster
from distrt.driver.cluster.interface import Cluster
from distrt.driver.cluster.resources import fewer_workers
from distrt.driver.cluster.rpc import RpcClient
from distrt.driver.counters import Counters, OpenStep
from distrt.driver.execution import Execution, Pause
from distrt.driver.plans.cache import PlanCache
from distrt.driver.recovery import Recovery
from distrt.driver.state import updates
from distrt.driver.state.journal import Change, Forget, KeptCall
from distrt.driver.state.store import Assign, ClearGradients, ScaleGradients, Store
from distrt.driver.state.updates import Update
from distrt.errors import (
    ClosedError,
    ClusterError,
    ClusterLostError,
    DistrtError,
    GradientError,
    NoRoomError,
    ParameterLostError,
    WorkerLostError,
)
from distrt.ir.types import Array
from distrt.opset.dropout import random_stream
from distrt.scheduler.choice import CallSpec
from distrt.scheduler.report.plan import Plan

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_SECONDS_TO_STOP = 10.0  # for a worker in an op that was aborted, if it can be replaced
_SECONDS_FOR_SURVIVORS = 10.0  # they are there already, so placing them takes little time


class Session:
    """The workers start with the first use of `rpc`. The store has a source for every buffer."""

    def __init__(
        self,
        store: Store,
        config: Config,
        open_cluster: Callable[[], Cluster],
        counters: Counters,
        is_pipeline: bool = False,
    ) -> None:
        self.store, self.lock, self.config, self.counters = store, store.lock, config, counters
        self.is_pipeline, self.is_closing, self.is_closed = is_pipeline, False, False
        self.recovery = Recovery(store, config.max_failures)
        self.moments = 0  # for each weight, that plans leave room for
        self.open_step: OpenStep | None = None
        self.backward_passes = self.skipped_in_a_row = 0
        self.recent_attempts: list[int] = []  # of the last call, for its timeline
        self.recent_plan: Plan | None = None
        self._other_calls = 0  # than steps of generation
        self._open_cluster = open_cluster
        self._kinds_run: set[str] = set()
        self._were_lost = {name for name in store if store[name].sources[Role.VALUE] is None}
        self._rpc: RpcClient | None = None
        self._plans: PlanCache | None = None

    @property
    def rpc(self) -> RpcClient:
        if (rpc := self._rpc) is not None:
            return rpc
        with self.lock:
            self._require_open()
            with progress.task("Starting the workers"):
                return self._rpc or self._connect(self._own(self._open_cluster()))

    @property
    def plans(self) -> PlanCache:
        self._plans = self._plans or PlanCache(self.config, self.rpc, self.is_pipeline)
        return self._plans

    @property
    def cache_stamp(self) -> Hashable:
        """The workers' keys and values hold for as long as this stays the same."""
        return self.rpc, self.store.revision, self._other_calls

    def guard(self, action: Callable[[], Result]) -> Result:
        """Do `action` whole or not at all, despite other threads, signals and lost workers.

        It may be repeated, so it must change the store at most once, after its last wait.
        """

        def guarded() -> Result:
            while self.store.dropped_optimizers and not self.is_closed:
                self.store.forget(optimizer := self.store.dropped_optimizers.pop())
                if journal := self.recovery.journal:
                    journal.add(Forget(optimizer))
            return self.recovery.guard(self, action)

        with self.lock:
            return interrupts.uninterrupted(guarded)

    # Calls

    def run_program(self, call: Call, pause: Pause | None = None) -> Execution:
        """Run a call, and commit it. A backward pass goes on from `pause`, if that still can."""

        def run() -> Execution:
            self.rpc.drain()
            if pause is None:
                self.recent_attempts = []
            return self.finish(self.start(call, pause), is_new=call.stream is None)

        return self.guard(run)

    def start(self, call: Call, pause: Pause | None = None) -> Execution:
        """Only calls that change nothing may be in flight together."""
        prepared, counters = self.plans.prepared_for(call.spec, call.inputs), self.counters
        executable = self.plans.install(prepared, self.store)
        if call.must_be_finite and not executable.trained and not executable.input_gradients:
            raise GradientError("the loss depends on no parameter that is being trained")
        stream = call.stream
        if stream is None and executable.is_random:
            stream = random_stream(counters.seed, counters.random_calls)
            stream = random_stream(stream, call.depth) if call.depth else stream
        call = call._replace(stream=stream or 0, loss_scale=call.loss_scale or counters.loss_scale)
        if pause is not None and not pause.suits(self.rpc, prepared):
            pause.release()
            pause = None
        self.plans.gather(self.store)
        self._other_calls += not call.spec.decodes
        return Execution(call, prepared, self.store, pause)

    def finish(self, execution: Execution, is_new: bool) -> Execution:
        """A call that `is_new` uses up the random stream that it took."""
        changes = bool(execution.trained or execution.written)
        kept = self.recovery.keep(execution.call) if changes else None  # while the workers work
        self.wait_for(execution)
        execution.commit()
        if is_new and execution.is_random:
            self.counters.random_calls += 1
        if kept and execution.is_finite and (journal := self.recovery.journal):
            journal.add(kept, time.perf_counter() - execution.started)
        if not self.recovery.is_replaying:
            interrupts.point_of_no_return()
        return execution

    def wait_for(self, execution: Execution) -> None:
        """The first call of each kind is shown. Later ones are the user's to show."""
        kind = "forward pass" if execution.call.seeds is None else "step"
        if kind in self._kinds_run:
            execution.wait()
        else:
            with progress.task(f"Running the first {kind}"):
                execution.wait()
            self._kinds_run.add(kind)
        self.recent_attempts = [*self.recent_attempts[-31:], *execution.attempts]
        self.recent_plan = execution.summary

    def with_memory_needs(self, spec: CallSpec) -> CallSpec:
        """So that a plan counts the optimizer's state, and a pipeline's any earlier gradients."""
        if not spec.wanted:
            return spec
        accumulates = self.is_pipeline and not spec.wanted.isdisjoint(
            self.store.having(self.store, Role.GRADIENT)
        )
        if (spec.moments, spec.accumulates) == (self.moments, accumulates):
            return spec
        return replace(spec, moments=self.moments, accumulates=accumulates)

    def plan_for(self, spec: CallSpec, inputs: Mapping[str, Array]) -> Plan:
        return self.guard(
            lambda: self.plans.prepared_for(self.with_memory_needs(spec), inputs)
        ).summary

    def begin_step(self, statistics: list[str], has_backward: bool) -> None:
        """Before a call that trains, and that moves `statistics` with no update to go with it."""
        self._require_open()
        if not self.is_pipeline:
            return
        counters = self.counters
        step = self.open_step = self.open_step or OpenStep(counters.random_calls, counters.sizes)
        step.has_backward |= has_backward
        self.backward_passes += has_backward
        if unmoved := [(name, Role.VALUE) for name in statistics if name not in step.statistics]:
            found = self.guard(lambda: self.store.sources(unmoved))
            step.statistics |= {name: source for (name, _), source in found.items()}

    def abandon_step(self) -> None:
        """Its gradients have been thrown away, so a checkpoint need not go back to before it."""
        is_open = self.open_step is not None and self.open_step.has_backward
        if is_open and not self.store.having(self.store, Role.GRADIENT):
            self.open_step = None

    def go_on_from(self, counters: Counters) -> None:
        """Take up another session's counts. Its loss scale counts only from float16 to float16."""
        if (self.config.precision == "float16") != (counters.loss_scale != 1):
            counters = replace(counters, loss_scale=self.counters.loss_scale)
        self.counters, self.open_step, self.skipped_in_a_row = counters, None, 0

    def _require_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the pipeline is closed")

    # Other changes

    def apply(self, change: Assign | ClearGradients | ScaleGradients | Update) -> None:
        """An update may need the workers, and so `guard`. The others only change the records."""
        store = self.store
        if isinstance(change, Assign):
            store.assign(change)
        elif isinstance(change, ClearGradients):
            store.clear_gradients(change.names)
        elif isinstance(change, ScaleGradients):
            store.scale_gradients(*change)
        else:
            if unplaced := updates.prepare(store, change):
                self.apply(updates.at_driver(store, change._replace(names=unplaced)))
                change = change._replace(names=[n for n in change.names if store[n].placement])
            if not change.names:
                return
            updates.on_workers(store, change)
        self._record(change)

    def _record(self, change: Change) -> None:
        if journal := self.recovery.journal:
            journal.add(change)
        if not self.recovery.is_replaying:
            interrupts.point_of_no_return()

    # Recovery

    def replay(self, change: Change) -> None:
        interrupts.while_waiting()
        if isinstance(change, KeptCall):
            execution = self.finish(self.start(change.call()), is_new=False)
            if execution.pause:
                execution.pause.release()
        elif isinstance(change, Forget):
            self.store.forget(change.optimizer)
        else:
            self.apply(change)

    @progress.task("Replacing the workers")
    def replace_workers(self) -> None:
        """With as many as can be had, and a new plan if they are fewer."""
        rpc, plans = self.rpc, self.plans
        rpc.retire(WorkerLostError("the workers were lost, and have not been replaced"))
        cluster, config = interrupts.interruptible(
            lambda: self._restarted(rpc.cluster, plans.config)
        )
        if config is plans.config:
            plans.attach(self._connect(cluster))
            return
        self.store.vacate()
        self._plans = PlanCache(config, self._connect(cluster), self.is_pipeline)
        if plans.first_spec is not None:  # so that no update of the replay runs at the driver
            self._plans.install(self._plans.prepared(plans.first_spec), self.store)

    def report_recovery(self, seconds: float) -> None:
        self.rpc.cluster.publish("recoveries", self.recovery.failures)
        logger.warning("step %d: recovered in %.1f s", self.counters.step, seconds)

    def _restarted(self, cluster: Cluster, planned: Config) -> tuple[Cluster, Config]:
        count, config = len(cluster.workers), planned
        seconds = min(config.timeout, _SECONDS_FOR_SURVIVORS if self.is_closing else math.inf)
        while True:
            try:
                cluster.restart(config, count, seconds)
                return cluster, config
            except WorkerLostError:
                raise
            except ClusterError as error:
                if count == 1 or isinstance(error, ClusterLostError):
                    if not self.is_closing:
                        raise
                    return self._rescue(planned, error)
                count, seconds = count - 1, min(seconds, _SECONDS_FOR_SURVIVORS)
                logger.warning("Planning again for %d workers: %s", count, error)
                config = self._for_fewer(planned, count)

    def _for_fewer(self, config: Config, count: int) -> Config:
        """Where the division of the batch changes the result, it stays as it was."""
        plans = self.plans
        config = fewer_workers(config, [one.kind for one in self.rpc.cluster.devices], count)
        if config.batch_coupling == "per_microbatch" and plans.first_spec is not None:
            plan = plans.prepared(plans.first_spec).summary
            return config.replace(microbatches=plan.microbatches * plan.replicas)
        return config

    def _rescue(self, config: Config, error: ClusterError) -> tuple[Cluster, Config]:
        """With no cluster left, this process replays the last steps, to keep the weights."""
        logger.warning("Rebuilding the weights in this process: %s", error)
        unset = {"resources": None, "memory_limit": None, "placement": "pack", "threads": "auto"}
        config = self._for_fewer(config, 1).replace(cluster="inprocess", device="cpu", **unset)
        self._close_cluster()
        return self._own(InProcessCluster(config, "cpu")), config

    def _own(self, cluster: Cluster) -> Cluster:
        self._close_cluster = weakref.finalize(self, cluster.close)
        self._close_cluster.atexit = False
        return cluster

    def _connect(self, cluster: Cluster) -> RpcClient:
        seconds_to_stop = _SECONDS_TO_STOP if self.recovery.is_on else math.inf
        self._rpc = self.store.rpc = RpcClient(cluster, self.config.timeout, seconds_to_stop)
        return self._rpc

    # Closing

    def close(self, discard: bool = False) -> None:
        """Give every buffer a source, and end the workers. Raises if weights were lost.

        With no room for the sources it stays open. With `discard` it makes none.
        """

        def close() -> None:
            interrupts.point_of_no_return()
            self.is_closing = True
            try:
                cause = None if discard else self._collect()
            except NoRoomError:
                self.is_closing = False
                raise
            finally:
                lost = self._end() if self.is_closing else []
            if lost and not discard:
                raise ParameterLostError(
                    f"{len(lost)} parameters were lost with their workers, such as {lost[0]!r}. "
                    "Restore a checkpoint, or give them values again with set_state_dict."
                ) from cause

        with self.lock:
            if not self.is_closed:
                interrupts.uninterrupted(close)

    def _collect(self) -> Exception | None:
        """Returns why some buffers may have no source."""
        store = self.store
        try:
            if store.unsaved(store.buffers(store)):
                self.guard(lambda: store.snapshot(store.buffers(store)))
            return None
        except NoRoomError:
            if any(store[name].needs_workers(kind) for name, kind in store.buffers(store)):
                raise
            return None  # a checkpoint in an object store has it all
        except DistrtError as error:
            for worker in range(len(self.rpc.cluster.workers)):  # a survivor may have a copy
                held = [name for name in store if worker in store[name].placement]
                loaded = [(n, kind) for n, kind in store.buffers(held) if kind in store[n].loaded]
                values = [one for one in loaded if one[1] is Role.VALUE]
                for some in (values, loaded):  # weights have copies where their state has none
                    with contextlib.suppress(DistrtError):
                        store.snapshot(some, [worker])
            return error

    def _end(self) -> list[str]:
        """Returns the names of the parameters that these workers took with them."""
        store, rpc, self._rpc, self._plans = self.store, self._rpc, None, None
        self.is_closed, self.store, self.open_step = True, Store(), None
        self.recovery.end()
        if rpc is None:
            return []
        store.vacate()
        missing = [(n, kind) for n, kind in store.buffers(store) if store[n].sources[kind] is None]
        store.assign(Assign({(n, kind): None for n, kind in missing if kind is not Role.VALUE}))
        rpc.retire(ClosedError("the pipeline is closed"))
        with progress.task("Ending the workers"):
            self._close_cluster()
        return [
            name for name, kind in missing if kind is Role.VALUE and name not in self._were_lost
        ]
