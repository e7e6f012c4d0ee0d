"""A fused op as its steps in turn, for a backend that has no single loop for it."""

from dataclasses import replace

from distrt.ir.types import Array, TensorType
from distrt.kernels.backend import Site, bind
from distrt.opset.fused import Fused


def stepwise(op: Fused, site: Site) -> bool:
    last_read = {position: n for n, step in enumerate(op.steps) for position in step.reads}
    values = list(site.operands)
    spare: dict[TensorType, list[Array]] = {}  # results that no later step reads
    for number, (step, reads) in enumerate(op.steps):
        operands = [values[position] for position in reads]
        (kind,) = step.result_types([TensorType.of(array) for array in operands])
        if number == len(op.steps) - 1:
            values.append(site.results[0])
        elif spare.get(kind):
            values.append(spare[kind].pop())
        else:
            values.append(site.scratch(kind.shape, kind.dtype))
        inner = replace(site, operands=operands, results=values[-1:])
        bind(step, inner)
        site.used = inner.used
        for position in set(reads):
            if position >= len(site.operands) and last_read[position] == number:
                spare.setdefault(TensorType.of(values[position]), []).append(values[position])
    return True
