"""Split one part of a call into the workers' jobs, and join what comes back."""

from collections.abc import Mapping, Sequence

import numpy as np

from distrt.driver.cache import Cache
from distrt.driver.chunks import chunks
from distrt.driver.state.store import Parameter
from distrt.executable import TIE_GROUP_BYTES, Collective, Job, Outcome
from distrt.ir.layout import PARTIAL, Shard
from distrt.ir.types import Array
from distrt.scheduler.lowering.assemble import Executable

_FIRST_TIE_MESSAGE = 1 << 40  # past every message of a plan
_CACHED_JOBS = 8


class Jobs:
    """One plan's. What follows from where the parameters lie is worked out once, not every step."""

    def __init__(self, number: int, compiled: Executable, rendezvous: bool) -> None:
        self._number, self._compiled, self._rendezvous = number, compiled, rendezvous
        self._known = Cache[dict[int, Job]](_CACHED_JOBS)

    def of_part(
        self,
        part: int,
        trained: Sequence[Parameter],
        written: Sequence[Parameter],
        measure: bool,
        loss_scale: float,
    ) -> Mapping[int, Job]:
        """By worker."""
        places = [(one.name, one.holders, one.held_grad) for one in (*trained, *written)]
        key = part, measure, loss_scale, *places
        if known := self._known.find(key):
            return known
        for parameter in (*trained, *written):
            parameter.require_holders()
        writers = {one: self._compiled.writers[one.name] for one in written}
        groups = _tie_groups(trained, writers, self._rendezvous)
        measurers = {p: _summing_order(p, turn)[0] for turn, p in enumerate(trained) if measure}

        def job(worker: int) -> Job:
            held = [one for one in trained if worker in one.holders]
            return Job(
                plan=self._number if worker in self._compiled.workers else None,
                part=part,
                trained=tuple(p.name for p in held),
                accumulated=tuple(p.name for p in held if p.held_grad),
                written=tuple(p.name for p in written if worker in p.holders),
                ties=tuple(tuple(tie for tie in one if worker in tie.holders) for one in groups),
                measured=tuple(p.name for p in held if measurers.get(p) == worker),
                loss_scale=loss_scale,
            )

        tied = (worker for group in groups for tie in group for worker in tie.holders)
        return self._known.put(key, {w: job(w) for w in sorted({*self._compiled.workers, *tied})})


def _summing_order(parameter: Parameter, turn: int) -> tuple[int, ...]:
    """The holders take turns at being first, and so at adding and measuring."""
    holders = sorted(parameter.holders)
    return (*holders[turn % len(holders) :], *holders[: turn % len(holders)])


def _tie_groups(
    trained: Sequence[Parameter], written: Mapping[Parameter, int], rendezvous: bool
) -> list[list[Collective]]:
    """`written` gives each state's writer. Where both ends must meet, a group has one tie."""
    orders = [(p, _summing_order(p, turn), True) for turn, p in enumerate(trained)]
    orders += [(p, (w, *sorted(set(p.holders) - {w})), False) for p, w in written.items()]
    sizes = {
        Collective(parameter.name, holders, is_gradient, number): parameter.type.nbytes
        for number, (parameter, holders, is_gradient) in enumerate(orders, _FIRST_TIE_MESSAGE)
        if len(holders) > 1
    }
    return list(chunks(sizes, sizes.__getitem__, -1 if rendezvous else TIE_GROUP_BYTES))


def joined(compiled: Executable, outcomes: Mapping[int, Outcome]) -> dict[str, Array]:
    """Each replica has collected its own rows, or its own share of a sum."""
    arrays: dict[str, Array] = {}
    for worker, outcome in outcomes.items():
        for name, piece in outcome.collected.items():
            plan = compiled.workers[worker]
            kind, sharding = plan.whole[name]
            if isinstance(sharding, Shard) and piece.shape != kind.shape:
                whole = arrays.setdefault(name, np.empty(kind.shape, kind.dtype))
                start, stop = plan.spans[0].start, plan.spans[-1].stop
                rows = sharding.window(whole, start, stop - start)
                rows[...] = piece.reshape(rows.shape)
            elif name not in arrays:
                # What Ray hands over may lie in memory that ends with the cluster.
                arrays[name] = piece if piece.flags.writeable else piece.copy()
            elif sharding is PARTIAL:
                arrays[name] = np.asarray(arrays[name] + piece)
    return arrays
