"""Choose contiguous stages so that the slowest, with its transfers, is as fast as it can be."""

from collections.abc import Callable, Sequence, Set

import numpy as np

from distrt.ir.program import Program, Value
from distrt.ir.types import Array
from distrt.scheduler.cost import Speeds, seconds
from distrt.transforms.cut import computing


def partition(
    program: Program, active: Set[Value], stages: int, microbatches: int, speeds: Speeds
) -> list[int]:
    """Where each stage starts in `computing(program)`. `active` values also get gradients."""
    operations = computing(program)
    work = [
        # Each operand's gradient costs about as much as the op, and few have more than two.
        seconds(operation, speeds) * (1 + min(2, len(active & set(operation.operands))))
        for operation in operations
    ]
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    parameters = set(program.parameters)
    for position, operation in enumerate(operations):
        for value in (*parameters.intersection(operation.operands), *operation.results):
            first.setdefault(value, position)
        last.update(dict.fromkeys(operation.operands, position))
    changes = np.zeros(len(operations) + 2)
    for value, start in first.items():
        trips = 2.0 if value in active else 1.0
        if value in parameters:  # tied across the cut: its gradient travels, once a step
            trips = 2 / microbatches if value in active else 0.0
        changes[start + 1] += trips * value.type.nbytes
        changes[last.get(value, start) + 1] -= trips * value.type.nbytes
    return balance(work, (np.cumsum(changes)[:-1] / speeds.link).tolist(), stages)


def balance(work: Sequence[float], transfer: Sequence[float], stages: int) -> list[int]:
    """The starts of non-empty stages. A cut before item `i` costs both sides `transfer[i]`."""
    done, edges = np.concatenate([[0.0], np.cumsum(work)]), np.asarray(transfer)

    def search(combine: Callable[[Array, Array], Array]) -> tuple[float, list[int]]:
        best = np.full((stages + 1, len(done)), np.inf)
        best[0, 0] = 0.0
        starts = np.zeros(best.shape, np.intp)
        for end in range(1, len(done)):
            lengths = done[end] + edges[end] - done[:end] + edges[:end]
            scores = combine(best[:-1, :end], lengths)
            starts[1:, end], best[1:, end] = scores.argmin(1), scores.min(1)
        chosen = [len(work)]
        for count in range(stages, 0, -1):
            chosen.append(int(starts[count, chosen[-1]]))
        return float(best[-1, -1]), chosen[:0:-1]

    slowest, _ = search(np.maximum)
    # Many cuts share that bottleneck. Among them, even out the other stages too.
    return search(lambda score, own: np.where(own <= slowest, score + own * own, np.inf))[1]
