"""A pass's calls as one, which becomes machine code once it has run often enough to repay that."""

import itertools
from collections.abc import Sequence

from distrt.ir.stopping import STOP_CHECK
from distrt.kernels.backend import Call, Joined
from distrt.kernels.cpu.jit.native import Native, native_loop
from distrt.kernels.cpu.jit.scripts import Menus, Script
from distrt.kernels.cpu.jit.threads import Shared
from distrt.kernels.cpu.numpy_calls import as_generated

# In what Python spends on one call: to share one among threads, and to translate a routine.
_SHARING, _TRANSLATING, _TRANSLATING_EACH = 32, 4096, 32
_SHORTEST = 4  # calls on one thread; entering a script takes as long as fewer do


class Routine(Joined):
    """Both forms give the same bits."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._running = calls, calls[0]
        self._runs_to_go = _runs_to_repay(calls)

    @property
    def running(self) -> Call:
        return self._running

    def __call__(self) -> None:
        if self._runs_to_go == 0:
            self._calls = in_scripts(self._calls)
        self._runs_to_go -= 1
        check = STOP_CHECK.get()
        for call in self._calls:
            self._running = call
            call()
            check()


def _runs_to_repay(calls: Sequence[Call]) -> int:
    overhead = sum(_SHARING if isinstance(call, Shared) else 1 for call in calls)
    return 1 + (_TRANSLATING + _TRANSLATING_EACH * len(calls)) // overhead


def in_scripts(calls: Sequence[Call]) -> list[Call]:
    """Each run of calls that have a native form becomes one."""
    result: list[Call] = []
    pairs = zip(calls, map(_menus, calls), strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: pair[1] is None):
        run, forms = zip(*group, strict=True)
        steps = [menus for menus in forms if menus is not None]
        is_worth_it = len(steps) >= _SHORTEST or any(len(menus) > 1 for menus in steps)
        result += [Script(run, steps)] if is_worth_it else run
    return result


def _menus(call: Call) -> Menus | None:
    menus = call.menus if isinstance(call, Shared) else [[[call]]]
    pieces: dict[int, list[Native]] = {}
    for piece in itertools.chain(*menus):
        if id(piece) not in pieces:
            forms = list(map(_native, piece))
            if None in forms:
                return None
            pieces[id(piece)] = [one for form in forms for one in form or ()]
    return [[pieces[id(piece)] for piece in menu] for menu in menus] if pieces else None


def _native(call: Call) -> list[Native] | None:
    native = call if isinstance(call, Native) else native_loop(call)
    return [native] if native else as_generated(call)
