"""Give every value of a branch or a loop a fixed place, whatever the number of turns."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from distrt.ir.op import Op
from distrt.ir.program import Operation, Program, Value
from distrt.ir.strides import View
from distrt.ir.types import DType, TensorType
from distrt.kernels.backend import aligned
from distrt.kernels.blocks.checkpoints import checkpoint_count
from distrt.kernels.blocks.steps import WORKSPACE, Branch, Copy, Place, Repeat, Reverse, Run, Step
from distrt.kernels.blocks.terms import find_targets
from distrt.opset.shape import Constant
from distrt.tracing.blocks import Cond, While, WhileGrad

BLOCKS = (Cond, While, WhileGrad)
BYTE: DType = np.dtype(np.uint8)


def lower_block(op: Op, operands: Sequence[TensorType]) -> tuple[list[Step], int]:
    """The steps of `op` on dense operands and results, and the bytes of workspace that they use."""
    types, lowering = [*operands, *op.result_types(operands)], _Lowering()
    places = [Place.dense(position, kind) for position, kind in enumerate(types)]
    return lowering.operation(op, places[: len(operands)], places[len(operands) :]), lowering.peak


def workspace_bytes(op: Op, operands: Sequence[tuple[DType, View]]) -> int:
    """What a plan must set aside for `op`, if it is a branch or a loop."""
    if not isinstance(op, BLOCKS):
        return 0
    types = [TensorType(view.shape, dtype) for dtype, view in operands]
    copies = sum(
        aligned(kind.nbytes)
        for kind, (_, view) in zip(types, operands, strict=True)
        if view.strides != View.dense(view.shape).strides
    )
    return lower_block(op, types)[1] + copies


class _Lowering:
    def __init__(self) -> None:
        self.peak = 0
        self._taken: list[tuple[int, int]] = []  # the stretches of the workspace in use, in order

    def operation(self, op: Op, operands: Sequence[Place], results: Sequence[Place]) -> list[Step]:
        if isinstance(op, Cond):
            sides = (self._program(one, operands[1:], results) for one in (op.if_true, op.if_false))
            return [Branch(operands[0], *sides)]
        if isinstance(op, While):
            with self._loop(op, operands) as (start, loop, inputs):
                return [*start, loop, *map(Copy, inputs, results)]
        if isinstance(op, WhileGrad):
            return self._loop_gradient(op, operands, results)
        return [Run(op, operands, results)]

    @contextmanager
    def _loop(
        self, op: While, operands: Sequence[Place]
    ) -> Iterator[tuple[list[Step], Repeat, list[Place]]]:
        """The steps that set the loop up, the loop, and the places of its body's inputs."""
        with self._side_by_side(op.body.outputs) as (state, carried):
            inputs = [*carried[1:], *operands[len(carried) :]]
            with self._side_by_side(op.body.outputs) as (next_state, outputs):
                turn = [*self._program(op.body, inputs, outputs), Copy(next_state, state)]
            yield list(map(Copy, operands, carried)), Repeat(carried[0], state, turn), inputs

    def _loop_gradient(
        self, op: WhileGrad, operands: Sequence[Place], results: Sequence[Place]
    ) -> list[Step]:
        seeds = operands[1 + len(op.loop.body.inputs) :]
        carried, fixed = op.backward.outputs[: len(seeds)], results[len(seeds) :]
        sums = [replace(place, adds=True) for place in fixed]
        with ExitStack() as held:
            state_bytes = _span(op.loop.body.outputs)
            kind = TensorType((checkpoint_count(state_bytes), state_bytes), BYTE)
            checkpoints = Place.dense(WORKSPACE, kind, held.enter_context(self._room(kind.nbytes)))
            later, gradients = held.enter_context(self._side_by_side(carried))
            start, loop, inputs = held.enter_context(
                self._loop(op.loop, operands[: -len(seeds) or None])
            )
            earlier, outputs = held.enter_context(self._side_by_side(carried))
            backward = self._program(op.backward, [*inputs, *gradients], [*outputs, *sums])
        return [
            *start,
            *map(Copy, seeds, gradients),
            *(Copy(_zeros_like(place), place) for place in fixed if not place.adds),
            Reverse(loop, checkpoints, [*backward, Copy(earlier, later)]),
            *map(Copy, gradients, results),
        ]

    def _program(
        self, program: Program, inputs: Sequence[Place], outputs: Sequence[Place]
    ) -> list[Step]:
        operations, targets = find_targets(program, outputs)
        reads = Counter(value for operation in operations for value in operation.operands)
        places = dict(zip(program.inputs, inputs, strict=True))
        steps: list[Step] = [Copy(places[v], to) for v in program.inputs for to in targets[v]]
        roots: dict[Value, Value] = {}  # the value whose memory each one looks at
        owned: dict[Value, ExitStack] = {}
        for operation in operations:
            op, operands = operation.op, [places[value] for value in operation.operands]
            first = operation.results[0]
            if isinstance(op, Constant):
                places[first] = Place.dense(op, first.type)
            elif view := operands[0].seen_through(op):
                source = operation.operands[0]
                places[first], roots[first] = view, roots.get(source, source)
                reads[roots[first]] += reads[first]
            else:
                for value in operation.results:
                    if _writes_directly(operation, targets[value], reads[value]):
                        places[value] = targets[value].pop()
                    else:
                        owned[value] = ExitStack()
                        start = owned[value].enter_context(self._room(value.type.nbytes))
                        places[value] = Place.dense(WORKSPACE, value.type, start)
                steps += self.operation(op, operands, [places[v] for v in operation.results])
            steps += [Copy(places[v], to) for v in operation.results for to in targets[v]]
            used = [roots.get(value, value) for value in operation.operands]
            reads.subtract(used)
            for value in (*used, *operation.results):
                if not reads[value] and value in owned:
                    owned.pop(value).close()
        return steps

    @contextmanager
    def _side_by_side(self, values: Sequence[Value]) -> Iterator[tuple[Place, list[Place]]]:
        """Places for `values`, and the bytes of them all, so that one copy moves them."""
        kind = TensorType((_span(values),), BYTE)
        with self._room(kind.nbytes) as start:
            whole, places = Place.dense(WORKSPACE, kind, start), []
            for value in values:
                places.append(Place.dense(WORKSPACE, value.type, start))
                start += aligned(value.type.nbytes)
            yield whole, places

    @contextmanager
    def _room(self, nbytes: int) -> Iterator[int]:
        """The start of the first gap in the workspace that fits."""
        start = 0
        for taken_start, taken_end in self._taken:
            if taken_start - start >= aligned(nbytes):
                break
            start = max(start, taken_end)
        stretch = start, start + aligned(nbytes)
        bisect.insort(self._taken, stretch)
        self.peak = max(self.peak, stretch[1])
        yield start
        self._taken.remove(stretch)


def _writes_directly(operation: Operation, targets: Sequence[Place], reads: int) -> bool:
    """Whether a result needs no place but its one target."""
    if len(targets) != 1 or not targets[0].adds:
        return len(targets) == 1
    op = operation.op
    adds_anywhere = isinstance(op, BLOCKS) or op.add_to is not None
    return not reads and (adds_anywhere or (len(operation.results) == 1 and targets[0].is_dense))


def _span(values: Sequence[Value]) -> int:
    return sum(aligned(value.type.nbytes) for value in values)


def _zeros_like(place: Place) -> Place:
    shape = place.view.shape
    return Place(
        Constant(np.zeros((), place.dtype)), 0, place.dtype, View(shape, (0,) * len(shape))
    )
