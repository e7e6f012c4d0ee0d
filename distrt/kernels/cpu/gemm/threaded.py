"""The packed product on several threads."""

from dataclasses import replace

from distrt.ir.types import Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.gemm.packed import bind_packed
from distrt.kernels.cpu.jit.threads import PRODUCTS_PER_ELEMENT, call_in_turns, shares, shrinking

_LEAST_COLUMNS, _LEAST_ROWS = 32, 64  # of a piece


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
        pieces = [(a[part], b, c[part]) for part in shrinking(rows, threads, _LEAST_ROWS)]
    else:
        pieces = [(a, b[:, part], c[:, part]) for part in shrinking(width, threads, _LEAST_COLUMNS)]
    menus = []
    for _ in range(threads):  # each binds every piece to scratch of its own
        sites = [replace(site, calls=[]) for _ in pieces]
        for one, piece in zip(sites, pieces, strict=True):
            bind_packed(one, *piece, accumulate)
        site.used = max(one.used for one in sites)
        menus.append([one.calls for one in sites])
    call_in_turns(site, menus)
