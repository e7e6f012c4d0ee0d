"""Let Ctrl-C through only where the driver's books and the workers agree."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType

logger = logging.getLogger(__name__)


class _Holder:
    """Stands in for the handler of SIGINT."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self.is_pending = self.covers_waits = self.has_warned = self.is_open = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = not (self.is_pending or self.is_open)
        if not self.is_pending:
            self._handler(number, frame)

    def deliver(self) -> None:
        if self.is_pending:
            self(signal.SIGINT, None)


_HOLDER: ContextVar[_Holder | None] = ContextVar("holder", default=None)


@contextlib.contextmanager
def held_back(through_waits: bool = False) -> Iterator[None]:
    """Put Ctrl-C off until the block ends, or waits for workers. A second one acts at once.

    A call that is interrupted while it is awaited is rolled back. `through_waits` is for a block
    in which that would leave a change half made.
    """
    if (holder := _HOLDER.get()) is not None:
        before, holder.covers_waits = holder.covers_waits, holder.covers_waits or through_waits
        try:
            yield
        finally:
            holder.covers_waits = before
        return
    # `signal` tries to make an enum of every handler, which takes ten times as long as the call.
    handler = _signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    holder = _Holder(handler)
    holder.covers_waits = through_waits
    _signal.signal(signal.SIGINT, holder)
    token = _HOLDER.set(holder)
    try:
        yield
    finally:
        _HOLDER.reset(token)
        _signal.signal(signal.SIGINT, handler)
        holder.deliver()


@contextlib.contextmanager
def let_through() -> Iterator[None]:
    """For a long wait on something other than the workers."""
    while_waiting()
    holder = _HOLDER.get() or _Holder(signal.default_int_handler)
    holder.is_open = not holder.covers_waits
    try:
        yield
    finally:
        holder.is_open = False


def while_waiting() -> None:
    """Act on a Ctrl-C that has been put off, if a wait may be interrupted."""
    holder = _HOLDER.get()
    if holder is None or not holder.is_pending:
        return
    if not holder.covers_waits:
        holder.deliver()
    elif not holder.has_warned:
        holder.has_warned = True
        logger.warning("Waiting for the workers, to keep the weights. Ctrl-C again stops at once.")
