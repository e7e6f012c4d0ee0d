"""Tracing the branch of a condition, or the body of a loop, inside another trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from distrt.errors import ProgramError
from distrt.ir.program import Origin, Program, Value
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import Tensor
from distrt.tracing.trace import Symbol, Trace


class NestedTrace(Trace):
    """Whatever this reads from the enclosing trace becomes an input of its own.

    The dictionaries and `context` hold the enclosing trace's symbols.
    """

    def __init__(self, parent: Trace) -> None:
        super().__init__(modes=parent.modes)
        self.parent = parent
        self.read: dict[Value, Symbol] = {}
        self.assigned: dict[Value, Symbol] = {}
        self.context: Expr | None = None
        self._stand_ins: dict[Value, Symbol] = {}

    def __enter__(self) -> Self:
        self._outer_origin = self.parent.origin  # importers move it on as they walk the body
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        self.parent.origin = self._outer_origin
        super().__exit__(*exception)

    def argument(self, like: Expr) -> Symbol:
        return self.input(f"in{len(self._inputs)}", like.type)

    def stand_in(self, outer: Expr) -> Symbol:
        """The input for a value of the enclosing trace, as it is before any assignment."""
        return self._own(outer)

    def dropout_site(self) -> tuple[int, Expr]:
        site, self.context = self.parent.dropout_site()
        return site, self._own(self.context)

    def assign(self, state: Expr, value: Expr) -> None:
        target = self._own(state).value
        outer = [key for key, symbol in self._stand_ins.items() if symbol.value == target]
        if not outer:
            raise ProgramError("running statistics must be among the layer's parameters")
        self.assigned[outer[0]] = self.read[outer[0]]
        self._updates[target] = self.symbol(value)

    def notice(self, tensor: Tensor) -> None:
        self.parent.notice(tensor)

    def close(self, inputs: Sequence[Symbol], outputs: Sequence[Expr]) -> Program:
        """The program from `inputs`, in this order, to `outputs`."""
        results = [self.symbol(output) for output in outputs]
        self._updates = {}  # they leave as outputs, for the enclosing trace to assign
        program = self.finish({f"out{number}": result for number, result in enumerate(results)})
        return replace(program, inputs=tuple(symbol.value for symbol in inputs))

    def _own(self, x: Expr) -> Symbol:
        if isinstance(x, Symbol) and x.trace is self:
            return x
        outer = self.parent._own(x)
        if outer.known is not None:
            return self.constant(outer.known)
        if outer.value not in self.read:
            self.read[outer.value], self._stand_ins[outer.value] = outer, self.argument(outer)
        return self._stand_ins[outer.value]

    def _caller(self, operands: Sequence[Value]) -> Origin:
        return self.parent.origin or self.parent._caller(())
