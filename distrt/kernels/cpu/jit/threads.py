"""Share one operation among the worker's threads, of which there are as many as BLAS has."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from distrt.ir.types import Array
from distrt.kernels.backend import Call, Site
from distrt.kernels.cpu.jit.blas import thread_count
from distrt.kernels.cpu.jit.helpers import run_together

_LEAST_SHARE = 2**17  # elements; fewer take less time than waking a thread does
_EVEN_ENOUGH = 16
_PORTION = 0.75  # of what is left, that each round of pieces takes
PRODUCTS_PER_ELEMENT = 16  # that take as long as moving one element does


def shares(count: int, elements: int) -> list[slice]:
    """`count` items cut into a run for each thread. All take as long as a pass over `elements`."""
    parts = min(count, elements // _LEAST_SHARE)
    if parts > 1:
        parts = min(parts, thread_count())
    ends = [count * part // parts for part in range(1, parts)]
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends, count])))


@dataclass(frozen=True)
class Shared:
    """Each thread takes the next piece when it is free, and makes `menus[thread][piece]`'s calls.

    The calls release the GIL, and no piece writes what another uses.
    """

    menus: Sequence[Sequence[Sequence[Call]]]

    def __call__(self) -> None:
        turns = iter(range(len(self.menus[0])))  # the GIL makes taking one atomic
        run_together(*(partial(_take_turns, menu, turns) for menu in self.menus))


def _take_turns(menu: Sequence[Sequence[Call]], turns: Iterator[int]) -> None:
    for turn in turns:
        for call in menu[turn]:
            call()


def call_in_turns(site: Site, menus: Sequence[Sequence[Sequence[Call]]]) -> None:
    """Equal parts go at the pace of the slowest core, and a shared host's are seldom alike."""
    site.calls += [Shared(menus)] if len(menus) > 1 else itertools.chain(*menus[0])


def call_together(site: Site, calls: Sequence[Call]) -> None:
    """On as many threads as there are calls."""
    call_in_turns(site, [[[call] for call in calls]] * len(calls))


def shrinking(total: int, threads: int, unit: int) -> Iterator[slice]:
    """Large pieces are efficient, and small ones at the end keep the last wait short."""
    start = 0
    while start < total:
        size = max(1, round((total - start) * _PORTION / (threads * unit))) * unit
        for _ in range(threads):
            if start < total:
                yield slice(start, start := start + size)


def call_in_ranges(
    site: Site, count: int, elements: int, run: Callable[..., object], *arguments: object
) -> None:
    """`run(*arguments, first, last)` for each of the `shares`."""
    call_together(
        site, [partial(run, *arguments, s.start, s.stop) for s in shares(count, elements)]
    )


def shared_views(arrays: Sequence[Array], axes: Sequence[int] = ()) -> list[list[Array]]:
    """Each thread's part of all the `arrays`, along one of `axes`, which by default are all."""
    if not arrays[0].ndim:
        return [list(arrays)]
    sizes = arrays[0].shape
    # Outer axes give each thread memory of its own, but short ones divide unevenly.
    axis = max(axes or range(len(sizes)), key=lambda axis: min(sizes[axis], _EVEN_ENOUGH))
    parts = shares(sizes[axis], max(array.size for array in arrays))
    return [[x[(*[slice(None)] * axis, part, ...)] for x in arrays] for part in parts]


def call_shared(
    site: Site,
    run: Callable[..., object],
    arrays: Sequence[Array],
    *rest: object,
    axes: Sequence[int] = (0,),
) -> None:
    """`run(*arrays, *rest)`, with each thread taking its `shared_views`."""
    call_together(site, [partial(run, *views, *rest) for views in shared_views(arrays, axes)])


def run_in_parts(run: Callable[..., Any], flats: Sequence[Array], *rest: object) -> list[Any]:
    """`run(*flats, *rest)` now, with a part for each thread. Returns their results in order."""
    size = flats[0].size
    if size < 2 * _LEAST_SHARE:
        return [run(*flats, *rest)]
    parts = shares(size, size)
    results: list[Any] = [None] * len(parts)

    def one(index: int) -> None:
        results[index] = run(*(flat[parts[index]] for flat in flats), *rest)

    run_together(*(partial(one, index) for index in range(len(parts))))
    return results
