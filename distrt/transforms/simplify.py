"""Remove operations that would cost a cut point, a copy or a transfer, and compute nothing."""

from dataclasses import replace

import numpy as np

from distrt.ir.builder import needed_for
from distrt.ir.program import Operation, Program, Value
from distrt.opset.elementwise import Identity
from distrt.opset.index import Take
from distrt.opset.linalg import MatMul
from distrt.opset.shape import Concat, Constant, Reshape, Slice, Transpose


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
    if whole := _taken_in_order(operation, sources) or _put_back_together(operation, producers):
        # These would else seem to mix rows.
        return replace(operation, op=Reshape(operation.results[0].type.shape), operands=(whole,))
    if isinstance(op, MatMul):
        # A tied head's gradient then comes out in the layout of its table.
        flags = [op.transpose_a, op.transpose_b]
        for position, source in enumerate(sources):
            last = operands[position].type.ndim - 1
            if source and source.op == Transpose((*range(last - 1), last, last - 1)):
                operands[position], flags[position] = source.operands[0], not flags[position]
        return replace(operation, op=MatMul(*flags), operands=tuple(operands))
    return operation


def _taken_in_order(operation: Operation, sources: list[Operation | None]) -> Value | None:
    """The `x` of `x[arange(len(x))]`."""
    op = operation.op
    if not isinstance(op, Take) or not sources[1] or not isinstance(sources[1].op, Constant):
        return None
    x, indices = operation.operands[0], sources[1].op.array
    size = x.type.shape[op.axis]
    return x if indices.size == size and (indices.ravel() == np.arange(size)).all() else None


def _put_back_together(operation: Operation, producers: dict[Value, Operation]) -> Value | None:
    """The `x` of `concat(list(x))`, however each piece was reshaped."""
    if not isinstance(operation.op, Concat) or operation.op.axis:
        return None
    wholes, taken = set(), 0
    for value in operation.operands:
        source = producers.get(value)
        if source and isinstance(source.op, Reshape):
            source = producers.get(source.operands[0])
        if not source or not isinstance(source.op, Slice):
            return None
        start, taken = taken, taken + len(source.op.positions)
        if source.op != Slice(0, range(start, taken)):
            return None
        wholes.add(source.operands[0])
    whole = wholes.pop()
    return whole if not wholes and whole.type.shape[0] == taken else None
