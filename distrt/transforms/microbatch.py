"""Rewrite a full-batch program into one that handles some of the rows.

Building at the full size and then rewriting keeps every mean's count right. Each value gets a
layout from the ops' split rules, and what no rule can show to be exact is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from distrt.errors import BatchCoupledError, ShapeError
from distrt.ir.builder import Builder, free_values, needed_for
from distrt.ir.layout import PARTIAL, REPLICATE, Shard, Sharding, Split, gradient_sharding
from distrt.ir.op import Op
from distrt.ir.program import CONTEXT, Operation, Origin, Program, Value, public_name
from distrt.opset.elementwise import Identity, Multiply
from distrt.opset.index import Take
from distrt.opset.pieces import OnlyAt, RowIndices
from distrt.opset.reduce import Cumsum
from distrt.opset.shape import Constant
from distrt.tracing.custom_gradient import CustomGradient, backward_program
from distrt.transforms.custom_gradients import unfolded
from distrt.transforms.propagation import propagate


@dataclass(frozen=True)
class Batching:
    """How one call's batch is divided."""

    spans: tuple[range, ...]  # the rows of each micro-batch
    inputs: Mapping[str, Shard]  # where each has its rows; the others go whole
    accept_coupling: bool = False

    @property
    def batch(self) -> int:
        return self.spans[-1].stop


@dataclass(frozen=True)
class Microbatched:
    """`prologue` runs first, once, on the whole batch; its outputs are inputs of `program`."""

    program: Program
    prologue: Program
    shardings: Mapping[str, Sharding]  # of the inputs and outputs
    chained: frozenset[str] = frozenset()  # statistics that each micro-batch moves on by its rows
    is_exact: bool = True  # unless an op that couples rows sees only this micro-batch's


def microbatch(
    program: Program, batching: Batching, rows: int, differentiated: Set[str] = frozenset()
) -> Microbatched:
    """The program for a micro-batch of `rows`. All sizes get the same operations and names.

    The prologue has no backward pass, so it never reads the `differentiated` inputs.
    """
    if len(batching.spans) == 1:
        whole = {value.name: REPLICATE for value in (*program.inputs, *program.outputs)}
        return Microbatched(program, Program((), (), (), ()), whole)
    return _Splitter(program, batching, rows, differentiated).run()


@dataclass(frozen=True)
class _Piece:
    value: Value
    sharding: Sharding
    local: bool = False  # stands in for a shared value, but comes from this micro-batch's rows


class _Splitter:
    def __init__(
        self, program: Program, batching: Batching, rows: int, differentiated: Set[str]
    ) -> None:
        self.program, self.batching, self.rows = program, batching, rows
        self.builder = Builder("%piece")
        self.origin = Origin()
        self.pieces = {value: _Piece(value, REPLICATE) for value in (CONTEXT, *program.parameters)}
        for value in program.inputs:
            self._define(value, batching.inputs.get(value.name, REPLICATE))
        # Values that depend on the inputs alone, so that the prologue can supply them whole.
        self.early = {value for value in program.inputs if value.name not in differentiated}
        self.hoisted: dict[Value, Value] = {}
        self.is_exact = True
        self.unfolded: list[Operation] = []  # the backward passes of custom gradients

    def run(self) -> Microbatched:
        inputs = [self.pieces[value] for value in self.program.inputs]
        for operation in self.program.operations:
            self.origin = operation.origin
            self._visit(operation)
        outputs = [self._output(value) for value in self.program.outputs]
        updates = tuple((state, self._update(new)) for state, new in self.program.updates)
        results = tuple(piece.value for piece in outputs)
        live = [*results, *(value for _, value in updates)]
        operations = needed_for(self.builder.operations, live)
        read = set(free_values(operations, live))
        hoisted = {value: whole for value, whole in self.hoisted.items() if whole in read}
        inputs += [_Piece(whole, REPLICATE) for whole in hoisted.values()]
        rewritten = Program(
            tuple(piece.value for piece in inputs),
            self.program.parameters,
            operations,
            results,
            updates,
        )
        before = needed_for([*self.program.operations, *self.unfolded], hoisted)
        prologue = Program(free_values(before, hoisted), (), before, tuple(hoisted))
        shardings = {piece.value.name: piece.sharding for piece in (*inputs, *outputs)}
        chained = (state.name for state, new in self.program.updates if self.pieces[new].local)
        return Microbatched(rewritten, prologue, shardings, frozenset(chained), self.is_exact)

    def _visit(self, operation: Operation) -> None:
        if isinstance(operation.op, CustomGradient):
            self._rewrite_backward(operation, operation.op)
            return
        shardings = [self.pieces[value].sharding for value in operation.operands]
        split = propagate(operation, shardings, self.early)
        early = self.early.issuperset(operation.operands) and (
            operation.op.split is not None or not operation.operands
        )
        if early:
            self.early.update(operation.results)
        accept = self.batching.accept_coupling
        # Sums over the inputs stay the whole batch's. A running one may number a whole input.
        is_sum = PARTIAL in split.results if split else isinstance(operation.op, Cumsum)
        if early and (is_sum or not (split or accept)):
            for value in operation.results:
                self.pieces[value] = self._whole(value)
        elif split:
            self._rewrite(operation, split)
        elif accept:
            self._rewrite_locally(operation)
        else:
            raise self._coupled(operation, shardings)

    def _rewrite(self, operation: Operation, split: Split) -> None:
        operands = tuple(map(self._convert, operation.operands, split.operands))
        local = any(self.pieces[value].local for value in operation.operands)
        results = tuple(
            self._define(value, sharding, local and sharding is REPLICATE)
            for value, sharding in zip(operation.results, split.results, strict=True)
        )
        op = operation.op.for_piece(split.results[0], results[0].type, operation.results[0].type)
        self.builder.operations.append(Operation(op, operands, results, operation.origin))

    def _rewrite_backward(self, operation: Operation, op: CustomGradient) -> None:
        """A given backward pass is split by the same rules, since it too may couple rows."""
        values, sources, _ = op.parts([self.pieces[value] for value in operation.operands])
        whole_seeds, operations, whole_gradients = unfolded(operation)
        shardings = [gradient_sharding(piece.sharding) for piece in values]
        seeds = list(map(self._define, whole_seeds, shardings))
        start = len(self.builder.operations)
        self.unfolded += operations
        for inner in operations:
            self._visit(inner)
        gradients = []
        for value, source in zip(whole_gradients, sources, strict=True):
            has, needs = self.pieces[value].sharding, gradient_sharding(source.sharding)
            if has not in (needs, REPLICATE) and value not in self.early:
                raise self._coupled(operation, [has])
            gradients.append(self._convert(value, needs))
        backward, saved = backward_program(seeds, self.builder.operations[start:], gradients)
        del self.builder.operations[start:]
        operands = (*(piece.value for piece in (*values, *sources)), *saved)
        results = tuple(
            self._define(value, piece.sharding, piece.local)
            for value, piece in zip(operation.results, values, strict=True)
        )
        narrowed = replace(op, backward=backward)
        self.builder.operations.append(Operation(narrowed, operands, results, operation.origin))

    def _rewrite_locally(self, operation: Operation) -> None:
        """Let an op that couples rows see only this micro-batch's, as a loop over them would."""
        self.is_exact = False
        pieces = [self.pieces[value] for value in operation.operands]
        shardings, batch = [piece.sharding for piece in pieces], self.batching.batch
        operands = tuple(
            self._scaled(p.value, batch / self.rows) if p.sharding is PARTIAL else p.value
            for p in pieces
        )
        try:
            types = operation.op.result_types([value.type for value in operands])
        except ShapeError:
            raise self._coupled(operation, shardings) from None
        rows = [sharding for sharding in shardings if isinstance(sharding, Shard)]
        results = []
        for value, kind in zip(operation.results, types, strict=True):
            options = [replace(r, axis=axis) for r in rows for axis in range(kind.ndim)]
            fits = [
                option
                for option in options
                if option.resize(value.type, self.rows) == kind
                and option.resize(value.type, batch) == value.type
            ]
            if not fits and kind != value.type:
                raise self._coupled(operation, shardings)
            results.append(self._define(value, fits[0] if fits else REPLICATE, local=not fits))
        self.builder.operations.append(replace(operation, operands=operands, results=(*results,)))

    def _define(self, value: Value, sharding: Sharding, local: bool = False) -> Value:
        kind = sharding.resize(value.type, self.rows) if isinstance(sharding, Shard) else value.type
        self.pieces[value] = _Piece(Value(value.name, kind), sharding, local)
        return self.pieces[value].value

    def _whole(self, value: Value) -> _Piece:
        whole = self.hoisted.setdefault(value, Value(whole_name(value), value.type))
        return _Piece(whole, REPLICATE)

    def _convert(self, value: Value, sharding: Sharding) -> Value:
        piece = self.pieces[value]
        if piece.sharding not in (sharding, REPLICATE):
            piece = self._whole(value)
        if piece.sharding == sharding:
            return piece.value
        batch = self.batching.batch
        if isinstance(sharding, Shard):
            indices = self._emit(RowIndices(sharding, batch, self.rows), CONTEXT)
            return self._emit(Take(sharding.axis), piece.value, indices)
        if piece.local and value.type.is_float:
            return self._scaled(piece.value, self.rows / batch)
        # A shared term of a sum, such as a weight penalty, must count once.
        return self._emit(OnlyAt(0), piece.value, self._constant(0, value), CONTEXT)

    def _output(self, value: Value) -> _Piece:
        piece = self.pieces[value]
        if piece.local or value in self.hoisted:  # the latter may be no operation's result now
            sharding = PARTIAL if piece.sharding is REPLICATE else piece.sharding
            return _Piece(self._convert(value, sharding), sharding)
        return piece

    def _update(self, new: Value) -> Value:
        piece = self.pieces[new]
        if piece.sharding is not REPLICATE:
            operation = next(o for o in self.program.operations if new in o.results)
            raise self._coupled(operation, [piece.sharding])
        # Every micro-batch writes the same value, unless each takes over from the one before. A
        # stage must make it, which it would not if it came from the prologue.
        return self._emit(Identity(), piece.value) if new in self.hoisted else piece.value

    def _scaled(self, value: Value, factor: float) -> Value:
        if not value.type.is_float:
            return value
        return self._emit(Multiply(), value, self._constant(factor, value))

    def _constant(self, number: float, like: Value) -> Value:
        return self._emit(Constant(np.asarray(number, like.type.dtype)))

    def _emit(self, op: Op, *operands: Value) -> Value:
        return self.builder.emit(op, operands, self.origin)[0]

    def _coupled(self, operation: Operation, shardings: Sequence[Sharding]) -> BatchCoupledError:
        if PARTIAL in shardings:
            reason = "needs a sum over the whole batch"
        else:
            reason = operation.op.why_whole()
        advice = "Use microbatches=1, with one replica, for the exact result"
        if not self.batching.accept_coupling:
            advice += (
                ", or batch_coupling='per_microbatch' to let each micro-batch see only its own rows"
            )
        return BatchCoupledError(
            f"cannot split the batch into {len(self.batching.spans)} micro-batches: "
            f"{operation.describe()} {reason}.\n{advice}. If the batch is not "
            f"{describe_axis(self.batching.inputs)}, give batch_axis."
        )


def describe_axis(inputs: Mapping[str, Shard]) -> str:
    name, place = next(iter(inputs.items()))
    return f"axis {place.axis} of {public_name(name)!r}"


def whole_name(value: Value) -> str:
    """The name under which the rewritten program takes an output of the prologue."""
    return f"{value.name}@whole"
