"""Find where each term of a sum can be added, so that the sum itself need not be made.

The gradient of a row that a turn reads is as large as the whole array, and zero but for that row.
Adding it in place costs only as much as the row.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from distrt.ir.program import Operation, Program, Value
from distrt.kernels.blocks.steps import Place
from distrt.opset.elementwise import Identity, is_sum
from distrt.opset.shape import Broadcast, Constant, Reshape, Slice, Spread, Transpose


def find_targets(
    program: Program, outputs: Sequence[Place]
) -> tuple[list[Operation], dict[Value, list[Place]]]:
    """The operations that are left to run, and the places that values must be written to."""
    zeros = _zeros(program)
    targets: dict[Value, list[Place]] = defaultdict(list)

    def send(value: Value, place: Place) -> None:
        if not (place.adds and value in zeros):
            targets[value].append(place)

    for value, place in zip(program.outputs, outputs, strict=True):
        send(value, place)
    read: set[Value] = set()
    kept = []
    for operation in reversed(program.operations):
        result = operation.results[0]
        places = targets.get(result, [])
        is_term = len(places) == 1 and places[0].adds and result not in read
        if is_term and (part := _operands_place(operation, places[0])):
            del targets[result]
            for value in operation.operands:
                send(value, part)
        elif any(value in read or value in targets for value in operation.results):
            kept.append(operation)
            read.update(operation.operands)
    return kept[::-1], targets


def _operands_place(operation: Operation, total: Place) -> Place | None:
    """Where adding the operands comes to the same as adding the result to `total`."""
    op = operation.op
    if type(op) is Identity or is_sum(op, [value.type for value in operation.operands]):
        return total
    if isinstance(op, Reshape):
        return total.seen_through(Reshape(operation.operands[0].type.shape))
    if isinstance(op, Transpose):
        return total.seen_through(Transpose(tuple(np.argsort(op.axes).tolist())))
    if isinstance(op, Spread):
        return total.seen_through(Slice(op.axis, op.positions))
    return None


def _zeros(program: Program) -> set[Value]:
    zeros: set[Value] = set()
    for operation in program.operations:
        op = operation.op
        if isinstance(op, Constant):
            zeros.update(() if op.array.any() else operation.results)
        elif isinstance(op, Broadcast | Identity) and operation.operands[0] in zeros:
            zeros.update(operation.results)
    return zeros
