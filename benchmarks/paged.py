"""Time attention over pages, and sampling, at the sizes of SmolLM2-135M.

python benchmarks/paged.py [--threads 2]

Attention goes through more pages than the caches hold, as it does between a model's products.
"""

import argparse
import math
import time

import numpy as np
from threadpoolctl import threadpool_limits

from distrt.ir.types import TensorType
from distrt.kernels.backend import Site, Workspace, bind, copy_of
from distrt.kernels.cpu.backend import CpuBackend
from distrt.kernels.cpu.routines import in_scripts
from distrt.opset.paged import PAGE, PagedAttention
from distrt.opset.sampling import Sample

HEADS, GROUP, DEPTH, WORDS = 3, 3, 64, 49_152
CAPACITY, LAYERS, TURNS = 8192, 30, 5
BACKEND, RANDOM = CpuBackend(), np.random.default_rng(0)


def normal(*shape):
    return copy_of(BACKEND, RANDOM.standard_normal(shape, np.float32))


def seconds(op, operand_lists):
    """The least time of a turn, for one list of operands."""
    kinds = op.result_types([TensorType.of(one) for one in operand_lists[0]])
    results = [copy_of(BACKEND, np.zeros(kind.shape, kind.dtype)) for kind in kinds]
    workspace = Workspace(BACKEND)
    sites = (Site(BACKEND, workspace, operands, results) for operands in operand_lists)
    calls = in_scripts([call for site in sites for call in bind(op, site)])
    times = []
    for _ in range(TURNS):
        start = time.perf_counter()
        for call in calls:
            call()
        times.append(time.perf_counter() - start)
    return min(times) / len(operand_lists)


def attention(cache, sequences, tokens, context):
    """The last `tokens` of each of the `sequences`."""
    each, rows = -(-context // PAGE), sequences * tokens
    positions = np.tile(np.arange(context - tokens, context), sequences)
    places = positions, 0 * positions, np.repeat(np.arange(sequences) * each, tokens)
    qkv = normal(rows, HEADS, GROUP, DEPTH), normal(rows, HEADS, DEPTH), normal(rows, HEADS, DEPTH)
    tables = RANDOM.permutation(CAPACITY).astype(np.int32).reshape(-1, sequences * each)
    tables = tables if tokens == 1 else tables[:LAYERS]
    op = PagedAttention(DEPTH**-0.5, "cache", CAPACITY)
    taken = seconds(op, [[*qkv, *places, table, *cache] for table in tables])
    read = 8 * sequences * context * HEADS * DEPTH
    flops = 4 * (positions + 1).sum() * qkv[0][0].size
    print(
        f"{sequences:2} x {tokens:3} tokens at {context:4}: {taken * 1e6:7.1f} us, "
        f"{read / taken / 1e9:5.1f} GB/s, {flops / taken / 1e9:5.1f} GFLOP/s"
    )


def sampling(rows, temperature, top_k, top_p):
    settings = np.array([(temperature, top_k, top_p, draw) for draw in RANDOM.random(rows)])
    taken = seconds(Sample(), [[3 * normal(rows, WORDS), settings]] * 10)
    print(f"{rows:2} rows, {temperature=}, {top_k=}, {top_p=}: {taken * 1e6:.1f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threadpool_limits(parser.parse_args().threads)
    cache = normal(CAPACITY, HEADS, DEPTH, PAGE), normal(CAPACITY, HEADS, PAGE, DEPTH)
    for sequences in (1, 16):
        for context in (32, 128, 512, 4096):
            attention(cache, sequences, 1, context)
    for context in (256, 2048):
        attention(cache, 1, 256, context)
    for rows in (1, 16):
        sampling(rows, 0, math.inf, 1)
        for top_k, top_p in (math.inf, 1), (50, 1), (math.inf, 0.95), (50, 0.95):
            sampling(rows, 0.8, top_k, top_p)


if __name__ == "__main__":
    main()
