"""One set of workers over its life: started, given parameters, replaced when lost, and closed."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from distrt.config import Config
from distrt.driver.cluster import Cluster
from distrt.driver.dispatch import Dispatcher
from distrt.driver.journal import Change, Journal
from distrt.driver.parameters import Parameter, bring_home, fetch_records
from distrt.driver.planner import Planner
from distrt.driver.seats import fewer_workers
from distrt.errors import (
    ClosedError,
    ClusterError,
    RestoredError,
    StalledError,
    WorkerLostError,
)
from distrt.ops.storage import Record
from distrt.scheduler.report import Plan

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_FIRST_LOSS_SCALE, _STEPS_TO_GROW_SCALE = 2.0**16, 2000  # as in torch.amp
_FAILURES_WITH_CHECKPOINTS = 3


@dataclass
class Counters:
    """All of a run's state that is not arrays."""

    seed: int
    loss_scale: float
    step: int = 0
    random_calls: int = 0
    finite_steps: int = 0  # since the last overflow


class Runner:
    """The workers start with the first use of `dispatcher`."""

    def __init__(
        self, config: Config, open_cluster: Callable[[], Cluster], measures: bool = False
    ) -> None:
        self.config, self._open_cluster, self._measures = config, open_cluster, measures
        self.lock = threading.RLock()
        self.parameters: Mapping[str, Parameter] = {}  # those that it may be asked to hold
        scale = _FIRST_LOSS_SCALE if config.precision == "float16" else 1.0
        self.counters = Counters(config.seed, scale)
        self.after_update: Callable[[int], None] = lambda optimizer: None
        self.recent_attempts: list[int] = []  # of the last call, for its timeline
        self.recent_plan: Plan | None = None
        self.failures = 0
        self.is_closed = False
        default = _FAILURES_WITH_CHECKPOINTS if config.checkpoint_dir else 0
        self._most_failures = default if config.max_failures == "auto" else config.max_failures
        self._dispatcher: Dispatcher | None = None
        self._planner: Planner | None = None
        self._journal: Journal | None = None
        self._is_guarded = self._is_replaying = False

    @property
    def dispatcher(self) -> Dispatcher:
        if (dispatcher := self._dispatcher) is not None:
            return dispatcher
        with self.lock:
            if self.is_closed:
                raise ClosedError("the pipeline is closed")
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(self._open_cluster(), self.config.timeout)
            return self._dispatcher

    @property
    def planner(self) -> Planner:
        dispatcher = self.dispatcher
        self._planner = self._planner or Planner(self.config, dispatcher, self._measures)
        return self._planner

    def queue(self, *command: object) -> None:
        """For every worker, if there are any. Takes no lock, so a finalizer may call it."""
        if (dispatcher := self._dispatcher) is not None:
            dispatcher.queue_all(*command)

    def rescale(self, overflowed: bool) -> None:
        """Adapt float16's loss scale to how a step went."""
        if self.config.precision == "float16":
            counters = self.counters
            counters.finite_steps = 0 if overflowed else counters.finite_steps + 1
            if overflowed:
                counters.loss_scale = max(1.0, counters.loss_scale / 2)
            elif counters.finite_steps % _STEPS_TO_GROW_SCALE == 0:
                counters.loss_scale *= 2

    @property
    def is_journaling(self) -> bool:
        return self._journal is not None and not self._is_replaying

    def record(self, change: Change, nbytes: int = 0, is_step: bool = False) -> None:
        """Keep a way to repeat what has just changed the parameters."""
        if self._journal is not None and not self._is_replaying:
            self._journal.add(change, nbytes, is_step)

    def snapshot(self) -> Mapping[str, Record]:
        """A copy of all the parameters' state, from which any later recovery starts."""
        records = fetch_records(self.dispatcher, self.parameters.values())
        if self._most_failures:
            self._journal = Journal(records)
        return records

    def load(self, records: Mapping[str, Record]) -> None:
        """Put `records` in the place of all that the workers hold."""
        self.dispatcher.drain()
        for name, parameter in self.parameters.items():
            for optimizer in parameter.held_moments:
                self.queue("forget", optimizer)
            parameter.reset(records[name])
        self.planner.attach(self.dispatcher)
        if self._most_failures and not self._is_replaying:
            self._journal = Journal(records)

    def surviving(self, action: Callable[[], Result], is_eager: bool = False) -> Result:
        """Do `action`. If workers are lost, rebuild them as they were before it, and do it again.

        An eager action is not repeated, since the calls before it may have lost their activations.
        """
        with self.lock:
            if self._is_guarded or self.is_closed or not self._most_failures:
                return action()
            self._is_guarded = True
            try:
                return self._guarded(action, is_eager)
            finally:
                self._is_guarded = False

    def close(self) -> None:
        """Bring the parameters home, and end the workers."""
        with self.lock:
            if (dispatcher := self._dispatcher) is None:
                self.is_closed = True
                return
            try:
                if self._journal is not None and self.failures <= self._most_failures:
                    self._bring_home_or_recover()
                if lost := bring_home(self.dispatcher, self.parameters.values()):
                    logger.error("%d parameters were lost, such as %r.", len(lost), lost[0])
            finally:
                for parameter in self.parameters.values():
                    if parameter.holders:  # after an interrupt
                        parameter.reset(None)
                self.dispatcher.retire(ClosedError("the pipeline is closed"))
                self.is_closed = True
                self._dispatcher = self._planner = self._journal = None
                self.after_update = lambda optimizer: None
                dispatcher.cluster.close()

    def _bring_home_or_recover(self) -> None:
        try:
            self.load(self.surviving(self.snapshot))
        except (ClusterError, StalledError) as error:
            logger.error("Cannot recover the parameters: %s", error)

    def _guarded(self, action: Callable[[], Result], is_eager: bool) -> Result:
        while True:
            counters, journal = replace(self.counters), self._journal
            mark = len(journal.changes) if journal else 0
            try:
                if journal is None or (journal.is_full and not is_eager):
                    self.snapshot()
                return action()
            except (WorkerLostError, StalledError) as error:
                if self._journal is None:
                    raise
                del self._journal.changes[mark if self._journal is journal else 0 :]
                self._recover(error, self._journal, counters)
                if is_eager:
                    raise self.restored_error() from error

    def restored_error(self) -> RestoredError:
        return RestoredError(
            f"a worker was lost, and the pipeline has been restored to step {self.counters.step}. "
            "Saved activations are gone: run this step again from its forward pass."
        )

    def _recover(self, error: Exception, journal: Journal, counters: Counters) -> None:
        start = time.monotonic()
        while True:
            self.failures += 1
            if self.failures > self._most_failures:
                error.add_note(f"That is one more than max_failures={self._most_failures}.")
                raise error
            logger.warning("step %d: replacing the workers: %s", counters.step, error)
            self._is_replaying = True
            try:
                self._restart(error)
                self.load(journal.records)
                for change in journal.changes:
                    change()
                break
            except (WorkerLostError, StalledError) as again:
                error = again
            except BaseException:
                self._lose_everything()
                raise
            finally:
                self._is_replaying, self.counters = False, replace(counters)
        self.dispatcher.cluster.publish("recoveries", self.failures)
        logger.warning("step %d: recovered in %.1f s", counters.step, time.monotonic() - start)

    def _restart(self, reason: Exception) -> None:
        """With as many workers as can be had, and a new plan if they are fewer."""
        cluster = self.dispatcher.cluster
        self.dispatcher.retire(reason)
        self._lose_everything()
        count = len(cluster.workers)
        config = self.config if self._planner is None else self._planner.config
        while True:
            try:
                cluster.restart(config, count)
                break
            except ClusterError as error:
                if count == 1 or isinstance(error, WorkerLostError):
                    raise
                count -= 1
                logger.warning("Planning again for %d workers: %s", count, error)
                config = fewer_workers(config, count)
        self._dispatcher = Dispatcher(cluster, self.config.timeout)
        if self._planner is None or config is not self._planner.config:
            self._planner = Planner(config, self._dispatcher, self._measures)

    def _lose_everything(self) -> None:
        """Half-rebuilt weights must never be shown."""
        for parameter in self.parameters.values():
            parameter.reset(None)
