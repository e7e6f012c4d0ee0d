"""Time products with stored matrices, beside the float32 product and torch's.

python benchmarks/packed.py [--threads 2]

Each side goes through more matrices than the caches hold, as a model's layers do.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from distrt.ir.types import BFLOAT16, FLOAT16, FLOAT32
from distrt.kernels.backend import Site, Workspace, bind, copy_of
from distrt.kernels.cpu.backend import CpuBackend
from distrt.opset.linalg import MatMul
from distrt.opset.packed import PackedMatMul
from distrt.opset.quantise import scheme

SHAPE, MATRICES, TURNS = (4096, 2048), 12, 4
BACKEND = CpuBackend()


def stored_forms(matrix):
    """For each form, the op for a transposition and its operands."""
    forms = {"float32": (partial(MatMul, False), [matrix])}
    for dtype in (BFLOAT16, FLOAT16):
        forms[dtype.name] = partial(PackedMatMul, None), [matrix.astype(dtype)]
    for name in ("int8", "int4"):
        chosen = scheme(name, matrix.shape)
        forms[name] = partial(PackedMatMul, chosen.packing), chosen.quantise(matrix)
    return forms


def calls_of(op, copies, x, y):
    workspace = Workspace(BACKEND)
    sites = (Site(BACKEND, workspace, [x, *stored], [y]) for stored in copies)
    return [call for site in sites for call in bind(op, site)]


def seconds(calls):
    time.sleep(0.15)  # for the other side's idle threads to stop spinning
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    random = np.random.default_rng(0)
    forms = {
        name: (make, [[copy_of(BACKEND, one) for one in stored] for _ in range(MATRICES)])
        for name, (make, stored) in stored_forms(random.standard_normal(SHAPE, FLOAT32)).items()
    }
    weights = [torch.from_numpy(matrix) for (matrix,) in forms["float32"][1]]
    print(f"Speed as a ratio to torch's float32 product, with w of {list(SHAPE)}")
    print(f"| Product | Rows | torch, ms | {' | '.join(forms)} |\n|---|{'--:|' * (2 + len(forms))}")
    for transpose in (True, False):
        for rows in (1, 4, 16, 64, 512):
            x = copy_of(BACKEND, random.standard_normal((rows, SHAPE[transpose]), FLOAT32))
            y = copy_of(BACKEND, np.zeros((rows, SHAPE[not transpose]), FLOAT32))
            product = partial(torch.mm, torch.from_numpy(x), out=torch.from_numpy(y))
            sides = [[partial(product, w.T if transpose else w) for w in weights]]
            sides += [calls_of(make(transpose), copies, x, y) for make, copies in forms.values()]
            peer, *ours = np.min([list(map(seconds, sides)) for _ in range(TURNS)], axis=0)
            cells = ["x @ w.T" if transpose else "x @ w", str(rows), f"{peer / MATRICES * 1e3:.2f}"]
            print(f"| {' | '.join(cells + [f'{peer / one:.2f}' for one in ours])} |", flush=True)


if __name__ == "__main__":
    main()
