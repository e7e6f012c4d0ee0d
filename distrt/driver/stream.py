"""Inference on a stream of batches, several of which are in flight at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from distrt.driver.call import Call
from distrt.driver.execution import Execution
from distrt.driver.session import Session
from distrt.ir.types import Array


@dataclass
class _Batch:
    call: Call
    execution: Execution | None = None


def stream_calls(session: Session, calls: Iterable[Call]) -> Iterator[dict[str, Array]]:
    """Reads no further ahead than it takes to keep every worker busy. No statistic moves."""
    pending: deque[_Batch] = deque()

    def start_all() -> Execution:
        """Again, for those that were abandoned."""
        for batch in pending:
            if batch.execution is None or batch.execution.was_abandoned(session.rpc):
                batch.execution = session.start(batch.call)
        assert pending[-1].execution is not None
        return pending[-1].execution

    def finish_oldest() -> dict[str, Array]:
        while True:
            start_all()
            oldest = pending[0].execution
            assert oldest is not None
            oldest.rpc.settle(oldest.ticket)
            if not oldest.ticket.is_bystander:  # to a bad batch of another stream
                break
        outputs = session.finish(oldest, is_new=True).outputs
        pending.popleft()
        return outputs

    session.recent_attempts = []
    try:
        for call in calls:
            pending.append(_Batch(call._replace(moves_statistics=False)))
            # A call that draws random numbers must end before the next takes its stream.
            depth = 0 if session.guard(start_all).is_random else len(session.rpc.cluster.workers)
            while len(pending) > depth:
                yield session.guard(finish_oldest)
    except Exception:
        if pending and pending[-1].execution is None:  # it could not be planned
            pending.pop()
        while pending and pending[0].execution and not pending[0].execution.ticket.has_failed:
            yield session.guard(finish_oldest)  # the batches before a bad one still count
        raise
    while pending:
        yield session.guard(finish_oldest)
