"""Call workers without ever hanging on them."""

from __future__ import annotations

import contextlib
import copy
import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from distrt.driver.cluster import interrupts
from distrt.driver.cluster.interface import Cluster
from distrt.driver.cluster.slow_call import SlowCall
from distrt.errors import DistrtError, StalledError, WorkerLostError, extend_message
from distrt.protocol import Command, Order, Ping, Queued, RollBack, Status
from distrt.workers.steps import OperationError

Answer = TypeVar("Answer")
_LONGEST_LOOK = 1.0  # seconds between looks at a slow call
_SECONDS_TO_NOTICE_INTERRUPT = 0.1


@dataclass(eq=False)
class Ticket(Generic[Answer]):
    """A call that has been started."""

    attempt: int
    queued: dict[int, int]  # by worker: how many commands had ever been queued for it
    handles: list[Any] = field(default_factory=list)
    outcome: dict[int, Answer] | BaseException | None = None
    is_bystander: bool = False  # it was given up because an earlier call failed

    @property
    def has_failed(self) -> bool:
        return isinstance(self.outcome, BaseException)


class RpcClient:
    """Commands that return nothing may be queued. They are sent with the worker's next call, and
    sent again until one succeeds. Its callers hold the session's lock, except in `queue`.

    A worker that has not stopped `seconds_to_stop` after an abort counts as lost.
    """

    def __init__(self, cluster: Cluster, timeout: float, seconds_to_stop: float) -> None:
        self.cluster, self._timeout, self._seconds_to_stop = cluster, timeout, seconds_to_stop
        self._refusal: DistrtError | None = None
        self._queues: list[list[Queued]] = [[] for _ in cluster.workers]
        self._confirmed = [0] * len(self._queues)
        self._attempt = -1
        self._aborted: set[int] = set()  # workers that may still be in an attempt that was given up
        self._in_flight: deque[Ticket[Any]] = deque()

    def queue(self, workers: Iterable[int], command: Queued) -> None:
        """A finalizer may call this."""
        for worker in workers:
            self._queues[worker].append(command)

    def call(self, commands: Mapping[int, Command[Answer]]) -> dict[int, Answer]:
        def round_trip() -> dict[int, Answer]:
            self.drain()
            return self.finish(self.start(commands))

        return interrupts.uninterrupted(round_trip)

    def start(self, commands: Mapping[int, Command[Answer]]) -> Ticket[Answer]:
        """Several calls may be in flight only if all are executions."""
        if self._refusal:
            raise copy.copy(self._refusal)
        if not self._aborted.isdisjoint(commands):
            self._await_stop(self._aborted.intersection(commands))
        return self._submit(commands)

    def settle(self, ticket: Ticket[Answer]) -> dict[int, Answer] | BaseException:
        """Wait for its outcome."""
        while ticket.outcome is None:
            self._finish_oldest(self._timeout)
        return ticket.outcome

    def finish(self, ticket: Ticket[Answer]) -> dict[int, Answer]:
        """The workers' answers. If any fails, all are stopped and rolled back."""
        outcome = self.settle(ticket)
        if isinstance(outcome, OperationError):
            located = extend_message(outcome.error, f"\n  raised by {outcome.place}")
            raise located from outcome.error.__cause__
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest(self._timeout)

    def undo(self, ticket: Ticket[Any]) -> None:
        self.queue(ticket.queued, RollBack(ticket.attempt))

    def retire(self, reason: DistrtError) -> None:
        """The cluster is about to be closed or restarted. Calls fail with `reason` from now on."""
        self._refusal = copy.copy(reason)
        self._give_up(reason)

    def _submit(self, commands: Mapping[int, Command[Answer]]) -> Ticket[Answer]:
        self._attempt += 1
        queued = {worker: tuple(self._queues[worker]) for worker in commands}
        totals = {worker: self._confirmed[worker] + len(some) for worker, some in queued.items()}
        ticket: Ticket[Answer] = Ticket(self._attempt, totals)
        try:
            self._in_flight.append(ticket)
            for worker, command in commands.items():
                order = Order(ticket.attempt, self._confirmed[worker], queued[worker], command)
                ticket.handles.append(self.cluster.submit(worker, order))
        except BaseException as error:
            self._give_up(error)
            raise
        return ticket

    def _await_stop(self, workers: set[int]) -> None:
        """One that is still in the aborted attempt would take the next one's notes for stale."""
        self.drain()
        ticket = self._submit(dict.fromkeys(workers, Ping()))
        try:
            self._finish_oldest(min(self._timeout, self._seconds_to_stop))
        except StalledError as error:
            if self._seconds_to_stop == math.inf:
                raise
            raise WorkerLostError(f"a worker did not stop when it was told to: {error}") from None
        self.finish(ticket)
        self._aborted -= workers

    def _finish_oldest(self, timeout: float) -> None:
        ticket = self._in_flight[0]
        try:
            results = self._await(ticket, timeout)
        except (KeyboardInterrupt, SystemExit, StalledError) as error:
            self._give_up(error)
            raise
        except BaseException as error:
            for other in self._in_flight:
                other.is_bystander = other is not ticket
            self._give_up(error)
            return
        ticket.outcome = dict(zip(ticket.queued, results, strict=True))
        self._in_flight.popleft()
        for worker, total in ticket.queued.items():
            done = slice(total - self._confirmed[worker])
            self._confirmed[worker], self._queues[worker][done] = total, []

    def _give_up(self, error: BaseException) -> None:
        while self._in_flight:
            ticket = self._in_flight.popleft()
            self._aborted.update(ticket.queued)
            ticket.outcome = error
            self.undo(ticket)
            self.cluster.abort(ticket.attempt, ticket.handles)

    def _await(self, ticket: Ticket[Any], timeout: float) -> list[Any]:
        look = min(_LONGEST_LOOK, timeout / 4)
        seen: list[Any] = []
        since, results = time.monotonic(), self._wait(ticket.handles, look)
        if results is not None:
            return results
        with contextlib.closing(SlowCall(since)) as slow_call:
            while results is None:
                statuses = self.cluster.statuses()
                slow_call.look([status for w in ticket.queued if (status := statuses[w])])
                now = [status and status[:2] for status in statuses]
                # A worker that answers only now and then has not made progress by that.
                if not seen or any(new and new != old for new, old in zip(now, seen, strict=True)):
                    seen = [new or old for new, old in zip(now, seen or now, strict=True)]
                    since = time.monotonic()
                elif time.monotonic() - since > timeout:
                    raise StalledError(_stall_report(statuses, timeout))
                results = self._wait(ticket.handles, look)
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
