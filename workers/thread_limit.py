"""Limit the threads of BLAS from any thread of a worker's process."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from threadpoolctl import threadpool_info, threadpool_limits


@cache
def _owner() -> ThreadPoolExecutor:
    """For OpenBLAS, threadpoolctl obeys the first thread to set a limit, and ignores others."""
    return ThreadPoolExecutor(1, "distrt limits")


def set_threads(threads: int) -> None:
    _owner().submit(threadpool_limits, threads).result()
    threadpool_limits(threads)  # other libraries keep a limit for each thread


def blas_threads(default: int) -> int:
    pools = (pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
    return int(min(pools, default=default))


@contextlib.contextmanager
def threads_for_now(threads: int) -> Iterator[None]:
    before = blas_threads(threads)
    set_threads(threads)
    try:
        yield
    finally:
        set_threads(before)
