"""torch lets a tensor without axes pass for a vector of one, wherever an operator takes a `dim`."""

import functools
from collections.abc import Mapping
from typing import Any

from distrt.importers.source import Row
from distrt.tracing.expr import Expr


def for_scalars_too(rows: Mapping[str, Row]) -> dict[str, Row]:
    """Rows whose results for a scalar are scalars."""
    return {name: _for_scalars_too(row) for name, row in rows.items()}


def _for_scalars_too(row: Row) -> Row:
    @functools.wraps(row)
    def any_rank(x: Expr, **named: Any) -> Any:
        if x.ndim:
            return row(x, **named)
        made = row(as_vector(x), **{name: as_vector(value) for name, value in named.items()})
        return [y.reshape(()) for y in made] if isinstance(made, list) else made.reshape(())

    return any_rank


def as_vector(x: Any) -> Any:
    return x.reshape(1) if isinstance(x, Expr) and not x.ndim else x
