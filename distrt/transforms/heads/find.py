"""Find heads: the operations from a product with many classes to a few numbers for each row."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from distrt.ir.arrays import HOST
from distrt.ir.op import Op
from distrt.ir.program import Operation, Program, Value
from distrt.ir.types import Array, Shape
from distrt.opset.activations import Epilogue
from distrt.opset.checks import Checked
from distrt.opset.elementwise import Elementwise
from distrt.opset.index import TakeAlong
from distrt.opset.linalg import MatMul
from distrt.opset.packed import PackedMatMul
from distrt.opset.reduce import Sum
from distrt.opset.shape import Reshape, Slice, Transpose
from distrt.opset.softmax import CrossEntropy, LogSoftmax, Softmax

LEAST_CLASSES = 1024  # fewer take no more memory than a layer's other values
_SMALL_SHARE = 1 / 8  # of a head's work, such as a low-rank term's first product
_EACH_ELEMENT = (Elementwise, Checked)
_MOVES = (Reshape, Slice, Transpose)


class Rows(NamedTuple):
    """How a value holds the rows of a product."""

    axis: int  # of the classes
    numbers: Array  # each row's place in the product, shaped as the value but for a 1 at `axis`


class Step(NamedTuple):
    """One operation of a head."""

    operation: Operation
    rows: Rows  # of its result, as if that kept the axis of the classes
    on_matrix: Op | None  # the same on rows by classes, or None if it only moves rows
    is_last: bool = False  # its result has one number for each row, and leaves the head


@dataclass(frozen=True)
class Head:
    steps: tuple[Step, ...]
    products: frozenset[str]  # the names of the results of those that begin it

    @property
    def kept(self) -> Array:
        """The rows of the products that reach the loss, in the order in which they do."""
        return self.steps[-1].rows.numbers.ravel()


def find_heads(program: Program) -> list[Head]:
    """Those whose logits nothing else reads. No two share an operation."""
    makers = {value: one for one in program.operations for value in one.results}
    found: dict[Operation, Head] = {}
    for operation in program.operations:
        if not isinstance(operation.op, CrossEntropy | LogSoftmax) or operation in found:
            continue
        if head := head_from(program, set(_products_behind(operation.operands[0], makers))):
            found |= {step.operation: head for step in head.steps}
    return list({id(head): head for head in found.values()}.values())


def head_from(program: Program, products: Set[str]) -> Head | None:
    """The head that begins with the results of these names, if all that they lead to fits one."""
    steps: list[Step] = []
    wide: dict[Value, Rows] = {}
    after: set[Value] = set()
    for operation in program.operations if products else ():
        begins = operation.results[0].name in products
        is_inside = not wide.keys().isdisjoint(operation.operands)
        is_after = not after.isdisjoint(operation.operands)
        if not begins and not is_inside:
            after.update(operation.results if is_after else ())
            continue
        step = _first_step(operation) if begins else _step(operation, wide)
        if step is None or is_after or (begins and is_inside):
            return None
        steps.append(step)
        if step.is_last:
            after.update(operation.results)
        else:
            wide[operation.results[0]] = step.rows
    if not steps or not wide.keys().isdisjoint(program.live_out):
        return None
    head = Head(tuple(steps), frozenset(products))
    lasts = (step.rows.numbers.ravel() for step in steps if step.is_last)
    return head if head.kept.size and all(np.array_equal(one, head.kept) for one in lasts) else None


def without_cuts_in(program: Program, heads: Sequence[Head], barriers: Sequence[int]) -> Program:
    """Give the index of each head's start to all that follows, as far as the next large product.

    No stage then begins inside a head, or between it and the sum of its losses, unless the user
    asks for that with `barriers`.
    """
    operations = list(program.operations)
    for head in heads:
        members = {step.operation for step in head.steps}
        start = program.operations.index(head.steps[0].operation)
        index, most = operations[start].origin.index, _SMALL_SHARE * sum(map(_flops, members))
        for position, one in enumerate(program.operations[start:], start):
            if bisect.bisect(barriers, one.origin.index) != bisect.bisect(barriers, index):
                break
            if one not in members and _flops(one) > most:
                break
            operations[position] = replace(one, origin=replace(one.origin, index=index))
    return replace(program, operations=tuple(operations))


def _flops(operation: Operation) -> int:
    return operation.op.flops(*(value.type for value in operation.operands))


def _products_behind(logits: Value, makers: dict[Value, Operation]) -> Iterator[str]:
    waiting, seen = [logits], set()
    while waiting:
        value = waiting.pop()
        if value in seen or value not in makers:
            continue
        seen.add(value)
        op, operands = makers[value].op, makers[value].operands
        if isinstance(op, _MOVES):
            waiting += operands
        elif isinstance(op, _EACH_ELEMENT):
            waiting += (one for one in operands if one.type.shape == value.type.shape)
        elif _has_one_matrix(makers[value]) and value.type.shape[-1] >= LEAST_CLASSES:
            yield value.name


def _has_one_matrix(operation: Operation) -> bool:
    """Whether it multiplies all the rows of its first operand by the same matrix."""
    if isinstance(op := operation.op, MatMul):
        return not op.transpose_a and operation.operands[1].type.ndim == 2
    return isinstance(op, PackedMatMul) and not op.grouped


def _first_step(product: Operation) -> Step:
    *leading, _ = product.results[0].type.shape
    numbers = np.arange(math.prod(leading)).reshape(*leading, 1)
    return Step(product, Rows(len(leading), numbers), product.op)


def _step(operation: Operation, wide: dict[Value, Rows]) -> Step | None:
    """None unless it treats each row alone."""
    op, result = operation.op, operation.results[0].type
    x, *others = (value for value in operation.operands if value in wide)
    rows = axis, numbers = wide[x]
    if isinstance(op, Epilogue) and axis != result.ndim - 1:
        return None
    if isinstance(op, _EACH_ELEMENT):
        fits = all(value.type.shape == result.shape for value in (x, *others))
        agree = all(wide[v].axis == axis and np.array_equal(wide[v][1], numbers) for v in others)
        return Step(operation, rows, op) if fits and agree else None
    if x != operation.operands[0] or others:
        return None
    match op:
        case Slice() | Softmax() if op.axis == axis:
            return Step(operation, rows, replace(op, axis=1))
        case Slice():
            return Step(operation, Rows(axis, op.compute(HOST, numbers)), None)
        case Transpose():
            return Step(operation, Rows(op.axes.index(axis), numbers.transpose(op.axes)), None)
        case Reshape() if (moved := _axis_after(x.type.shape, axis, op.shape)) is not None:
            shape = result.with_axis(moved, 1).shape
            return Step(operation, Rows(moved, numbers.reshape(shape)), None)
        case CrossEntropy() if axis == x.type.ndim - 1:
            return Step(operation, rows, op, is_last=True)
        case TakeAlong() if op.axis == axis and result.shape == numbers.shape:
            return Step(operation, rows, TakeAlong(1), is_last=True)
        case Sum() if op.axes == (axis,):
            return Step(operation, rows, Sum((1,)), is_last=True)
    return None


def _axis_after(before: Shape, axis: int, after: Shape) -> int | None:
    """Where a reshape puts `axis`, if it keeps it whole and alone."""
    wanted = before[axis], math.prod(before[axis + 1 :])
    found = (n for n, size in enumerate(after) if (size, math.prod(after[n + 1 :])) == wanted)
    return next(found, None)
