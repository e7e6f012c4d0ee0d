"""Call workers without ever hanging on them."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from distrt.driver.cluster import Cluster
from distrt.errors import ClosedError, StalledError, extend_message
from distrt.plan import Command, Order, Status
from distrt.workers.executor import OperationError

_LONGEST_LOOK = 1.0  # seconds between looks at a slow call


class Dispatcher:
    """A command that gives nothing back is queued, and rides on the worker's next call."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self.cluster, self._timeout = cluster, timeout
        self.lock = threading.RLock()
        self.is_closed = False
        self._queues: list[list[Command]] = [[] for _ in cluster.workers]
        self._confirmed = [0] * len(self._queues)
        self._attempts = itertools.count()
        self.last_attempt = -1  # that succeeded
        self._unsettled: list[Any] = []  # calls that were aborted and may still be running

    def queue(self, workers: Iterable[int], *command: Any) -> None:
        """Takes no lock, so a finalizer may call it."""
        for worker in workers:
            self._queues[worker].append(command)

    def ask(self, worker: int, *command: Any) -> Any:
        return self.call({worker: command})[worker]

    def call(self, commands: Mapping[int, Command]) -> dict[int, Any]:
        """The workers' results. If any fails, all are stopped and their jobs are rolled back."""
        with self.lock:
            if self.is_closed:
                raise ClosedError("the pipeline is closed")
            self._settle()
            attempt, handles = next(self._attempts), []
            queued = {worker: tuple(self._queues[worker]) for worker in commands}
            try:
                for worker, command in commands.items():
                    order = Order(attempt, self._confirmed[worker], queued[worker], command)
                    handles.append(self.cluster.submit(worker, order))
                results = self._await(handles)
            except BaseException as error:
                self._unsettled = handles
                self.undo(commands, attempt)
                self.cluster.abort(attempt)
                if isinstance(error, OperationError):
                    located = extend_message(error.error, f"\n  raised by {error.place}")
                    raise located from error.error.__cause__
                raise
            self.last_attempt = attempt
            for worker, sent in queued.items():
                rest = self._queues[worker]
                self._confirmed[worker], rest[: len(sent)] = self._confirmed[worker] + len(sent), []
            return dict(zip(commands, results, strict=True))

    def undo(self, workers: Iterable[int], attempt: int) -> None:
        self.queue(workers, "roll_back", attempt)

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            self.cluster.close()

    def _settle(self) -> None:
        while self._unsettled:
            try:
                self._await(self._unsettled[-1:])
            except StalledError:
                raise
            except Exception:  # the attempt's first error has been reported
                pass
            self._unsettled.pop()

    def _await(self, handles: Sequence[Any]) -> list[Any]:
        look = min(_LONGEST_LOOK, self._timeout / 4)
        seen: list[Any] = []
        since = time.monotonic()
        while (results := self.cluster.wait(handles, look)) is None:
            statuses = self.cluster.statuses()
            now = [status and status[:2] for status in statuses]
            # A worker that answers only now and then has not made progress by that.
            if not seen or any(new and new != old for new, old in zip(now, seen, strict=True)):
                seen = [new or old for new, old in zip(now, seen or now, strict=True)]
                since = time.monotonic()
            elif time.monotonic() - since > self._timeout:
                raise StalledError(_stall_report(statuses, self._timeout))
        return results


def _stall_report(statuses: Sequence[Status | None], timeout: float) -> str:
    def describe(status: Status | None) -> str:
        if status is None:
            return "does not answer"
        if status.doing is None:
            return "has finished"
        if status.waiting_for is None:
            return f"is stuck at {status.doing}"
        return f"waits for worker {status.waiting_for}, at {status.doing}"

    lines = "".join(f"\n  worker {index} {describe(one)}" for index, one in enumerate(statuses))
    return f"no progress for {timeout:g} s; if the work is only slow, raise `timeout`.{lines}"
