"""Choose contiguous stages so that the slowest, with its transfers, is as fast as it can be."""

from collections.abc import Callable, Sequence

import numpy as np

from distrt.ir.types import Array

_LEAST_PLACES, _PLACES_PER_STAGE = 384, 12


class Band:
    """The stages that span at most `width` steps between `size` places.

    A table has a row for each end, and a column for each beginning, the earliest first. With many
    stages each is short, so this is far smaller than a table of all pairs.
    """

    def __init__(self, size: int, width: int) -> None:
        begins = np.arange(size)[:, None] - np.arange(width, 0, -1)
        self.size, self.width = size, width
        self.begins, self.is_outside = np.maximum(begins, 0), begins < 0

    def at(self, begin: int, end: int) -> tuple[int, int]:
        return end, self.width - (end - begin)

    def between(self, totals: Array) -> Array:
        """The table of the differences of `totals`, which has a number for each place."""
        return totals[:, None] - totals[self.begins]

    def containing(self, stages: Sequence[tuple[int, int, float]]) -> Array:
        """The table of the sums over those of `stages` that lie within each.

        They are given as a beginning, an end and an amount.
        """
        table = np.zeros(self.begins.shape)
        for begin, end, amount in stages:
            if end - begin <= self.width:
                table[self.at(begin, end)] += amount
        table = table[:, ::-1].cumsum(axis=1)[:, ::-1]  # with those that begin later
        for column in reversed(range(self.width - 1)):  # and those that end earlier
            table[1:, column] += table[:-1, column + 1]
        return table


def balance(band: Band, costs: Sequence[Array]) -> list[int] | None:
    """Where each stage starts, or None if every choice costs infinity.

    `costs` has a table for each stage. No stage is empty.
    """
    ends = np.arange(band.size)

    def search(combine: Callable[[Array, Array], Array]) -> tuple[float, list[int]]:
        best, starts = np.where(ends == 0, 0.0, np.inf), []
        for cost in costs:
            scores = combine(best[band.begins], cost)
            scores[band.is_outside] = np.inf
            columns = scores.argmin(1)
            starts.append(band.begins[ends, columns])
            best = scores[ends, columns]
        chosen = [band.size - 1]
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
