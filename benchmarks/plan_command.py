"""The time and memory of `distrt plan` for a 70B Llama on 32 GPUs, from its config alone."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
WORKERS = "--device", "gpu", "--memory-limit", "80GiB", "--stages", "32"
MOST_SECONDS, MOST_MIB = 60, 2048


def measure(folder, flags):
    """The plan's title, the seconds and the peak of resident MiB."""
    command = [sys.executable, "-m", "distrt", "plan", folder, *WORKERS, *flags.split()]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--progress", "false"], stdout=subprocess.PIPE) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"distrt plan {flags} failed")
    return output.partition(";")[0], time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        for flags in ("--input input_ids=8x2048", "--input input_ids=64x2048 --microbatches 64"):
            title, seconds, mib = measure(folder, flags)
            verdict = "met" if seconds < MOST_SECONDS and mib < MOST_MIB else "missed"
            print(
                f"{flags} ({title}): {seconds:.0f} s and {mib:,.0f} MiB; "
                f"the target of {MOST_SECONDS} s and {MOST_MIB:,} MiB is {verdict}"
            )


if __name__ == "__main__":
    main()
