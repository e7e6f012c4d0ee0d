"""Inference on a stream of batches, several of which are in flight at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from distrt.driver.cluster.rpc import Ticket
from distrt.driver.execution import Execution
from distrt.driver.session import Session
from distrt.ir.types import Array
from distrt.scheduler.choice import CallSpec


@dataclass
class _Batch:
    spec: CallSpec
    inputs: Mapping[str, Array]
    started: tuple[Execution, Ticket] | None = None


def stream_calls(
    session: Session, batches: Iterable[tuple[CallSpec, Mapping[str, Array]]], frozen: Set[str]
) -> Iterator[dict[str, Array]]:
    """Reads no further ahead than it takes to keep every worker busy."""
    pending: deque[_Batch] = deque()

    def start_all() -> None:
        for batch in pending:
            if batch.started is None or batch.started[0].is_stale:
                call = Execution(session, batch.spec, batch.inputs, frozen)
                batch.started = call, call.start_forward()

    def finish_oldest() -> dict[str, Array]:
        start_all()  # again, if the workers have been replaced
        assert pending[0].started is not None
        call, ticket = pending[0].started
        call.finish_forward(ticket)
        pending.popleft()
        return call.outputs

    session.recent_attempts = []
    try:
        for spec, inputs in batches:
            pending.append(_Batch(spec, inputs))
            session.surviving(start_all)
            # A call that changes state or draws random numbers must end before the next begins.
            assert pending[-1].started is not None
            has_effects = pending[-1].started[0].has_effects
            depth = 0 if has_effects else len(session.rpc.cluster.workers)
            while len(pending) > depth:
                yield session.surviving(finish_oldest)
    except Exception:
        if pending and pending[-1].started is None:  # it could not be planned
            pending.pop()
        while pending and pending[0].started and not pending[0].started[1].has_failed:
            yield session.surviving(finish_oldest)  # the batches before a bad one still count
        raise
    while pending:
        yield session.surviving(finish_oldest)
