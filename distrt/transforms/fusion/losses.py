"""Take a loss and its gradient from one pass over the logits, where the loss comes second."""

from dataclasses import replace

from distrt.ir.op import Op
from distrt.ir.program import Operation, Program, Value
from distrt.opset.softmax import CrossEntropy, CrossEntropyGrad, CrossEntropyGradAndLoss


def fuse_losses(program: Program) -> Program:
    gradients: dict[tuple[Op, tuple[Value, ...]], Operation] = {}  # by the loss that each is of
    changed: dict[Operation, Operation | None] = {}
    for one in program.operations:
        if isinstance(op := one.op, CrossEntropyGrad):
            gradients[CrossEntropy(op.ignore_index), one.operands[1:]] = one
        elif isinstance(op, CrossEntropy) and (first := gradients.pop((op, one.operands), None)):
            (dy, logits, labels), results = first.operands, (*first.results, *one.results)
            both = CrossEntropyGradAndLoss(op.ignore_index)
            changed |= {
                first: Operation(both, (logits, dy, labels), results, one.origin),
                one: None,
            }
    operations = (changed.get(operation, operation) for operation in program.operations)
    return replace(program, operations=tuple(filter(None, operations)))
