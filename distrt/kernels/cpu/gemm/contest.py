"""Choose between BLAS and the packed product by measuring both, once for each machine.

The verdict is kept on disk, so that every worker and every later run sums in the same order.
"""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from llvmlite.binding import get_host_cpu_name
from threadpoolctl import threadpool_info

from distrt.folders import cache_home
from distrt.ir.types import FLOAT32, Array
from distrt.kernels.backend import ALIGNMENT, Site, Workspace
from distrt.kernels.cpu.gemm.packed import THIN_ROWS
from distrt.kernels.cpu.gemm.threaded import bind_shared
from distrt.kernels.cpu.jit.blas import thread_count, threads_rest

MARGIN = 1.05  # by less than this, BLAS keeps the job
_LEAST_WORK = 1 << 22  # multiplications; smaller products need no packing at all
_LEAST_SHARE = 1 << 24  # for each thread; BLAS wakes its own sooner
_OPERANDS, _ROUNDS = 8, 11
_VERSION = 4  # of the packed product

Binder: TypeAlias = Callable[[Site, Array, Array, Array, bool], None]


class _Kind(NamedTuple):
    """A product that stands for all those with its layout and proportions."""

    rows: int
    depth: int
    width: int
    transpose_a: bool
    transpose_b: bool
    threads: int


def packing_wins(site: Site, a: Array, b: Array, blas: Binder) -> bool:
    (rows, depth), width = a.shape, b.shape[1]
    if a.dtype != FLOAT32 or rows * depth * width < _LEAST_WORK or width < 128 or rows < 8:
        return False
    threads = thread_count()
    if threads > 1 and (rows * depth * width < threads * _LEAST_SHARE or not threads_rest()):
        return False
    side = 512 if threads == 1 else 1024
    shape = (
        (32, 1024, 1024)
        if rows <= THIN_ROWS
        else (1024, 32, 1024)
        if depth <= THIN_ROWS
        else (256, side, side)
    )
    kind = _Kind(*shape, a.strides[1] != a.itemsize, b.strides[1] != b.itemsize, threads)
    if kind not in _VERDICTS:
        _VERDICTS[kind] = _recorded(kind, lambda: _gain(site, kind, blas)) >= MARGIN
    return _VERDICTS[kind]


_VERDICTS: dict[_Kind, bool] = {}


def _gain(site: Site, kind: _Kind, blas: Binder) -> float:
    """On more operands than a core's cache holds, as in a real pass."""

    def matrix(height: int, width: int, is_transposed: bool) -> Array:
        padded = np.ones(height * width + ALIGNMENT, FLOAT32)  # to be aligned as a worker's arrays
        flat = padded[-padded.ctypes.data % ALIGNMENT // padded.itemsize :][: height * width]
        return flat.reshape((height, width), order="F" if is_transposed else "C")

    sites = [Site(site.backend, Workspace(site.backend), [], []) for _ in range(2)]
    for _ in range(_OPERANDS):
        a = matrix(kind.rows, kind.depth, kind.transpose_a)
        b = matrix(kind.depth, kind.width, kind.transpose_b)
        c = matrix(kind.rows, kind.width, False)
        for one, binder in zip(sites, (blas, bind_shared), strict=True):
            one.used = 0
            binder(one, a, b, c, kind.transpose_a)  # only weights' gradients accumulate

    clock = time.thread_time if kind.threads == 1 else time.perf_counter

    def seconds(one: Site) -> float:
        start = clock()
        for call in one.calls:
            call()
        return clock() - start + 1e-9

    return float(np.median([seconds(sites[0]) / seconds(sites[1]) for _ in range(_ROUNDS)]))


def _recorded(kind: _Kind, measure: Callable[[], float]) -> float:
    path = _folder() / "-".join(str(int(number)) for number in kind)
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    gain = measure()
    with contextlib.suppress(OSError, ValueError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(gain, file=draft, flush=True)
            with contextlib.suppress(FileExistsError):  # the first worker's verdict stands
                os.link(draft.name, path)
        return float(path.read_text())
    return gain


@cache
def _folder() -> Path:
    libraries = sorted(
        f"{one.get('architecture')} {one['version']}"
        for one in threadpool_info()
        if one["user_api"] == "blas"
    )
    machine = f"{_VERSION} {get_host_cpu_name()} {libraries}"
    return cache_home() / "distrt" / "products" / hashlib.sha256(machine.encode()).hexdigest()[:16]
