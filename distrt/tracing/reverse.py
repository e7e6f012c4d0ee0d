"""Reverse-mode differentiation, for the eager tape and for programs alike."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from distrt.errors import GradientError
from distrt.ir.op import Op
from distrt.ir.program import Operation, Value
from distrt.opset.elementwise import GradientGate, Stepwise, StopGradient
from distrt.tracing.expr import Expr


def missing_rule(where: str) -> GradientError:
    return GradientError(
        f"cannot differentiate through {where}: it has no gradient rule. "
        "Pass its operands through ops.stop_gradient, or freeze the parameters before it."
    )


def pull_back(
    op: Op,
    gradients: Sequence[Expr | None],
    results: Sequence[Expr],
    operands: Sequence[Expr],
    wanted: Sequence[bool],
) -> list[Expr | None]:
    """The gradients of the `wanted` operands, each in its operand's shape, from the results'."""
    if op.vjp is None:
        raise missing_rule(op.name)
    filled = tuple(
        y.scalar(0).broadcast_to(y.shape) if dy is None else dy
        for dy, y in zip(gradients, results, strict=True)
    )
    dy, y = (filled[0], results[0]) if len(results) == 1 else (filled, tuple(results))
    return [
        dx.sum_to(x.shape) if want and dx is not None else None
        for dx, x, want in zip(op.vjp(dy, y, *operands), operands, wanted, strict=True)
    ]


def influenced_by(operations: Iterable[Operation], sources: Iterable[Value]) -> set[Value]:
    """The values from which a gradient could flow back to one of `sources`."""
    active = {value for value in sources if value.type.is_float}
    for operation in operations:
        blocks = isinstance(operation.op, StopGradient | Stepwise)
        if isinstance(operation.op, GradientGate):
            blocks = active.isdisjoint(operation.operands[1:])
        if not blocks and not active.isdisjoint(operation.operands):
            active.update(value for value in operation.results if value.type.is_float)
    return active


def total(terms: Sequence[Expr]) -> Expr:
    """The sum of a gradient's terms, always in the same order."""
    return functools.reduce(operator.add, terms)


def pull_back_program(
    operations: Sequence[Operation],
    seeds: Mapping[Value, Sequence[Expr]],
    active: Set[Value],
    forward: Callable[[Value], Expr],
    enter: Callable[[Operation], None] = lambda operation: None,
    separate: Set[Value] = frozenset(),
) -> dict[Value, list[Expr]]:
    """Walk `operations` backwards from `seeds`, and give the gradient terms of what they read.

    Only `active` values get gradients. `forward` gives a value of the forward pass, and `enter`
    is told of each operation before its rule runs. Each term is added to the others as soon as it
    exists, so that its memory is free again, unless its value is among the `separate`.
    """
    terms = {value: list(seed) for value, seed in seeds.items() if seed and value in active}
    for operation in reversed(operations):
        if not any(value in terms for value in operation.results):
            continue
        if operation.op.vjp is None:
            raise missing_rule(operation.describe())
        enter(operation)
        gradients = pull_back(
            operation.op,
            [total(terms.pop(value)) if value in terms else None for value in operation.results],
            [forward(value) for value in operation.results],
            [forward(value) for value in operation.operands],
            [value in active for value in operation.operands],
        )
        for value, gradient in zip(operation.operands, gradients, strict=True):
            if gradient is not None:
                found = terms.setdefault(value, [])
                found.append(gradient)
                if value not in separate:
                    found[:] = [total(found)]
    return terms
