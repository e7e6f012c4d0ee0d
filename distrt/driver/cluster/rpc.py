"""Call workers without ever hanging on them."""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrt.driver.cluster import interrupts
from distrt.driver.cluster.interface import Cluster
from distrt.errors import DistrtError, StalledError, extend_message
from distrt.executable import Command, Order, Status
from distrt.workers.steps import OperationError

_LONGEST_LOOK = 1.0  # seconds between looks at a slow call
_SECONDS_TO_NOTICE_INTERRUPT = 0.1
_LINKED = ("run", "time_link")  # the commands that use links


@dataclass(eq=False)
class Ticket:
    """A call that has been started."""

    attempt: int
    queued: dict[int, int]  # by worker: how many commands had ever been queued for it
    handles: list[Any] = field(default_factory=list)
    outcome: dict[int, Any] | BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return isinstance(self.outcome, BaseException)


class RpcClient:
    """A command that gives nothing back is queued, and rides on the worker's next call."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self.cluster, self._timeout = cluster, timeout
        self._lock = threading.RLock()
        self._refusal: DistrtError | None = None
        self._queues: list[list[Command]] = [[] for _ in cluster.workers]
        self._confirmed = [0] * len(self._queues)
        self._attempt = -1
        self._is_unsettled = False
        self._in_flight: deque[Ticket] = deque()

    def queue(self, workers: Iterable[int], *command: Any) -> None:
        """Takes no lock, so a finalizer may call it."""
        for worker in workers:
            self._queues[worker].append(command)

    def queue_all(self, *command: Any) -> None:
        self.queue(range(len(self._queues)), *command)

    def ask(self, worker: int, *command: Any) -> Any:
        return self.call({worker: command})[worker]

    def call(self, commands: Mapping[int, Command]) -> dict[int, Any]:
        with self._lock:
            self.drain()
            return self.finish(self.start(commands))

    def start(self, commands: Mapping[int, Command]) -> Ticket:
        """Several calls may be in flight only if all are jobs."""
        with self._lock, interrupts.held_back():
            if self._refusal:
                raise copy.copy(self._refusal)
            if self._is_unsettled and any(command[0] in _LINKED for command in commands.values()):
                # A worker still in the aborted attempt would take the next one's notes for stale.
                self.call(dict.fromkeys(commands, ("held",)))
                self._is_unsettled = False
            self._attempt += 1
            queued = {worker: tuple(self._queues[worker]) for worker in commands}
            ticket = Ticket(
                self._attempt, {w: self._confirmed[w] + len(q) for w, q in queued.items()}
            )
            try:
                self._in_flight.append(ticket)
                for worker, command in commands.items():
                    order = Order(ticket.attempt, self._confirmed[worker], queued[worker], command)
                    ticket.handles.append(self.cluster.submit(worker, order))
            except BaseException as error:
                self._give_up(error)
                raise
            return ticket

    def finish(self, ticket: Ticket) -> dict[int, Any]:
        """The workers' results. If any fails, all are stopped and their jobs are rolled back."""
        with self._lock:
            while ticket.outcome is None:
                self._finish_oldest()
        if isinstance(error := ticket.outcome, OperationError):
            located = extend_message(error.error, f"\n  raised by {error.place}")
            raise located from error.error.__cause__
        if isinstance(ticket.outcome, BaseException):
            raise ticket.outcome
        return ticket.outcome

    def drain(self) -> None:
        with self._lock:
            while self._in_flight:
                self._finish_oldest()

    def undo(self, ticket: Ticket) -> None:
        self.queue(ticket.queued, "roll_back", ticket.attempt)

    def retire(self, reason: DistrtError) -> None:
        """The cluster is about to be closed or restarted. Calls fail with `reason` from now on."""
        with self._lock:
            self._refusal = copy.copy(reason)
            self._give_up(reason)

    @interrupts.held_back()
    def _finish_oldest(self) -> None:
        ticket = self._in_flight[0]
        try:
            results = self._await(ticket.handles)
        except (KeyboardInterrupt, SystemExit, StalledError) as error:
            self._give_up(error)
            raise
        except BaseException as error:
            self._give_up(error)
            return
        ticket.outcome = dict(zip(ticket.queued, results, strict=True))
        self._in_flight.popleft()
        for worker, total in ticket.queued.items():
            done = slice(total - self._confirmed[worker])
            self._confirmed[worker], self._queues[worker][done] = total, []

    def _give_up(self, error: BaseException) -> None:
        while self._in_flight:
            ticket, self._is_unsettled = self._in_flight.popleft(), True
            ticket.outcome = error
            self.undo(ticket)
            self.cluster.abort(ticket.attempt, ticket.handles)

    def _await(self, handles: Sequence[Any]) -> list[Any]:
        look = min(_LONGEST_LOOK, self._timeout / 4)
        seen: list[Any] = []
        since = time.monotonic()
        while (results := self._wait(handles, look)) is None:
            statuses = self.cluster.statuses()
            now = [status and status[:2] for status in statuses]
            # A worker that answers only now and then has not made progress by that.
            if not seen or any(new and new != old for new, old in zip(now, seen, strict=True)):
                seen = [new or old for new, old in zip(now, seen or now, strict=True)]
                since = time.monotonic()
            elif time.monotonic() - since > self._timeout:
                raise StalledError(_stall_report(statuses, self._timeout))
        return results

    def _wait(self, handles: Sequence[Any], seconds: float) -> list[Any] | None:
        deadline, step = time.monotonic() + seconds, min(seconds, _SECONDS_TO_NOTICE_INTERRUPT)
        while (results := self.cluster.wait(handles, step)) is None:
            interrupts.while_waiting()
            if time.monotonic() >= deadline:
                break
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
