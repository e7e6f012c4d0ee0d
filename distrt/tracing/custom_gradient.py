"""Values whose gradient is a given program, and not the derivative of what computed them.

The forward pass stays where it is, so it is fused, cut and recomputed like any other. One op after
it hands the values on unchanged, and holds the backward pass.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distrt.errors import GradientError, ShapeError
from distrt.ir.arrays import ArrayModule
from distrt.ir.builder import free_values, needed_for
from distrt.ir.op import Op
from distrt.ir.program import Operation, Origin, Program, Value
from distrt.ir.strides import View
from distrt.ir.types import Array, TensorType
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import evaluator
from distrt.tracing.trace import Symbol, Trace

_T = TypeVar("_T")


@dataclass(frozen=True)
class CustomGradient(Op):
    """`(*values, *sources, *saved)` gives the `values`, of which there are `count`.

    `backward` takes their gradients, then `saved`, and gives a gradient for each source.
    """

    count: int
    backward: Program
    refusal: str = ""  # why there is no gradient after all

    widens = False

    def parts(self, operands: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
        """The values, the sources, and what is saved."""
        end = self.count + len(self.backward.outputs)
        return operands[: self.count], operands[self.count : end], operands[end:]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        values, sources, saved = self.parts(operands)
        expected = [value.type for value in (*self.backward.inputs, *self.backward.outputs)]
        if (got := [*values, *saved, *sources]) != expected:
            listed = [", ".join(map(str, types)) for types in (expected, got)]
            raise ShapeError(f"expected values, saved and sources of {listed[0]}, got {listed[1]}")
        return tuple(values)

    def compute(self, xp: ArrayModule, *operands: Array) -> tuple[Array, ...]:
        return operands[: self.count]

    def view(self, x: View) -> View | None:
        return x if self.count == 1 else None

    def vjp(self, dy: Expr | tuple[Expr, ...], y: object, *operands: Expr) -> list[Expr | None]:
        if self.refusal:
            raise GradientError(self.refusal)
        values, _, saved = self.parts(operands)
        seeds = dy if isinstance(dy, tuple) else (dy,)
        made = dict(zip(self.backward.inputs, (*seeds, *saved), strict=True))
        for operation in self.backward.operations:
            results = evaluator().apply(operation.op, [made[v] for v in operation.operands])
            made.update(zip(operation.results, results, strict=True))
        gradients = [made[value] for value in self.backward.outputs]
        return [*[None] * len(values), *gradients, *[None] * len(saved)]

    def __str__(self) -> str:
        return (
            f"custom_gradient{{\n{textwrap.indent(self.refusal or str(self.backward), '    ')}\n}}"
        )


def backward_program(
    seeds: Sequence[Value], operations: Sequence[Operation], gradients: Sequence[Value]
) -> tuple[Program, tuple[Value, ...]]:
    """The program from `seeds` to `gradients`, and what else it turns out to read."""
    needed = needed_for(operations, gradients)
    saved = tuple(value for value in free_values(needed, gradients) if value not in seeds)
    return Program((*seeds, *saved), (), needed, tuple(gradients)), saved


class Seed(Symbol):
    """The gradient that `of` will get. What is traced from here on may go into a backward pass."""

    def __init__(self, trace: Trace, of: Expr, number: int) -> None:
        self.of, self.start = trace.symbol(of), len(trace.builder.operations)
        super().__init__(trace, Value(f"{self.of.value.name}@seed{number}", of.type))


def seeds_for(values: Sequence[Expr]) -> list[Seed]:
    """Stand-ins for the gradients of some floats, to write their backward pass with."""
    trace = evaluator()
    assert isinstance(trace, Trace)
    return [Seed(trace, value, number) for number, value in enumerate(values)]


def with_gradients(
    seeds: Sequence[Seed], sources: Sequence[Expr], gradients: Sequence[Expr], refusal: str = ""
) -> list[Expr]:
    """The values of `seeds` again. Through them each source gets its gradient, and nothing else.

    A gradient may have another dtype than its source, and a shape that the source broadcasts to.
    """
    trace = seeds[0].trace
    fitted = [trace.symbol(_fitted(dx, x)).value for dx, x in zip(gradients, sources, strict=True)]
    operations = trace.builder.operations[seeds[0].start :]
    backward, saved = backward_program([seed.value for seed in seeds], operations, fitted)
    operands = [*(seed.of.value for seed in seeds), *(trace.symbol(x).value for x in sources)]
    # Not through `apply`, which would take a statistic that has moved on at its newest value.
    op, origin = CustomGradient(len(seeds), backward, refusal), trace.origin or Origin()
    return [Symbol(trace, value) for value in trace.builder.emit(op, [*operands, *saved], origin)]


def with_slope(y: Expr, x: Expr, gradient: Callable[[Expr], Expr]) -> Expr:
    """`y`, through which only `x` gets a gradient: `gradient(dy)`."""
    if y.known is not None or not y.type.is_float:
        return y
    seeds = seeds_for([y])
    return with_gradients(seeds, [x], [gradient(seeds[0])])[0]


def without_gradients(values: Sequence[Expr], sources: Sequence[Expr], why: str) -> list[Expr]:
    """`values` again. Asking for a gradient through them raises an error that says `why`."""
    seeds = seeds_for(values)
    return with_gradients(seeds, sources, [x.scalar(0).broadcast_to(x.shape) for x in sources], why)


def _fitted(gradient: Expr, source: Expr) -> Expr:
    sizes = zip(reversed(source.shape), reversed(gradient.shape), strict=False)
    if gradient.ndim < source.ndim or any(size not in (1, got) for size, got in sizes):
        raise ShapeError(f"expected a gradient of {source.type}, got {gradient.type}")
    return gradient.astype(source.dtype).sum_to(source.shape)
