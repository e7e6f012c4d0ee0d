"""How an op whose work has no bound, such as a loop, learns that its result is not wanted."""

from collections.abc import Callable
from contextvars import ContextVar

STOP_CHECK: ContextVar[Callable[[], None]] = ContextVar("stop check", default=lambda: None)
"""Whoever runs ops on a thread sets this to a function that raises once they are to stop.

A call is no sign of progress, so a timeout still ends a loop that never would.
"""
