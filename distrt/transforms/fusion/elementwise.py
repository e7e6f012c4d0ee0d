"""Join elementwise operations whose results nothing else reads into one pass over memory.

This follows differentiation, so it knows which values the backward pass keeps, and serves that
pass too.
"""

from collections import defaultdict
from dataclasses import replace

from distrt.ir.builder import free_values
from distrt.ir.program import Operation, Program, Value
from distrt.ir.types import BOOL, FLOAT32
from distrt.opset.elementwise import Elementwise, Where, is_sum
from distrt.opset.fused import FUSIBLE, LEAST_FUSED, Fused, Step

_MOST_STEPS = 24  # which bounds both the registers and the operands that are alive at once
_MOST_ADDITIONS = 4  # a long sum would keep all its terms alive until the last is made


def fuse_elementwise(program: Program) -> Program:
    groups: dict[Operation, list[Operation]] = {}  # by their last operation, and backwards
    readers: dict[Value, set[Operation]] = defaultdict(set)  # the last operations of their groups
    kept = set(program.live_out)
    for operation in reversed(program.operations):
        result, last = operation.results[0], operation
        if len(readers[result]) == 1 and result not in kept and _is_fusible(operation):
            (reader,) = readers[result]
            group = [*groups[reader], operation]
            has_room = len(group) <= _MOST_STEPS and not _is_long_sum(group)
            if has_room and _is_fusible(reader) and _spans(reader.results[0], result):
                last = reader
        groups.setdefault(last, []).append(operation)
        for value in operation.operands:
            readers[value].add(last)
    operations = (_joined(group[::-1]) for group in reversed(groups.values()))
    return replace(program, operations=tuple(operations))


def _is_fusible(operation: Operation) -> bool:
    op = operation.op
    return (
        isinstance(op, Elementwise)
        and op in FUSIBLE
        and operation.results[0].type.size >= LEAST_FUSED
        and all(v.type.dtype == FLOAT32 for v in operation.operands[isinstance(op, Where) :])
    )


def _is_long_sum(group: list[Operation]) -> bool:
    """Whether too many additions each bring in an array of the full size from outside."""
    made = {operation.results[0] for operation in group}
    sums = [o for o in group if is_sum(o.op, [value.type for value in o.operands])]
    return sum(not made.issuperset(o.operands) for o in sums) > _MOST_ADDITIONS


def _spans(last: Value, earlier: Value) -> bool:
    """Whether a loop over `last` can compute `earlier` on its way, and only once."""
    return last.type.dtype != BOOL and last.type.shape == earlier.type.shape


def _joined(group: list[Operation]) -> Operation:
    if len(group) == 1:
        return group[0]
    operands = free_values(group)
    values = [*operands, *(operation.results[0] for operation in group)]
    steps = (Step(one.op, tuple(map(values.index, one.operands))) for one in group)
    return replace(group[-1], op=Fused(tuple(steps)), operands=operands)
