"""Many native calls as one, in which handing work to another thread takes under a microsecond.

The worker's own thread leads. It runs the steps in order, and opens the pieces of a shared one to
the followers. Nobody waits for a thread that has not taken a piece, so one that gets no core holds
nothing up. Whoever has waited for long ends the sitting: all return to Python, where they can
sleep, and the script goes on from there.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, TypeAlias

import numpy as np
from numba import types

from distrt.errors import DistrtError
from distrt.ir.stopping import STOP_CHECK
from distrt.ir.types import INT64, Array
from distrt.kernels.backend import Call, Joined
from distrt.kernels.cpu.jit.atomics import claim, count_down, give_way, nanoseconds, read, write
from distrt.kernels.cpu.jit.compiler import Integers, direct, inline, intrinsic, loop
from distrt.kernels.cpu.jit.helpers import run_together
from distrt.kernels.cpu.jit.native import ENTRY, Native

Menus: TypeAlias = Sequence[Sequence[Sequence[Native]]]
"""The calls of one step, by thread and piece."""

_Pieces: TypeAlias = Annotated[Array, types.int64[:, :, ::1]]  # by thread: a start and end in words

# What the threads share, and a cache line away, the step that was begun last.
_NEXT, _END, _UNFINISHED, _OVER, _FAILED = range(5)
_STEP = 24
_HEADER = 2  # a call's words begin with their number and the function's address

# In nanoseconds. Giving way may lose a thread its core for milliseconds, so a usual wait must not.
_SPIN, _PATIENCE = 100_000, 500_000
_SITTING = 50_000_000  # after which Python looks for an abort


@intrinsic
def _call(typing: Any, words: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(words)(context, builder, arguments[0]).data
        first = builder.gep(data, [arguments[1]])
        address, table = (builder.gep(first, [arguments[1].type(n)]) for n in (1, _HEADER))
        return builder.call(builder.inttoptr(builder.load(address), ENTRY.as_pointer()), [table])

    return types.int64(words, types.int64), emit


@inline
def _run(words: Array, start: int, end: int, state: Array) -> None:
    while start < end:
        if _call(words, start):
            write(state, _FAILED, 1)
            break
        start += words[start]


@inline
def _take_pieces(thread: int, pieces: Array, words: Array, state: Array) -> None:
    while True:
        piece = read(state, _NEXT)
        if piece >= read(state, _END) or pieces[thread, piece, 0] < 0:
            break
        if claim(state, _NEXT, piece):
            _run(words, pieces[thread, piece, 0], pieces[thread, piece, 1], state)
            count_down(state, _UNFINISHED)


@inline
def _wait(since: int, state: Array) -> None:
    waited = nanoseconds() - since
    if waited > _PATIENCE:
        write(state, _OVER, 1)
    elif waited > _SPIN:
        give_way()


@inline
def _lead(firsts: Array, pieces: Array, words: Array, state: Array) -> None:
    deadline = nanoseconds() + _SITTING
    for step in range(state[_STEP] + 1, firsts.size - 1):
        first, end = firsts[step], firsts[step + 1]
        is_shared = end - first > 1
        if is_shared and read(state, _OVER):
            break
        write(state, _STEP, step)
        if is_shared:
            write(state, _UNFINISHED, end - first - 1)
            write(state, _NEXT, first + 1)
            write(state, _END, end)
        _run(words, pieces[0, first, 0], pieces[0, first, 1], state)
        if is_shared:
            _take_pieces(np.int64(0), pieces, words, state)
        now = nanoseconds()
        while read(state, _UNFINISHED) and not read(state, _OVER):
            _wait(now, state)
        if read(state, _UNFINISHED) or read(state, _FAILED) or now > deadline:
            break
    write(state, _OVER, 1)


@inline
def _follow(thread: int, pieces: Array, words: Array, state: Array) -> None:
    seen = since = -1
    while not read(state, _OVER):
        _take_pieces(thread, pieces, words, state)
        if read(state, _NEXT) != seen:
            seen, since = read(state, _NEXT), nanoseconds()
        _wait(since, state)


@loop
def _sit(firsts: Integers, pieces: _Pieces, words: Integers, state: Integers, thread: int) -> None:
    """`firsts` has the number of each step's first piece."""
    if thread:
        _follow(thread, pieces, words, state)
    else:
        _lead(firsts, pieces, words, state)


def _tables(steps: Sequence[Menus]) -> tuple[Array, Array, Array]:
    """The first arguments of `_sit`. A thread's start is -1 for a piece that it may not take."""
    firsts = np.cumsum([0, *(len(menus[0]) for menus in steps)], dtype=INT64)
    pieces = np.full((max(map(len, steps)), firsts[-1], 2), -1, INT64)
    words: list[int] = []
    places: dict[int, tuple[int, int]] = {}  # threads often have the same calls for a piece
    for first, menus in zip(firsts, steps, strict=False):
        for thread, menu in enumerate(menus):
            for piece, calls in enumerate(menu, first):
                if id(calls) not in places:
                    start = len(words)
                    for call in calls:
                        words += [_HEADER + call.words.size, call.code.address]
                        words += call.words.tolist()
                    places[id(calls)] = start, len(words)
                pieces[thread, piece] = places[id(calls)]
    return firsts, pieces, np.array(words, INT64)


class Script(Joined):
    """Each of `steps` does what one of `calls` does."""

    def __init__(self, calls: Sequence[Call], steps: Sequence[Menus]) -> None:
        self._calls, self._steps = calls, steps
        self._state, tables = np.zeros(2 * _STEP, INT64), _tables(steps)
        self._threads = [
            direct(partial(_sit(), *tables, self._state, thread))
            for thread in range(max(map(len, steps)))
        ]

    @property
    def running(self) -> Call:
        return self._calls[max(0, self._state[_STEP])]

    def __call__(self) -> None:
        state, step = self._state, -1
        state[_STEP] = step
        while step + 1 < len(self._steps):
            state[: _FAILED + 1] = 0
            if len(self._steps[step + 1][0]) > 1:
                run_together(*self._threads)
            else:  # until there is work for the others, they sleep
                state[_OVER] = 1
                self._threads[0]()
            step = int(state[_STEP])
            if state[_FAILED]:
                self._calls[step]()  # from Python, it can say what is wrong
                raise DistrtError("a kernel failed, and then did not when it was run again")
            STOP_CHECK.get()()
