"""Schedules. Each gives an order and nothing more; transfers and memory follow from it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from distrt.schedule import Action, Phase, Schedule

F, B, W = Phase.FORWARD, Phase.BACKWARD, Phase.WEIGHT
Pass: TypeAlias = tuple[Phase, int]
"""One pass of one stage, for any micro-batch."""


def _numbered(orders: Iterable[Iterable[Pass]], microbatches: int) -> Schedule:
    """Each pass takes its micro-batches in turn. Those past the last one are left out."""
    turns: dict[Pass, Iterator[int]] = defaultdict(itertools.count)
    actions = ([Action(*one, next(turns[one])) for one in order] for order in orders)
    return Schedule([one for one in order if one.microbatch < microbatches] for order in actions)


def fill_drain(owners: Sequence[int], microbatches: int) -> Schedule:
    """Every forward pass, then every backward pass, for stages on any workers."""

    def tick(action: Action) -> tuple[bool, int, int]:
        depth = action.stage if action.phase is F else len(owners) - action.stage
        return action.phase is B, action.microbatch + depth, -depth

    every = itertools.product((F, B), range(len(owners)), range(microbatches))
    orders: list[list[Action]] = [[] for _ in range(max(owners) + 1)]
    for action in sorted(map(Action._make, every), key=tick):
        orders[owners[action.stage]].append(action)
    return Schedule(orders)


def gpipe(workers: int, microbatches: int) -> Schedule:
    """Fill and drain, with one stage on each worker (Huang et al. 2019)."""
    return fill_drain(range(workers), microbatches)


def one_forward_one_backward(workers: int, microbatches: int) -> Schedule:
    """As fast as GPipe, with at most `workers` micro-batches in flight (Narayanan et al. 2021)."""
    orders = ([(F, s)] * (workers - s) + [(B, s), (F, s)] * microbatches for s in range(workers))
    return _numbered(orders, microbatches)


def interleaved(workers: int, microbatches: int) -> Schedule:
    """1F1B with two stages on each worker, which halves the bubble (Narayanan et al. 2021)."""
    rounds = -(-microbatches // workers)

    def order(worker: int) -> list[Pass]:
        stages = [worker] * workers + [worker + workers] * workers
        forwards = [(F, stage) for stage in stages * rounds]
        backwards = [(B, stage) for stage in stages[::-1] * rounds]
        lead = 3 * workers - 2 * worker - 1
        pairs = itertools.zip_longest(backwards, forwards[lead:])
        return forwards[:lead] + [one for pair in pairs for one in pair if one]

    return _numbered(map(order, range(workers)), microbatches)


def zero_bubble(workers: int, microbatches: int) -> Schedule:
    """ZB-H1: later stages put off weight gradients, to fill the drain (Qi et al. 2024)."""

    def order(s: int) -> list[Pass]:
        steady = [(B, s), (W, s), (F, s)] * microbatches
        return [(F, s)] * (workers - s) + [(B, s), (F, s)] * s + steady

    return _numbered(map(order, range(workers)), microbatches)


def zero_bubble_v(workers: int, microbatches: int) -> Schedule:
    """ZB-V: the stages go down the workers and back up, leaving no bubble (Qi et al. 2024)."""
    padded = max(microbatches, 2 * workers - 1)

    def order(down: int) -> list[Pass]:
        up, below = 2 * workers - 1 - down, workers - down
        passes = [(F, down)] * (2 * below - 1) + [(F, up), (F, down)] * down
        passes += [(F, up), (B, up), (W, up)] * below
        passes += [(F, down), (B, down), (W, down), (F, up), (B, up), (W, up)] * (padded - workers)
        passes += [(B, down), (B, up)] * down + [(B, down), (W, down)] * below
        return passes + [(W, up), (W, down)] * down

    return _numbered(map(order, range(workers)), microbatches)


SCHEDULES: Mapping[str, Callable[[int, int], Schedule]] = {  # the simplest first
    "1f1b": one_forward_one_backward,
    "zero_bubble": zero_bubble,
    "interleaved": interleaved,
    "zero_bubble_v": zero_bubble_v,
    "gpipe": gpipe,
}
