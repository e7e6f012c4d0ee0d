"""Operators whose meaning has changed. A file keeps that of the Paddle which wrote it."""

import functools
import operator
from collections.abc import Mapping
from typing import TypeAlias

from distrt.importers.decompositions import activations
from distrt.importers.paddle.converters import elementwise
from distrt.importers.paddle.converters.reductions import reduction
from distrt.importers.paddle.converters.slopes import open_clip, unshared
from distrt.importers.source import Row
from distrt.ops import special
from distrt.ops.arithmetic import stop_gradient, where
from distrt.tracing.expr import Expr

Release: TypeAlias = tuple[int, int]


def _second_on_ties(beats: Row) -> Row:
    return elementwise.binary(lambda x, y: where(beats(x, y) | special.isnan(x), x, y))


# The first release with today's meaning, and the row for those before it.
_CHANGES: Mapping[str, tuple[Release, Row]] = {
    "round": ((3, 1), elementwise.rounding(elementwise.round_away)),
    "max": ((3, 1), reduction(functools.partial(unshared, Expr.max))),
    "min": ((3, 1), reduction(functools.partial(unshared, Expr.min))),
    "maximum": ((3, 1), _second_on_ties(operator.gt)),
    "minimum": ((3, 1), _second_on_ties(operator.lt)),
    "clip": ((3, 1), elementwise.clipping(open_clip)),
    "hardshrink": ((3, 1), activations.hard_shrink),
    "remainder": ((3, 0), elementwise.binary(lambda x, y: stop_gradient(x % y))),
}


def kind_in(release: Release, kind: str) -> str:
    """The row for the operator `kind` in a file that `release` wrote."""
    return f"older.{kind}" if kind in _CHANGES and release < _CHANGES[kind][0] else kind


ROWS: Mapping[str, Row] = {
    **{f"older.{kind}": row for kind, (_, row) in _CHANGES.items()},
    # Before 2.5 there are no tensors without axes.
    "older.vector": lambda x: x.reshape(1) if isinstance(x, Expr) and not x.ndim else x,
}
