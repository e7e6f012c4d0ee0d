"""Write the gradient of a value that was sliced into parts with one copy.

Each slice's gradient is spread over zeros, and those are added. Where the slices cover their axis
once, as those of a joint query, key and value projection do, that sum is a concatenation.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from distrt.ir.builder import needed_for
from distrt.ir.program import Program, Value
from distrt.opset.elementwise import Add
from distrt.opset.shape import Concat, Spread


class _Part(NamedTuple):
    spread: Spread
    value: Value


def concat_slice_gradients(program: Program) -> Program:
    """Replace each sum of spreads that covers its axis by a concatenation."""
    sums: dict[Value, list[_Part]] = {}
    joined = []
    for operation in program.operations:
        op, operands, result = operation.op, operation.operands, operation.results[0]
        if isinstance(op, Spread) and op.positions and op.positions.step == 1:
            sums[result] = [_Part(op, operands[0])]
        elif isinstance(op, Add) and all(v in sums and v.type == result.type for v in operands):
            parts = sorted(sums[operands[0]] + sums[operands[1]], key=_start)
            if _are_apart(parts):
                sums[result], first = parts, parts[0].spread
                if sum(len(part.spread.positions) for part in parts) == first.size:
                    values = tuple(part.value for part in parts)
                    joined.append(
                        replace(operation, op=Concat(first.axis, len(parts)), operands=values)
                    )
                    continue
        joined.append(operation)
    return replace(program, operations=needed_for(joined, program.live_out))


def _start(part: _Part) -> int:
    return part.spread.positions.start


def _are_apart(parts: Sequence[_Part]) -> bool:
    return all(
        one.axis == following.axis and one.positions.stop <= following.positions.start
        for (one, _), (following, _) in itertools.pairwise(parts)
    )
