"""Close the pipelines that are open when the process ends, so that their runs are saved."""

import atexit
import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType

_CLOSERS: list[weakref.WeakMethod[Callable[[], None]]] = []
_OWNER: list[int] = []  # the process that opened them; a forked child closes nothing


def watch(close: Callable[[], None]) -> None:
    """Call this method at exit. SIGTERM then exits as `sys.exit` does, unless it has a handler."""
    _CLOSERS.append(weakref.WeakMethod(close))
    _OWNER[:] = [os.getpid()]
    atexit.unregister(_close_all)
    atexit.register(_close_all)  # anew, so that it runs before Ray's own shutdown
    _swap_handler(signal.SIG_DFL, _exit)


def unwatch(close: Callable[[], None]) -> None:
    _CLOSERS[:] = [one for one in _CLOSERS if one() not in (None, close)]
    if not _CLOSERS:
        _swap_handler(_exit, signal.SIG_DFL)


def _swap_handler(old: object, new: Callable[[int, FrameType | None], None] | int) -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is old:
        signal.signal(signal.SIGTERM, new)


def _exit(number: int, frame: FrameType | None) -> None:
    if os.getpid() in _OWNER:
        raise SystemExit(128 + number)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for reference in _CLOSERS if os.getpid() in _OWNER else ():
            if close := reference():
                stack.callback(close)
