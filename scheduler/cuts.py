"""Cuts that are given rather than searched for: by the user, or by where parameters already are."""

import bisect
from collections.abc import Mapping, Sequence

from distrt.errors import PlanError, suggestion
from distrt.ir.modes import enclosing_paths
from distrt.ir.program import Operation, Program
from distrt.transforms.decoding import cache_names
from distrt.transforms.stored.widenings import weights_read


def resolve_cuts(program: Program, cuts: Sequence[int | str]) -> tuple[int, ...]:
    """The operation index of each cut, which the user gave as one or as a layer path."""
    layers = _layer_starts(program) if any(isinstance(cut, str) for cut in cuts) else {}
    for cut in cuts:
        if isinstance(cut, str) and cut not in layers:
            raise PlanError(f"there is no layer {cut!r} to cut at; {suggestion(cut, layers)}")
    indices = tuple(layers[cut] if isinstance(cut, str) else cut for cut in cuts)
    last = max((operation.origin.index for operation in program.operations), default=0)
    if list(indices) != sorted(set(indices)) or not all(0 < index <= last for index in indices):
        raise PlanError(
            f"expected cuts at rising operation indices from 1 to {last}, "
            f"but {list(cuts)} are at {list(indices)}"
        )
    return indices


def _layer_starts(program: Program) -> dict[str, int]:
    """The index of the first operation under each dotted path."""
    known: dict[str, int] = {}
    for operation, weights in weights_read(program):
        for name in filter(None, (operation.origin.path, *(value.name for value in weights))):
            for path in enclosing_paths(name):
                known.setdefault(path, operation.origin.index)
    return known


def follow_cuts(
    operations: Sequence[Operation], indices: Sequence[int], readers: Mapping[str, Sequence[int]]
) -> list[int]:
    """Where each stage starts: near `indices`, but leaving parameters where they are.

    Another signature, mode or function has other operations than the one that fixed the cuts. A
    stage may come out empty. A parameter that cannot be reached in order gets another reader.
    """
    origins = [operation.origin.index for operation in operations]
    hints = [bisect.bisect_left(origins, index) for index in indices]
    anchors: list[tuple[int, int]] = []  # a position, and the stage that must run it; both rise
    for position, operation in enumerate(operations):
        names = *(value.name for value in operation.operands), *cache_names(operation)
        held = [set(readers[name]) for name in names if readers.get(name)]
        earliest = anchors[-1][1] if anchors else 0
        options = [stage for stage in set.intersection(*held or [set()]) if stage >= earliest]
        if options:
            hinted = bisect.bisect(hints, position)
            anchors.append((position, hinted if hinted in options else min(options)))
    starts = [0]
    for stage, hint in enumerate(hints, 1):
        split = bisect.bisect_left(anchors, stage, key=lambda anchor: anchor[1])
        low = anchors[split - 1][0] + 1 if split else 0
        high = anchors[split][0] if split < len(anchors) else len(operations)
        starts.append(max(starts[-1], low, min(hint, high)))
    return starts
