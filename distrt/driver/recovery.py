"""Survive lost workers: replace them, give them the journal's copy, and repeat its changes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, TypeVar

from distrt.driver.cluster import interrupts
from distrt.driver.state.journal import Change, Journal, Kind
from distrt.errors import RestoredError, StalledError, WorkerLostError
from distrt.ir.types import Array
from distrt.tracing.storage import Record

if TYPE_CHECKING:
    from distrt.driver.session import Session

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_LOSSES = (WorkerLostError, StalledError)
_REPLACED = (
    "the workers were lost, and have not been replaced. Close this pipeline and open another."
)


class Recovery:
    """Its methods are called under the runner's lock."""

    def __init__(self, most_failures: int) -> None:
        self.failures = 0
        self.is_on = most_failures > 0
        self.journal: Journal | None = None
        self._most_failures = most_failures
        self._is_guarding = self._is_replaying = False
        self._cause: Exception | None = None  # of a rebuild that has not ended
        self._random_calls = 0  # at the last update
        self.statistics: dict[str, Array] = {}  # likewise, of those that have moved since

    @property
    def is_journaling(self) -> bool:
        return self.journal is not None and not self._is_replaying

    def start_from(self, records: Mapping[str, Record]) -> None:
        if self.is_on and not self._is_replaying:
            self.journal = Journal(records)

    def record(self, change: Change, kind: Kind, nbytes: int = 0) -> None:
        """Keep a way to repeat what has just changed the parameters."""
        if self.journal is not None and not self._is_replaying:
            self.journal.add(change, kind, nbytes)

    def begin_step(self, session: Session) -> None:
        if not self._is_replaying:
            self._random_calls, self.statistics = session.counters.random_calls, {}

    def turn_off(self) -> None:
        self.is_on, self.journal, self._cause = False, None, None

    def guard(self, session: Session, action: Callable[[], Result], is_eager: bool) -> Result:
        if self._is_guarding or not self.is_on:
            return action()
        self._is_guarding = True
        try:
            if self._cause is not None:  # Ctrl-C broke in
                self._rebuild(session)
            return self._repeat_until_done(session, action, is_eager)
        finally:
            self._is_guarding = False

    def rewind(self, session: Session) -> RestoredError:
        """Go back to the last update, so that an eager step counts once when it is run again."""
        for parameter in session.parameters.values():
            parameter.clear_grad()
        for name, value in self.statistics.items():
            session.parameters[name].write(value)
        session.counters.random_calls = self._random_calls
        return RestoredError(
            "a worker was lost, and the pipeline has been restored to step "
            f"{session.counters.step}. Gradients and saved activations are gone: "
            "run this step again from its first forward pass."
        )

    def _repeat_until_done(
        self, session: Session, action: Callable[[], Result], is_eager: bool
    ) -> Result:
        def refuse() -> NoReturn:
            raise self.rewind(session) from cause

        while True:
            counters, journal = replace(session.counters), self.journal
            mark = len(journal.entries) if journal else 0
            try:
                if journal is None or journal.is_full:
                    session.snapshot()
                return action()
            except RestoredError:
                raise
            except _LOSSES as error:
                if self.journal is None:
                    raise
                self._count(error)
                del self.journal.entries[mark if self.journal is journal else 0 :]
                if is_eager:
                    self.journal.drop_unfinished_step()
                session.counters = counters
                self._rebuild(session)
                if is_eager:
                    action, cause = refuse, error  # within the loop, since it too needs workers

    def _count(self, error: Exception) -> None:
        self.failures, self._cause = self.failures + 1, error
        if self.failures > self._most_failures:
            self.turn_off()
            error.add_note(f"That is one more than max_failures={self._most_failures}.")
            raise error

    def _rebuild(self, session: Session) -> None:
        start, step = time.monotonic(), session.counters.step
        try:
            while self._cause is not None:
                logger.warning("step %d: replacing the workers: %s", step, self._cause)
                try:
                    self._replay(session)
                    self._cause = None
                except _LOSSES as again:
                    self._count(again)
        except BaseException as error:
            session.abandon_workers(WorkerLostError(_REPLACED))  # half-rebuilt weights never show
            if isinstance(error, Exception):
                self.turn_off()
            raise
        session.rpc.cluster.publish("recoveries", self.failures)
        logger.warning("step %d: recovered in %.1f s", step, time.monotonic() - start)

    def _replay(self, session: Session) -> None:
        assert self.journal is not None
        counters, self._is_replaying = replace(session.counters), True
        try:
            session.abandon_workers(WorkerLostError(_REPLACED))
            with interrupts.let_through():  # the cluster may take minutes to find room
                session.replace_workers()
            session.load(self.journal.records)
            for entry in self.journal.entries:
                entry.change()
        finally:
            self._is_replaying, session.counters = False, counters
