"""Let Ctrl-C and SIGTERM through only where the driver's records and the workers agree.

Their handlers may raise, or save a checkpoint, so they run only between the driver's actions. An
action that is waiting when a signal comes is rolled back. If the handler returns, it is repeated.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import inspect
import logging
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_SIGNALS = int(signal.SIGINT), int(signal.SIGTERM)


class _Hold:
    """Stands in for the signals' handlers during one action."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.pending: list[int] = []
        self.is_open = self.is_final = self.is_over = self.has_unwound = self.has_warned = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and number in self.pending
        if is_second_ctrl_c:
            self.pending.remove(number)
        if is_second_ctrl_c or self.is_over:
            self.handlers[number](number, frame)
            return
        if number not in self.pending:
            self.pending.append(number)
        if self.is_open:
            self.unwind()

    def unwind(self) -> None:
        """Ray passes on no other exception from a signal's handler."""
        self.is_open, self.has_unwound = False, True
        raise KeyboardInterrupt


class _Current(threading.local):
    hold: _Hold | None = None


_CURRENT = _Current()


def uninterrupted(action: Callable[[], Result]) -> Result:
    """Put signals off until `action` ends or waits. A second Ctrl-C acts at once.

    Until it calls `point_of_no_return`, it must be safe to leave at a wait, and to repeat.
    """
    if (hold := _CURRENT.hold) is not None:
        was_open, hold.is_open = hold.is_open, False
        try:
            return action()
        finally:
            hold.is_open = was_open
    if threading.current_thread() is not threading.main_thread():
        return action()
    while True:
        hold = _Hold()
        try:
            _begin(hold)
            return action()
        except KeyboardInterrupt:
            if not hold.has_unwound:
                raise
        finally:
            _CURRENT.hold = None
            _end(hold)


def _begin(hold: _Hold) -> None:
    # `signal` tries to make an enum of every handler, which takes ten times as long as the call.
    for number in _SIGNALS:
        if callable(handler := _signal.getsignal(number)):
            hold.handlers[number] = handler
            _signal.signal(number, hold)
    _CURRENT.hold = hold


def _end(hold: _Hold) -> None:
    try:
        for number, handler in hold.handlers.items():
            if _signal.getsignal(number) is hold:
                _signal.signal(number, handler)
    finally:
        hold.is_over = True  # if a signal broke in, it stays installed, and passes signals on
    _deliver(hold)


def _deliver(hold: _Hold) -> None:
    if hold.pending:
        try:
            hold(hold.pending.pop(0), inspect.currentframe())
        finally:
            _deliver(hold)


def point_of_no_return() -> None:
    """The action has changed something, so its later waits go on despite a signal."""
    if (hold := _CURRENT.hold) is not None:
        hold.is_final = True


def interruptible(action: Callable[[], Result]) -> Result:
    """For long work, or a long wait, that changes nothing until it returns."""
    while_waiting()
    if (hold := _CURRENT.hold) is None or hold.is_final:
        return action()
    was_open, hold.is_open = hold.is_open, True
    try:
        return action()
    finally:
        hold.is_open = was_open


def while_waiting() -> None:
    """Leave the action if a signal has come, and if it can still be left."""
    hold = _CURRENT.hold
    if hold is None or not hold.pending:
        return
    if not hold.is_final:
        hold.unwind()
    elif not hold.has_warned:
        hold.has_warned = True
        logger.warning("Waiting for the workers, to keep the weights. Ctrl-C again stops at once.")
