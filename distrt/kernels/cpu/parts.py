"""A long float32 sum as several operations, whose results meet in float64."""

from collections.abc import Callable, Sequence

import numpy as np

from distrt.ir.types import FLOAT64, Array
from distrt.kernels.backend import Site


def add_parts(
    site: Site,
    result: Array,
    accumulate: bool,
    parts: Sequence[slice],
    bind_part: Callable[[slice, bool], None],
) -> None:
    """`bind_part(part, accumulate)` sets `result` to the sum of a part, or adds that to it."""
    if len(parts) == 1:
        return bind_part(parts[0], accumulate)
    total = site.scratch(result.shape, FLOAT64)
    site.call(np.copyto, total, result if accumulate else 0.0)
    start = most = site.used
    for part in parts:
        site.used = start  # the parts run in turn, so they share their scratch
        bind_part(part, False)
        site.call(np.add, total, result, total)
        most = max(most, site.used)
    site.used = most
    site.call(np.copyto, result, total)
