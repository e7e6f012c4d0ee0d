"""Time and memory as the work grows tenfold, memory beside torch, and the time to a first step."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import ours
import peers

MIB = 2**20
HERE = Path(__file__).parent
TORCH_PEAK = """
import resource, runpy, sys
sys.argv[1:] = ["--workload", "gpt", "--peer", "torch-pipelining-1f1b", "--steps", "2"]
import peers; peers.main(); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def growth():
    base, before = replace(peers.WORKLOADS["gpt"], width=128, batch=20, seq=64), None
    for name, work, count in (
        ("a small GPT", base, 2),
        ("10x the layers", replace(base, layers=40), 2),
        ("10x the batch", replace(base, batch=200), 2),
        ("10x the batch and micro-batches", replace(base, batch=200), 20),
    ):
        result = ours.time_steps(work, 4, stages=2, microbatches=count, schedule="1f1b")
        now = result["median_s"], max(result["peak_bytes"])
        before = before or now
        print(f"{name}: {now[0] / before[0]:.1f}x the time, {now[1] / before[1]:.1f}x the memory")


def memory():
    result = ours.time_steps(peers.WORKLOADS["gpt"], 20, stages=2, microbatches=8, schedule="1f1b")
    lines = subprocess.check_output([sys.executable, "-c", TORCH_PEAK], cwd=HERE, text=True)
    print(
        f"gpt, the largest process: distrt {max(result['process_bytes']) / MIB:.0f} MiB "
        f"(arrays {max(result['peak_bytes']) / MIB:.0f}; {result['growth']:+.1%} in 20 steps), "
        f"torch {json.loads(lines.splitlines()[-1]) / MIB:.0f} MiB"
    )


def first_step():
    command = [sys.executable, HERE.parent / "examples/train_gpt.py", "--steps=3"]
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), cache)
        for state in ("cold", "warm"):
            start, seen = time.perf_counter(), b""
            pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            with subprocess.Popen(command, env=variables, **pipes) as example:
                while b"tokens/s" not in seen and (more := example.stderr.read1()):
                    seen += more
                print(f"the example's first step, {state}: {time.perf_counter() - start:.1f} s")
                example.communicate()


if __name__ == "__main__":
    first_step()
    with ours.one_cluster():
        growth()
        memory()
