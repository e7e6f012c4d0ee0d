"""A micro-batch's program as running totals, from which any stage's time and memory follow."""

from __future__ import annotations

import bisect
from collections.abc import Sequence, Set

import numpy as np

from distrt.executable import Region
from distrt.ir.program import Operation, Program, Value
from distrt.ir.types import Array
from distrt.schedule import Phase
from distrt.scheduler.cost import Costs, Device, probe_of
from distrt.scheduler.memory import lay_out
from distrt.scheduler.passes import PassManager
from distrt.tracing.reverse import influenced_by
from distrt.transforms.cut import computing


def origins(program: Program) -> list[int]:
    """The operation indices at which a stage could begin."""
    return sorted({operation.origin.index for operation in computing(program)})


class OpCosts:
    """The time and memory of one micro-batch's operations, summed from the program's start.

    Arrays are indexed by place. Place `i` is just before `origins[i]`; the last is the end.
    """

    def __init__(self, passes: PassManager, count: int, costs: Costs) -> None:
        spec, program = passes.spec, passes.microbatched(count).program
        self.origins, self._costs = origins(program), costs
        (stage,) = passes.stages(count, starts=[0], recomputed=[False])
        self._code = code = lay_out(stage, splits_backward=True)
        self._trained, self._moments = {name for _, name in stage.terms}, spec.moments
        self._seconds: dict[Device, dict[Phase, Array]] = {}

        def kept(operation: Operation) -> int:
            places = ((v.type.nbytes, code.places[v.name].region) for v in operation.results)
            return sum(nbytes for nbytes, region in places if region is Region.SLOT)

        phases = {phase: code.operations.get(phase, ()) for phase in Phase}
        self.kept = {p: self._totals(ops, list(map(kept, ops))) for p, ops in phases.items()}
        self.scratch = code.scratch_bytes
        sources = (v for v in (*program.inputs, *program.parameters) if v.name in spec.wanted)
        self._trace_values(program, influenced_by(program.operations, sources))

    def seconds(self, device: Device) -> dict[Phase, Array]:
        """The time of each phase up to each place."""
        if device not in self._seconds:
            phases = {phase: self._code.operations.get(phase, ()) for phase in Phase}
            probes = [probe_of(one, self._code) for ops in phases.values() for one in ops]
            times = (cost.seconds for cost in self._costs.of(device, probes))
            self._seconds[device] = {
                phase: self._totals(ops, [next(times) for _ in ops])
                for phase, ops in phases.items()
            }
        return self._seconds[device]

    def held(self, places: Array) -> tuple[Array, Array]:
        """For a stage between each two of `places`: the bytes of all that its parameters need, and
        those of their gradients alone.
        """
        size = len(places) + 1
        total, gradients = np.zeros((2, size, size))
        for value, uses in self._uses.items():
            is_trained = value.name in self._trained
            after = np.unique(np.searchsorted(places, uses, "right"))
            # A stage holds it if it begins after one use and ends after the next.
            for table, copies in (
                (total, 1 + is_trained * (1 + self._moments)),
                (gradients, is_trained),
            ):
                table[[0, *after[:-1]], after] += copies * value.type.nbytes
                table[after, after] -= copies * value.type.nbytes
        first, second = (table.cumsum(0).cumsum(1)[:-1, :-1] for table in (total, gradients))
        return first, second

    def tied(self, starts: Sequence[int], owners: Sequence[int]) -> list[int]:
        """By worker, the bytes of the gradients that it shares with others."""
        shared = [0] * (max(owners) + 1)
        for value, uses in self._uses.items():
            if len(uses) > 1 and value.name in self._trained:
                holders = {owners[bisect.bisect(starts, use) - 1] for use in uses}
                for worker in holders if len(holders) > 1 else ():
                    shared[worker] += value.type.nbytes
        return shared

    def _place(self, operation: Operation) -> int:
        return max(0, bisect.bisect(self.origins, operation.origin.index) - 1)

    def _totals(self, operations: Sequence[Operation], amounts: Sequence[float]) -> Array:
        places = np.array([self._place(operation) + 1 for operation in operations], np.intp)
        return np.bincount(places, amounts, len(self.origins) + 1).cumsum()

    def _trace_values(self, program: Program, active: Set[Value]) -> None:
        """Find the bytes that cross each place: forward, backward, and as a tied gradient."""
        self._uses: dict[Value, list[int]] = {value: [] for value in program.parameters}
        lives: dict[Value, list[int]] = {}
        for operation in computing(program):
            place = self._place(operation)
            lives.update((value, [place]) for value in operation.results)
            for value in operation.operands:
                (lives if value in lives else self._uses).get(value, []).append(place)
        self._uses = {value: uses for value, uses in self._uses.items() if uses}
        changes = np.zeros((3, len(self.origins) + 2))
        for value, places in (*lives.items(), *self._uses.items()):
            is_made, is_active = value in lives, value in active
            crossing = np.array([is_made, is_made and is_active, is_active and not is_made])
            changes[:, places[0] + 1] += crossing * value.type.nbytes
            changes[:, places[-1] + 1] -= crossing * value.type.nbytes
        self.forward_bytes, self.backward_bytes, self.tied_bytes = changes.cumsum(1)[:, :-1]
