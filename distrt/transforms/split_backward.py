"""Take the weights' gradients out of a backward pass, so that a schedule can put them off."""

from collections.abc import Sequence, Set

from distrt.ir.program import Operation, Value


def split_backward(
    operations: Sequence[Operation], urgent: Set[Value]
) -> tuple[list[Operation], list[Operation]]:
    """What runs at once, and what may wait. Other stages wait for the `urgent` values.

    Only the last products wait, with what follows them. A bias's sum costs less to do now than
    its operand would cost to keep.
    """
    needed = set(urgent)
    products = set()
    for operation in reversed(operations):
        is_needed = not needed.isdisjoint(operation.results)
        if is_needed or operation.op.flops(*(value.type for value in operation.operands)):
            needed.update(operation.operands)
            if not is_needed:
                products.add(operation)
    late: set[Value] = set()
    first: list[Operation] = []
    second: list[Operation] = []
    for operation in operations:
        waits = operation in products or not late.isdisjoint(operation.operands)
        (second if waits else first).append(operation)
        if waits:
            late.update(operation.results)
    return first, second
