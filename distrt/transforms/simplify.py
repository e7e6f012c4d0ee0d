"""Remove operations that would cost a cut point, a copy or a transfer, and compute nothing."""

from dataclasses import replace

from distrt.ir.builder import needed_for
from distrt.ir.program import Operation, Program, Value
from distrt.opset.elementwise import Identity
from distrt.opset.linalg import MatMul
from distrt.opset.shape import Reshape, Transpose


def simplify(program: Program) -> Program:
    """Drop identities and dead code, merge reshapes, and fold transposes into products."""
    kept = set(program.live_out)
    aliases: dict[Value, Value] = {}
    producers: dict[Value, Operation] = {}
    operations = []
    for original in program.operations:
        operands = tuple(aliases.get(value, value) for value in original.operands)
        operation = _absorb_producers(replace(original, operands=operands), producers)
        if _changes_nothing(operation) and operation.results[0] not in kept:
            aliases[operation.results[0]] = operation.operands[0]
            continue
        operations.append(operation)
        producers.update(dict.fromkeys(operation.results, operation))
    return replace(program, operations=needed_for(operations, kept))


def _changes_nothing(operation: Operation) -> bool:
    if isinstance(operation.op, Reshape):
        return operation.operands[0].type == operation.results[0].type
    return type(operation.op) is Identity


def _absorb_producers(operation: Operation, producers: dict[Value, Operation]) -> Operation:
    op, operands = operation.op, list(operation.operands)
    sources = [producers.get(value) for value in operands]
    if isinstance(op, Reshape) and sources[0] and isinstance(sources[0].op, Reshape):
        return replace(operation, operands=sources[0].operands)
    if isinstance(op, MatMul):
        # A tied head's gradient then comes out in the layout of its table.
        flags = [op.transpose_a, op.transpose_b]
        for position, source in enumerate(sources):
            last = operands[position].type.ndim - 1
            if source and source.op == Transpose((*range(last - 1), last, last - 1)):
                operands[position], flags[position] = source.operands[0], not flags[position]
        return replace(operation, op=MatMul(*flags), operands=tuple(operands))
    return operation
