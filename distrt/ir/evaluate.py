"""Run a program by the plain definitions of its ops: the oracle for every faster way."""

from collections.abc import Mapping

import numpy as np

from distrt.ir.arrays import HOST, ArrayModule
from distrt.ir.program import CONTEXT, Program
from distrt.ir.types import INT64, Array


def evaluate(program: Program, arrays: Mapping[str, Array], xp: ArrayModule = HOST) -> list[Array]:
    """Return the outputs, then the updates, given the inputs and parameters by name."""
    values = dict(arrays)
    if CONTEXT.name not in values:
        values[CONTEXT.name] = xp.zeros(2, INT64)
    with np.errstate(all="ignore"):
        for operation in program.operations:
            results = operation.op.evaluate(xp, [values[v.name] for v in operation.operands])
            values.update(zip((v.name for v in operation.results), results, strict=True))
    return [values[value.name] for value in program.live_out]
