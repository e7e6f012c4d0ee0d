"""Threads that run parts of an operation beside the worker's own.

Waking a core can take as long as a small kernel runs. So before either side sleeps on its queue,
it watches a counter for a fraction of a millisecond, without the GIL. The counters are only hints.
"""

import contextvars
import os
import threading
from functools import cache
from queue import Empty, SimpleQueue

import numpy as np

from distrt.ir.types import INT64
from distrt.kernels.backend import Call
from distrt.kernels.cpu.jit.atomics import give_way
from distrt.kernels.cpu.jit.compiler import Integers, loop

_POSTED, _FINISHED = range(2)
_LOOKS, _PAUSE = 400, 8  # each takes a system call, which is about a microsecond


@loop
def _await_call(counters: Integers, finished: int) -> None:
    counters[_FINISHED] = finished
    for _ in range(_LOOKS):
        if counters[_POSTED] > finished:
            break
        give_way()
    for _ in range(_PAUSE):  # for the poster to enter its own part, and so let go of the GIL
        give_way()


@loop
def _await_finish(counters: Integers) -> None:
    for _ in range(_LOOKS):
        if counters[_FINISHED] == counters[_POSTED]:
            break
        give_way()


class _Helper:
    def __init__(self) -> None:
        self._counters, self._posted = np.zeros(2, INT64), 0
        self._calls: SimpleQueue[tuple[int, contextvars.Context, Call]] = SimpleQueue()
        self._errors: SimpleQueue[BaseException | None] = SimpleQueue()
        self._await_call, self._await_finish = _await_call(), _await_finish()
        threading.Thread(target=self._serve, name="distrt kernel", daemon=True).start()

    def post(self, call: Call) -> None:
        self._posted += 1
        # The context holds NumPy's error state.
        self._calls.put((self._posted, contextvars.copy_context(), call))
        self._counters[_POSTED] = self._posted

    def finish(self) -> BaseException | None:
        """What the call raised. If no core was free for it so far, it runs here."""
        try:
            _, context, call = self._calls.get_nowait()
        except Empty:
            self._await_finish(self._counters)
            return self._errors.get()
        return _error_of(context, call)

    def _serve(self) -> None:
        while True:
            self._await_call(self._counters, self._run_next())

    def _run_next(self) -> int:
        """A method of its own, so that an idle thread keeps no call's arrays alive."""
        number, context, call = self._calls.get()
        self._errors.put(_error_of(context, call))
        return number


def _error_of(context: contextvars.Context, call: Call) -> BaseException | None:
    try:
        context.run(call)
    except BaseException as error:
        return error
    return None


@cache
def _idle(process: int) -> list[_Helper]:
    """A forked process has none of its parent's threads, so each has helpers of its own."""
    return []


def _borrow(idle: list[_Helper]) -> _Helper:
    try:
        return idle.pop()
    except IndexError:
        return _Helper()


def run_together(own: Call, *others: Call) -> None:
    """It raises only when all have ended, since they write to the arena."""
    idle = _idle(os.getpid())
    helpers = [_borrow(idle) for _ in others]
    for helper, call in zip(helpers, others, strict=True):
        helper.post(call)
    try:
        own()
    finally:
        errors = [helper.finish() for helper in helpers]
        idle += reversed(helpers)
    for error in filter(None, errors):
        raise error
