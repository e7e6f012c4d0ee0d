"""Estimates of time, from arithmetic and bytes. The partitioner uses only their ratios."""

from dataclasses import dataclass

from distrt.ir.program import Operation
from distrt.ir.strides import View


@dataclass(frozen=True)
class Speeds:
    """Round figures for a kind of device."""

    flops: float  # a second
    memory: float  # bytes a second
    link: float  # bytes a second
    call: float  # seconds


CPU_CORE = Speeds(flops=8e10, memory=2e10, link=5e9, call=2e-6)
GPU = Speeds(flops=3e13, memory=1e12, link=2e10, call=8e-6)


def seconds(operation: Operation, speeds: Speeds) -> float:
    types = [value.type for value in operation.operands]
    if not types or operation.op.view(View.dense(types[0].shape)) is not None:
        return 0.0
    written = sum(value.type.nbytes for value in operation.results)
    flops = operation.op.flops(*types)
    # Reading a few rows of a large table costs as much as the rows, not the table.
    read = sum(kind.nbytes if flops else min(kind.nbytes, 4 * written + 4096) for kind in types)
    return speeds.call + flops / speeds.flops + (read + written) / speeds.memory
