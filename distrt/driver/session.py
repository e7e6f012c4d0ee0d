"""One set of workers over its life: started, given parameters, replaced when lost, and closed."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from distrt.config import Config
from distrt.driver.cluster import interrupts
from distrt.driver.cluster.interface import Cluster
from distrt.driver.cluster.resources import SECONDS_FOR_SURVIVORS, fewer_workers
from distrt.driver.cluster.rpc import RpcClient
from distrt.driver.plans.cache import Planner
from distrt.driver.recovery import Recovery
from distrt.driver.state.store import Parameter, bring_home, fetch_records
from distrt.errors import (
    ClosedError,
    ClusterError,
    ClusterLostError,
    DistrtError,
    StalledError,
    WorkerLostError,
)
from distrt.scheduler.report.plan import Plan
from distrt.tracing.storage import Record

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


class Session:
    """The workers start with the first use of `dispatcher`."""

    def __init__(
        self, config: Config, open_cluster: Callable[[], Cluster], is_pipeline: bool = False
    ) -> None:
        self.config, self._open_cluster, self.is_pipeline = config, open_cluster, is_pipeline
        self.lock = threading.RLock()
        # Those that it may be asked to hold. They refer to it, and a cycle would delay freeing.
        self.parameters = weakref.WeakValueDictionary[str, Parameter]()
        scale = _FIRST_LOSS_SCALE if config.precision == "float16" else 1.0
        self.counters = Counters(config.seed, scale)
        self.after_update: Callable[[int], None] = lambda optimizer: None
        self.recent_attempts: list[int] = []  # of the last call, for its timeline
        self.recent_plan: Plan | None = None
        self.is_closed = False
        default = _FAILURES_WITH_CHECKPOINTS if config.checkpoint_dir else 0
        self.recovery = Recovery(default if config.max_failures == "auto" else config.max_failures)
        self._rpc: RpcClient | None = None
        self._planner: Planner | None = None

    @property
    def failures(self) -> int:
        return self.recovery.failures

    @property
    def rpc(self) -> RpcClient:
        if (rpc := self._rpc) is not None:
            return rpc
        with self.lock:
            if self.is_closed:
                raise ClosedError("the pipeline is closed")
            if self._rpc is None:
                cluster = self._open_cluster()
                self._close_cluster = weakref.finalize(self, cluster.close)
                self._close_cluster.atexit = False
                self._rpc = RpcClient(cluster, self.config.timeout)
            return self._rpc

    @property
    def planner(self) -> Planner:
        rpc = self.rpc
        self._planner = self._planner or Planner(self.config, rpc, self.is_pipeline)
        return self._planner

    def queue(self, *command: object) -> None:
        """For every worker, if there are any. Takes no lock, so a finalizer may call it."""
        if (rpc := self._rpc) is not None:
            rpc.queue_all(*command)

    def rescale(self, overflowed: bool) -> None:
        """Adapt float16's loss scale to how a step went."""
        if self.config.precision == "float16":
            counters = self.counters
            counters.finite_steps = 0 if overflowed else counters.finite_steps + 1
            if overflowed:
                counters.loss_scale = max(1.0, counters.loss_scale / 2)
            elif counters.finite_steps % _STEPS_TO_GROW_SCALE == 0:
                counters.loss_scale *= 2

    def snapshot(self) -> Mapping[str, Record]:
        """A copy of all the parameters' state, from which any later recovery starts."""
        records = fetch_records(self.rpc, self.parameters.values())
        self.recovery.start_from(records)
        return records

    def load(self, records: Mapping[str, Record]) -> None:
        """Put `records` in the place of all that the workers hold."""
        self.rpc.drain()
        with interrupts.held_back():
            for optimizer in {
                key for one in self.parameters.values() for key in [*one.held_moments]
            }:
                self.queue("forget", optimizer)
            for name, parameter in self.parameters.items():
                parameter.reset(records[name])
            self.planner.attach(self.rpc)
            self.recovery.start_from(records)

    def surviving(self, action: Callable[[], Result], is_eager: bool = False) -> Result:
        """Do `action`. If workers are lost, rebuild them as they were before it, and do it again.

        An eager action is not repeated, since the calls before it may have lost their activations.
        """
        with self.lock:
            return self.recovery.guard(self, action, is_eager)

    def abandon_workers(self, reason: DistrtError) -> None:
        """Stop using them, and count every parameter as lost."""
        self.rpc.retire(reason)
        for parameter in self.parameters.values():
            parameter.reset(None)

    def replace_workers(self) -> None:
        """With as many as can be had, and a new plan if they are fewer."""
        cluster, planned = self.rpc.cluster, self.planner.config
        config, count = planned, len(cluster.workers)
        while True:
            try:
                wait = config.timeout if config is planned else SECONDS_FOR_SURVIVORS
                cluster.restart(config, count, min(wait, config.timeout))
                break
            except ClusterError as error:
                if count == 1 or isinstance(error, WorkerLostError | ClusterLostError):
                    raise
                count -= 1
                logger.warning("Planning again for %d workers: %s", count, error)
                config = fewer_workers(config, count)
        self._rpc = RpcClient(cluster, self.config.timeout)
        if config is not planned:
            self._planner = Planner(config, self._rpc, self.is_pipeline)

    def close(self) -> None:
        """Bring the parameters home, and end the workers."""
        with self.lock, interrupts.held_back(through_waits=True):
            try:
                if self._rpc is not None:
                    self._bring_home()
            finally:
                self._end()

    def _bring_home(self) -> None:
        if self.recovery.journal is not None:
            try:
                self.load(self.surviving(self.snapshot))
            except (ClusterError, StalledError) as error:
                logger.error("Cannot recover the parameters: %s", error)
        bring_home(self.rpc, list(self.parameters.values()))

    def _end(self) -> None:
        rpc, self._rpc, self._planner = self._rpc, None, None
        self.is_closed, self.after_update = True, lambda optimizer: None
        self.recovery.turn_off()
        if rpc is None:
            return
        if lost := [one for one in self.parameters.values() if one.home is None]:
            logger.error("%d parameters were lost, such as %r.", len(lost), lost[0].name)
        for parameter in lost:
            parameter.reset(None)
        rpc.retire(ClosedError("the pipeline is closed"))
        self._close_cluster()
