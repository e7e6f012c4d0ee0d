"""Visit a loop's states in reverse, with room for only a few of them.

This is binomial checkpointing (Griewank 1992): with `s` checkpoints, a loop of up to `C(s + r, s)`
turns is reversed without repeating any turn more than `r` times.
"""

import itertools
import math
from collections.abc import Callable, Iterator

_BUDGET_BYTES = 16 << 20
_FEWEST, _MOST = 8, 256


def checkpoint_count(state_bytes: int) -> int:
    return max(_FEWEST, min(_MOST, _BUDGET_BYTES // max(1, state_bytes)))


def states_in_reverse(
    goes_on: Callable[[], object],
    turn: Callable[[], object],
    save: Callable[[int], object],
    load: Callable[[int], object],
    count: int,
) -> Iterator[None]:
    """Bring the loop to its state before each turn, last first, and yield there.

    `save` and `load` move the state to and from one of `count` checkpoints.
    """
    turns = 0
    while goes_on():
        if turns < count:
            save(turns)
        turn()
        turns += 1
    saved = list(range(turns)) if turns <= count else [0]  # the turn that each checkpoint precedes
    for last in reversed(range(turns)):
        load(len(saved) - 1)
        at = saved[-1]
        while at < last:
            stride = _stride(last + 1 - at, count - len(saved) + 1)
            for _ in range(stride):
                turn()
            at += stride
            if at < last:
                save(len(saved))
                saved.append(at)
        yield
        if saved[-1] == last:
            saved.pop()


def _stride(turns: int, count: int) -> int:
    """How far to go until a save, to reverse `turns` with `count` checkpoints from here on."""
    if count == 1:
        return turns - 1
    repeats = next(r for r in itertools.count(1) if math.comb(count + r, count) >= turns)
    most_after = math.comb(count - 1 + repeats, repeats)
    return max(1, turns - most_after, math.comb(count + repeats - 2, count))
