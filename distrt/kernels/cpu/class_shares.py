"""A shard's steps of a cross-entropy. As on one worker, each logit costs one exponential."""

import math

from distrt.ir.types import INT64, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.arrays import flat, overwritten, rows, suits_loops
from distrt.kernels.cpu.jit.compiler import Dense1, Dense2, Integers, f32, inline, loop
from distrt.kernels.cpu.jit.scalars import largest
from distrt.kernels.cpu.jit.threads import call_shared
from distrt.kernels.cpu.softmax import excess_of
from distrt.opset.class_shares import (
    IGNORED,
    ShareExponentials,
    ShareGradOfExponentials,
    ShareTotals,
)


@inline
def _row_totals(row: Array, place: int, totals: Array, overwrite: bool) -> None:
    if place == IGNORED:
        totals[:] = 0
        if overwrite:
            row[:] = 0
        return
    totals[0] = top = largest(row)
    totals[2] = row[place] if 0 <= place < row.size else f32(0)
    totals[1] = excess_of(row, f32(0) if top == -math.inf else top, overwrite)


@loop
def _totals(logits: Dense2, places: Integers, totals: Dense2) -> None:
    for i in range(places.size):
        _row_totals(logits[i], places[i], totals[i], False)


@loop
def _exponentials(x: Dense2, places: Integers, totals: Dense2) -> None:
    """The logits `x` become the numerators."""
    for i in range(places.size):
        _row_totals(x[i], places[i], totals[i], True)


@loop
def _grad(x: Dense2, dy: Dense1, places: Integers, offsets: Dense1) -> None:
    """The numerators `x` become the gradient."""
    for i in range(places.size):
        row, place = x[i], places[i]
        if place == IGNORED:
            row[:] = 0
            continue
        is_own, factor, weight = 0 <= place < row.size, f32(math.exp(-offsets[i])), dy[i]
        chosen = row[place] if is_own else f32(0)
        for j in range(row.size):
            row[j] = row[j] * factor * weight
        if is_own:
            row[place] = (chosen * factor - f32(1)) * weight


def _places(site: Site, position: int) -> Array:
    return site.dense(site.operands[position], INT64).reshape(-1)


def totals(op: ShareTotals, site: Site) -> bool:
    if not suits_loops(site):
        return False
    arrays = rows(site, site.operands[0]), _places(site, 1), rows(site, site.results[0])
    call_shared(site, _totals(), arrays)
    return True


def exponentials(op: ShareExponentials, site: Site) -> bool:
    if not suits_loops(site):
        return False
    arrays = rows(site, overwritten(site)), _places(site, 1), rows(site, site.results[1])
    call_shared(site, _exponentials(), arrays)
    return True


def grad_of_exponentials(op: ShareGradOfExponentials, site: Site) -> bool:
    if not suits_loops(site):
        return False
    _, dy, _, offsets = site.operands
    arrays = rows(site, overwritten(site)), flat(site, dy), _places(site, 2), flat(site, offsets)
    call_shared(site, _grad(), arrays)
    return True
