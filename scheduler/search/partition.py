"""Choose contiguous stages so that the slowest, with its transfers, is as fast as it can be."""

from collections.abc import Callable, Sequence

import numpy as np

from distrt.ir.types import Array

_LEAST_PLACES, _PLACES_PER_STAGE = 384, 12


def balance(costs: Sequence[Array]) -> list[int] | None:
    """Where each stage starts, or None if every choice costs infinity.

    `costs[stage][begin, end]` is for that stage between two places. No stage is empty.
    """
    size = len(costs[0])
    is_empty = np.tri(size, dtype=bool)

    def search(combine: Callable[[Array, Array], Array]) -> tuple[float, list[int]]:
        best, starts = np.where(np.arange(size) == 0, 0.0, np.inf), []
        for cost in costs:
            scores = combine(best[:, None], cost)
            scores[is_empty] = np.inf
            starts.append(scores.argmin(0))
            best = scores[starts[-1], np.arange(size)]
        chosen = [size - 1]
        for options in reversed(starts):
            chosen.append(int(options[chosen[-1]]))
        return float(best[-1]), chosen[:0:-1]

    slowest, _ = search(np.maximum)
    if slowest == np.inf:
        return None
    # Many cuts share that bottleneck. Among them, even out the other stages too.
    return search(lambda score, own: score + np.where(own <= slowest, own * own, np.inf))[1]


def promising_places(totals: Array, crossing: Array, stages: int) -> Array:
    """Every place of a short program. Of a long one, the narrowest of each stretch."""
    count, most = len(totals), max(_LEAST_PLACES, _PLACES_PER_STAGE * stages)
    if count <= most:
        return np.arange(count)
    # Half by work and half by position, so that one huge op leaves places for the rest.
    progress = totals / max(totals[-1], 1e-30) + np.linspace(0, 1, count)
    stretches = (progress * most / 2).astype(np.intp)
    order = np.lexsort((crossing, stretches))
    narrowest = order[np.unique(stretches[order], return_index=True)[1]]
    return np.union1d(narrowest, [0, count - 1])
