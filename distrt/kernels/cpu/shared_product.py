"""The packed product on several threads, each of which takes the next piece when it is free.

Equal halves would go at the pace of the slower core, and a shared host's cores are seldom alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from distrt.ir.types import Array
from distrt.kernels.backend import Call, Site
from distrt.kernels.cpu.helpers import run_together
from distrt.kernels.cpu.packed import bind_packed
from distrt.kernels.cpu.threads import PRODUCTS_PER_ELEMENT, shares

_LEAST_COLUMNS, _LEAST_ROWS = 32, 64  # of a piece
_PORTION = 0.75  # of what is left, that each round of pieces takes


def bind_shared(site: Site, a: Array, b: Array, c: Array, accumulate: bool) -> None:
    """As `bind_packed`, on as many threads as the work is worth."""
    rows, width = c.shape
    threads = len(
        shares(
            max(rows // _LEAST_ROWS, width // _LEAST_COLUMNS),
            c.size * len(b) // PRODUCTS_PER_ELEMENT,
        )
    )
    if threads == 1:
        return bind_packed(site, a, b, c, accumulate)
    if rows > 2 * width:  # each piece of rows has to pack all of `b`
        pieces = [(a[part], b, c[part]) for part in _shrinking(rows, threads, _LEAST_ROWS)]
    else:
        pieces = [
            (a, b[:, part], c[:, part]) for part in _shrinking(width, threads, _LEAST_COLUMNS)
        ]
    menus = []
    for _ in range(threads):  # each binds every piece to scratch of its own
        sites = [replace(site, calls=[]) for _ in pieces]
        for one, piece in zip(sites, pieces, strict=True):
            bind_packed(one, *piece, accumulate)
        site.used = max(one.used for one in sites)
        menus.append([one.calls for one in sites])
    site.call(_run_shared, menus)


def _shrinking(total: int, threads: int, unit: int) -> Iterator[slice]:
    """Large pieces are efficient, and small ones at the end keep the last wait short."""
    start = 0
    while start < total:
        size = max(1, round((total - start) * _PORTION / (threads * unit))) * unit
        for _ in range(threads):
            if start < total:
                yield slice(start, start := start + size)


def _run_shared(menus: Sequence[Sequence[Sequence[Call]]]) -> None:
    turns = iter(range(len(menus[0])))  # the GIL makes taking one atomic
    run_together(*(partial(_take_turns, menu, turns) for menu in menus))


def _take_turns(menu: Sequence[Sequence[Call]], turns: Iterator[int]) -> None:
    for turn in turns:
        for call in menu[turn]:
            call()
