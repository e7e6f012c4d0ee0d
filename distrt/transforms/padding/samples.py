"""Tell whether a program is another one at shorter lengths.

A program at one length says nothing of the next: its code may divide by the length, or branch on
it. So each length's own program is held against the samples, operation by operation.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from distrt.ir.program import HIDDEN, Operation, Program, Value
from distrt.ir.types import Array
from distrt.opset.dropout import Uniform
from distrt.opset.elementwise import Identity
from distrt.opset.shape import Broadcast, Constant, Reshape, Slice, Spread
from distrt.transforms.padding.extents import Shortfalls, UnpaddableError, resized

_FED = f"{HIDDEN}%fed"


class Samples:
    """A constant that changes with the length, such as a mean's count, becomes an input."""

    def __init__(self, programs: Sequence[Program]) -> None:
        top, *shorter = programs
        self._forms, self._sizes = forms_of(top), _sizes_of(top)
        if any(forms_of(one) != self._forms for one in shorter):
            raise UnpaddableError("its operations change with the length")
        self._slopes = np.stack([self._sizes - _sizes_of(one) for one in shorter], axis=1)
        self._constants = dict(_constants_of(top))
        self._fed = {name for one in shorter for name in changed_constants(top, one)}

    def with_fed_constants(self, program: Program) -> Program:
        inputs, operations = list(program.inputs), []
        for one in program.operations:
            if (value := one.results[0]).name in self._fed:
                inputs.append(Value(_FED + value.name, value.type))
                one = Operation(Identity(), (inputs[-1],), one.results, one.origin)
            operations.append(one)
        return replace(program, inputs=tuple(inputs), operations=tuple(operations))

    def constants_to_feed(self, program: Program, shortfalls: Shortfalls) -> dict[str, Array]:
        """Raises unless they are all that sets `program` apart, but for its sizes."""
        is_alike = forms_of(program) == self._forms and np.array_equal(
            _sizes_of(program), self._sizes - self._slopes @ shortfalls
        )
        if not is_alike:
            raise UnpaddableError("its operations change with the length")
        fed = {}
        for name, array in _constants_of(program):
            longest = self._constants[name]
            if name in self._fed and array.size:
                fed[_FED + name] = resized(array, longest.shape)
            elif name in self._fed or not _begins_with(longest, array):
                raise UnpaddableError("its constants change with the length")
        return fed


def forms_of(program: Program) -> list[Hashable]:
    """All that a program says, but for its sizes and the elements of its constants."""
    ends = program.inputs, program.parameters, program.outputs, *program.updates
    return [
        *(tuple((v.name, v.type.dtype, v.type.ndim) for v in values) for values in ends),
        *map(_form_of, program.operations),
    ]


def changed_constants(longer: Program, shorter: Program) -> list[str]:
    """Of two programs with the same forms."""
    pairs = zip(_constants_of(longer), _constants_of(shorter), strict=True)
    return [name for (name, long), (_, short) in pairs if not _begins_with(long, short)]


def _form_of(operation: Operation) -> Hashable:
    op: Hashable = operation.op
    match operation.op:
        case Constant() | Reshape() | Broadcast():
            op = type(op)
        case Slice(axis=axis, positions=positions) | Spread(axis=axis, positions=positions):
            op = type(op), axis, positions.step
        case Uniform(site=site):
            op = Uniform, site
    results = tuple((v.name, v.type.dtype, v.type.ndim) for v in operation.results)
    return op, tuple(value.name for value in operation.operands), results


def _sizes_of(program: Program) -> Array:
    sizes = [size for value in program.inputs for size in value.type.shape]
    for operation in program.operations:
        for value in operation.results:
            sizes += value.type.shape
        if isinstance(operation.op, Slice | Spread):
            sizes.append(operation.op.positions.start)
    return np.array(sizes, np.int64)


def _constants_of(program: Program) -> Iterator[tuple[str, Array]]:
    for operation in program.operations:
        if isinstance(operation.op, Constant):
            yield operation.results[0].name, operation.op.array


def _begins_with(long: Array, short: Array) -> bool:
    start = np.asarray(long[tuple(map(slice, short.shape))])
    return bool(start.shape == short.shape and start.tobytes() == short.tobytes())
