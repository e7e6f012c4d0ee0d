"""Split one part of a call into the workers' jobs, and join what comes back."""

from collections.abc import Mapping, Sequence

import numpy as np

from distrt.driver.chunks import chunks
from distrt.driver.parameters import Parameter
from distrt.ir.layout import PARTIAL, Rows
from distrt.ir.types import Array
from distrt.plan import TIE_GROUP_BYTES, Outcome, Tie
from distrt.scheduler.assemble import Compiled

_FIRST_TIE_MESSAGE = 1 << 40  # past every message of a plan


def summing_order(parameter: Parameter, turn: int) -> tuple[int, ...]:
    """The holders take turns at being first, and so at adding and measuring."""
    holders = sorted(parameter.holders)
    return (*holders[turn % len(holders) :], *holders[: turn % len(holders)])


def tie_groups(
    trained: Sequence[Parameter], written: Mapping[Parameter, int], rendezvous: bool
) -> list[list[Tie]]:
    """`written` gives each state's writer. Where both ends must meet, a group has one tie."""
    orders = [(p, summing_order(p, turn), True) for turn, p in enumerate(trained)]
    orders += [(p, (w, *sorted(set(p.holders) - {w})), False) for p, w in written.items()]
    sizes = {
        Tie(parameter.name, holders, is_gradient, number): parameter.type.nbytes
        for number, (parameter, holders, is_gradient) in enumerate(orders, _FIRST_TIE_MESSAGE)
        if len(holders) > 1
    }
    return list(chunks(sizes, sizes.__getitem__, -1 if rendezvous else TIE_GROUP_BYTES))


def joined(compiled: Compiled, outcomes: Mapping[int, Outcome]) -> dict[str, Array]:
    """Each replica has collected its own rows, or its own share of a sum."""
    arrays: dict[str, Array] = {}
    for worker, outcome in outcomes.items():
        for name, piece in outcome.collected.items():
            plan = compiled.workers[worker]
            kind, layout = plan.whole[name]
            if isinstance(layout, Rows) and piece.shape != kind.shape:
                whole = arrays.setdefault(name, np.empty(kind.shape, kind.dtype))
                start, stop = plan.spans[0].start, plan.spans[-1].stop
                rows = layout.window(whole, start, stop - start)
                rows[...] = piece.reshape(rows.shape)
            elif name not in arrays:
                # What Ray hands over may lie in memory that ends with the cluster.
                arrays[name] = piece if piece.flags.writeable else piece.copy()
            elif layout is PARTIAL:
                arrays[name] = np.asarray(arrays[name] + piece)
    return arrays
