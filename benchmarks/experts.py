"""Time the grouped products beside one dense product of the same arithmetic.

python benchmarks/experts.py [--gpu] [--dtype bfloat16] [--rows 4096] [--width 512]
"""

import argparse
import time

import numpy as np

from distrt.ir.strides import View
from distrt.ir.types import TensorType
from distrt.kernels.backend import Site, Workspace, bind
from distrt.opset.grouped import GroupedMatMul, GroupedOuter
from distrt.opset.linalg import MatMul

RUNS = 5


def milliseconds(backend, clock, op, arrays):
    def empty(kind):
        return backend.window(backend.allocate(kind.nbytes), 0, kind.dtype, View.dense(kind.shape))

    types = [TensorType.of(array) for array in arrays]
    operands, results = list(map(empty, types)), list(map(empty, op.result_types(types)))
    for operand, array in zip(operands, arrays, strict=True):
        backend.upload(operand, array)
    calls, times = bind(op, Site(backend, Workspace(backend), operands, results)), []
    for _ in range(4):
        start = clock()
        for call in calls * RUNS:
            call()
        backend.finish()
        times.append((clock() - start) / RUNS)
    return 1000 * min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--width", type=int, default=512)
    options = parser.parse_args()
    if options.gpu:
        from distrt.kernels.cuda.backend import CudaBackend

        backend, clock = CudaBackend(0), time.perf_counter
    else:
        from distrt.kernels.cpu.backend import CpuBackend

        backend, clock = CpuBackend(), time.process_time
    random, rows, width = np.random.default_rng(0), options.rows, options.width
    x = random.random((rows, width), np.float32).astype(options.dtype)
    matrix = random.random((width, width), np.float32).astype(options.dtype)
    print(f"one dense product: {milliseconds(backend, clock, MatMul(), [x, matrix]):.3f} ms")
    print("| Experts | Product, ms | Transposed, ms | Weights' gradient, ms |\n|---|---|---|---|")
    for count in (4, 16, 64):
        groups, matrices = random.integers(count, size=rows), np.stack([matrix] * count)
        uses = [
            (GroupedMatMul(), matrices),
            (GroupedMatMul(True), matrices),
            (GroupedOuter(count), x),
        ]
        times = (milliseconds(backend, clock, op, [x, other, groups]) for op, other in uses)
        print(f"| {count} | {' | '.join(f'{one:.3f}' for one in times)} |")


if __name__ == "__main__":
    main()
