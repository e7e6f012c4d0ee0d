import subprocess
import sys

CODE = """
from concurrent.futures import ThreadPoolExecutor

import numpy
from distrt.workers.thread_limit import blas_threads, set_threads, threads_for_now

set_threads(1)
ThreadPoolExecutor().submit(set_threads, 2).result()
assert blas_threads(0) == 2
with threads_for_now(1):
    assert blas_threads(0) == 1
assert blas_threads(0) == 2
"""


def test_a_limit_holds_whichever_thread_of_a_worker_sets_it():
    assert subprocess.run([sys.executable, "-c", CODE]).returncode == 0
