"""Train random Llamas that are written to disk layer by layer, and measure each process's memory.

python benchmarks/large_models.py [full] [lora]

Each run is a process of its own, which this one watches. They need 20 GB in the temporary folder.
"""

import argparse
import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

WORKERS, STEPS, RATE, GIB = 4, 3, 1e-4, 2**30
SIZES = {  # width, inner width, layers, vocabulary
    "tiny": (128, 256, 4, 512),
    "0.4B": (1024, 4096, 20, 32000),
    "7B": (4096, 11008, 32, 32000),
}


def write_model(folder, size):
    import torch
    import transformers
    from safetensors.torch import save_file

    width, inner, layers, vocabulary = SIZES[size]
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        vocab_size=vocabulary,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {n: x.shape for n, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    places = {
        name: f"{re.match(r'.*layers.[0-9]+|', name)[0] or 'ends'}.safetensors" for name in shapes
    }
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(vocabulary * width + 2**20)).bfloat16()  # faster than fresh numbers

    def values(shape):
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return pool[torch.randint(2**20, ()) :][: shape.numel()].view(shape).clone()

    for shard in dict.fromkeys(places.values()):
        save_file({n: values(shapes[n]) for n in shapes if places[n] == shard}, f"{folder}/{shard}")
    Path(folder, "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )
    return {"weights": sum(shape.numel() for shape in shapes.values())}


def batch_for(step, size):
    ids = np.random.default_rng(step).integers(SIZES[size][3], size=(2, 64))
    return {"input_ids": ids, "labels": ids}


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def train_all(folder, size):
    """Through a checkpoint, a killed worker and save_pretrained."""
    import distrt

    layer = distrt.from_pretrained(folder).train()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=RATE)
    settings = {"stages": WORKERS, "checkpoint_dir": f"{folder}/run", "checkpoint_every": 2}
    with distrt.Pipeline(layer, optimizer=optimizer, **settings) as pipeline:
        losses = [pipeline.train_step(batch_for(step, size)).loss for step in range(STEPS - 1)]
        before = [peak_bytes(worker.pid) for worker in pipeline.workers]
        os.kill(pipeline.workers[1].pid, signal.SIGKILL)
        losses.append(pipeline.train_step(batch_for(STEPS - 1, size)).loss)
        layer.save_pretrained(f"{folder}/tuned")
        after = [peak_bytes(worker.pid) for worker in pipeline.workers]
    return {"losses": losses, "workers": sum(map(max, before, after)), "driver": peak_bytes("self")}


def train_in_torch(folder, size):
    """With one more loss of its own weights, and the same of those that distrt saved."""
    import torch
    from transformers import AutoModelForCausalLM

    def loss_of(module, step):
        return module(**{n: torch.from_numpy(x) for n, x in batch_for(step, size).items()}).loss

    module, losses = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train(), []
    optimizer = torch.optim.AdamW(module.parameters(), lr=RATE, fused=True)
    for step in range(STEPS):
        (loss := loss_of(module, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    saved = AutoModelForCausalLM.from_pretrained(f"{folder}/tuned")
    with torch.no_grad():
        return {"losses": losses, "last": [loss_of(one, 0).item() for one in (module, saved)]}


def train_adapter(folder, size):
    import peft

    import distrt

    start = time.perf_counter()
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    layer = distrt.from_pretrained(folder, lora=lora, quantize="int4").train()
    optimizer = distrt.optim.AdamW(layer.parameters(), lr=RATE)
    with distrt.Pipeline(layer, optimizer=optimizer, stages=WORKERS) as pipeline:
        results = [pipeline.train_step(batch_for(0, size))]
        first = time.perf_counter() - start
        results += [pipeline.train_step(batch_for(0, size)) for _ in range(STEPS - 1)]
        layer.save_pretrained(f"{folder}/adapter")
    losses = [result.loss for result in results]
    return {
        "losses": losses,
        "first_s": first,
        "step_s": results[-1].seconds,
        "driver": peak_bytes("self"),
    }


def private_bytes(process):
    """Its heap and its share of shared memory, but no mapped file."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", text)))
    return 0


def watched(job, folder, size):
    """What the job returns, and the peak of all its processes together, Ray's included."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, __file__, "--job", job.__name__, folder, size]
        child, peak = psutil.Popen(command, stdout=output), 0
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(map(private_bytes, [child, *child.children(recursive=True)])))
            time.sleep(0.5)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
        output.seek(0)
        return json.loads(output.read().splitlines()[-1]) | {"all": peak}


def full():
    with tempfile.TemporaryDirectory() as folder:
        watched(write_model, folder, "tiny")
        interpreters = watched(train_all, folder, "tiny")["workers"]
    with tempfile.TemporaryDirectory() as folder:
        weights = watched(write_model, folder, "0.4B")["weights"]
        ours, theirs = (watched(job, folder, "0.4B") for job in (train_all, train_in_torch))
    gap = np.abs(np.subtract(ours["losses"], theirs["losses"])).max()
    print(f"{weights / 1e9:.2f}B weights, all trained with AdamW on {WORKERS} workers")
    print(f"  losses {ours['losses']}, within {gap:.1e} of torch's; target 1e-3")
    print(f"  the saved model's loss is within {np.ptp(theirs['last']):.1e} of torch's model's")
    print(f"  the driver's peak: {ours['driver'] / GIB:.2f} GiB; target under 1")
    print(
        f"  the workers' peaks: {ours['workers'] / GIB:.2f} GiB, of which {interpreters / GIB:.2f} "
        f"on a tiny model; {(ours['workers'] - interpreters) / weights:.2f} bytes a weight; "
        "target under 18.4"
    )


def lora():
    with tempfile.TemporaryDirectory() as folder:
        weights = watched(write_model, folder, "7B")["weights"]
        ours = watched(train_adapter, folder, "7B")
    print(f"{weights / 1e9:.2f}B weights in int4 with LoRA on {WORKERS} workers")
    print(f"  losses {ours['losses']}")
    print(
        f"  the first step ends after {ours['first_s']:.0f} s; a step takes {ours['step_s']:.1f} s"
    )
    print(f"  all processes: {ours['all'] / GIB:.2f} GiB; target under 8")
    print(f"  the driver's peak: {ours['driver'] / GIB:.2f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["full", "lora"])
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        logging.getLogger("distrt").setLevel(logging.ERROR)
        print(json.dumps(globals()[options.job[0]](*options.job[1:])))
        return
    for part in options.parts:
        {"full": full, "lora": lora}[part]()


if __name__ == "__main__":
    main()
