"""Take a loss and its gradient from one pass over the logits, where both are in one program."""

from dataclasses import replace

from distrt.ir.program import Operation, Program, Value
from distrt.opset.softmax import CrossEntropy, CrossEntropyGrad, CrossEntropyGradAndLoss


def fuse_losses(program: Program) -> Program:
    unread: dict[Value, Operation] = {}  # losses that could still be put off, by their results
    changed: dict[Operation, Operation | None] = {}
    for operation in program.operations:
        for value in operation.operands:
            unread.pop(value, None)
        if isinstance(op := operation.op, CrossEntropy):
            unread[operation.results[0]] = operation
        elif isinstance(op, CrossEntropyGrad) and unread:
            (dy, logits, labels), loss = operation.operands, next(reversed(unread.values()))
            if loss.op == CrossEntropy(op.ignore_index) and loss.operands == (logits, labels):
                both, results = CrossEntropyGradAndLoss(op.ignore_index), loss.results
                changed[unread.pop(*results)] = None
                changed[operation] = Operation(
                    both, (logits, dy, labels), (*operation.results, *results), loss.origin
                )
    operations = (changed.get(operation, operation) for operation in program.operations)
    return replace(program, operations=tuple(filter(None, operations)))
