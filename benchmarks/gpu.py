"""Time a GPT-2-small training step in bfloat16 on one GPU, beside PyTorch's eager mode.

Both start from the same weights and batch, keep float32 master weights, take the batch from the
host and read the loss back every step. PyTorch gets autocast, its fused attention and fused AdamW.
Each runs in a process of its own, and their first losses must agree.

With `--int4` the blocks' matrices are frozen: distrt has them in 4 bits, and PyTorch in bfloat16.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import gpu_resnet
import numpy as np

LEARNING_RATE = 1e-4
WARM_UP = 3
# GPT-2's vocabulary is odd, which slows torch's products; users who know that round it up.
VARIANTS = [[], ["--vocabulary=50304"], ["--vocabulary=50304", "--microbatches=8"]]
VARIANTS += [["--vocabulary=50304", "--int4"], ["--int4", "--batch=1", "--length=8"]]
VARIANTS += [["--resnet", "--batch=128"]]
STEP = 2**-7  # between the values of a 4-bit weight


def initial_weights(size):
    random, width = np.random.default_rng(0), size.width

    def normal(*shape):
        return 0.02 * random.standard_normal(shape, np.float32)

    weights = {"tokens": normal(size.vocabulary, width), "positions": normal(size.length, width)}
    linears = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    for block in range(size.layers):
        for name, (inputs, outputs) in linears.items():
            weights[f"{block}.{name}.weight"] = normal(inputs * width, outputs * width)
            weights[f"{block}.{name}.bias"] = np.zeros(outputs * width, np.float32)
    for name in ["last", *(f"{block}.norm{n}" for block in range(size.layers) for n in (1, 2))]:
        weights[f"{name}.weight"] = np.ones(width, np.float32)
        weights[f"{name}.bias"] = np.zeros(width, np.float32)
    return weights


def frozen_codes(size, weights):
    """For each frozen matrix, integers from 0 to 15 that stand for `(code - 8) * STEP`."""
    frozen = [name for name, w in weights.items() if size.int4 and w.ndim == 2 and "." in name]
    return {n: np.clip(np.rint(weights[n] / STEP) + 8, 0, 15).astype(np.uint8) for n in frozen}


def gpt(size, weights, tokens, *, embed, linear, norm, gelu, attend, unstack):
    """GPT-2 with tied embeddings, in whichever framework the keywords come from."""

    def layer(function, name, x):
        return function(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = embed(tokens, weights["tokens"]) + weights["positions"]
    for block in range(size.layers):
        qkv = layer(linear, f"{block}.qkv", layer(norm, f"{block}.norm1", x))
        parts = unstack(qkv.reshape(-1, size.length, 3, size.heads, size.width // size.heads))
        mixed = attend(*(part.swapaxes(1, 2) for part in parts)).swapaxes(1, 2).reshape(x.shape)
        x = x + layer(linear, f"{block}.mix", mixed)
        hidden = gelu(layer(linear, f"{block}.up", layer(norm, f"{block}.norm2", x)))
        x = x + layer(linear, f"{block}.down", hidden)
    return layer(norm, "last", x) @ weights["tokens"].T


def time_distrt(size, tokens, labels):
    import distrt
    from distrt import ops
    from distrt.opset.packed import Packing, Unpack

    functions = {
        "embed": ops.embedding,
        "linear": ops.linear,
        "norm": ops.layer_norm,
        "gelu": lambda x: ops.gelu(x, approximate=True),
        "attend": lambda q, k, v: ops.attention(q, k, v, causal=True),
        "unstack": lambda x: [x[:, :, part] for part in range(3)],
    }
    weights, unpackings = initial_weights(size), {}
    for name, codes in frozen_codes(size, weights).items():
        packing = Packing(4, codes.shape[1], (1, 32), zero=8)
        weights[name], unpackings[name] = codes[:, ::2] + 16 * codes[:, 1::2], Unpack(packing)
        weights[f"{name}.scales"] = np.full(packing.scales_shape(codes.shape), STEP, np.float16)

    def forward(w, ids):
        wide = {name: op(w[name], w[f"{name}.scales"]) for name, op in unpackings.items()}
        return gpt(size, {**w, **wide}, ids, **functions)

    layer = distrt.trace(forward, weights)
    for name in unpackings:
        layer.parameters()[f"{name}.scales"].stop_gradient = True
    with distrt.Pipeline(
        layer,
        loss=ops.cross_entropy,
        optimizer=distrt.optim.AdamW(layer.parameters(), lr=LEARNING_RATE),
        stages=1,
        microbatches=size.microbatches,
        cluster="inprocess",
        device=size.device,
        precision="bfloat16",
    ) as pipeline:
        result = timed(size, lambda: pipeline.train_step(tokens, labels).loss)
        return {**result, "bytes": pipeline.workers[0].peak_bytes}


def time_torch(size, tokens, labels):
    import torch
    from torch.nn import functional

    device = "cuda" if size.device == "gpu" else "cpu"
    arrays = initial_weights(size)
    weights = {n: torch.tensor(w, device=device, requires_grad=True) for n, w in arrays.items()}
    for name, codes in frozen_codes(size, arrays).items():
        weights[name] = torch.tensor((codes - 8.0) * STEP, dtype=torch.bfloat16, device=device)
    trained = [w for w in weights.values() if w.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)
    functions = {
        "embed": functional.embedding,
        "linear": lambda x, weight, bias: functional.linear(x, weight.T, bias),
        "norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        "gelu": lambda x: functional.gelu(x, approximate="tanh"),
        "attend": lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
        "unstack": lambda x: x.unbind(2),
    }

    def step():
        ids, targets = (torch.from_numpy(array).to(device) for array in (tokens, labels))
        total = 0
        for x, y in zip(*(t.chunk(size.microbatches) for t in (ids, targets)), strict=True):
            with torch.autocast(device, torch.bfloat16):
                logits = gpt(size, weights, x, **functions)
                loss = functional.cross_entropy(logits.flatten(0, 1), y.flatten())
            (loss / size.microbatches).backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return total.item() / size.microbatches

    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return {**timed(size, step), "device": card, "bytes": torch.cuda.max_memory_allocated()}


def timed(size, step):
    losses, seconds = [step() for _ in range(WARM_UP)], []
    for _ in range(size.steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return {"losses": losses, "seconds": statistics.median(seconds)}


def compare(size, arguments):
    print(*arguments or ["GPT-2 small"])
    results = {}
    for side, python in (("distrt", sys.executable), ("torch", size.torch_python)):
        command = [python, __file__, *arguments, "--only", side]
        ended = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if ended.returncode:
            sys.exit(f"the {side} run failed")
        result = results[side] = json.loads(ended.stdout.splitlines()[-1])
        losses = ", ".join(f"{loss:.3f}" for loss in result["losses"])
        cost = f"{1e3 * result['seconds']:8.2f} ms a step, {result['bytes'] / 2**30:.1f} GiB"
        print(f"  {side:7}{cost}; first losses {losses}")
    ours, theirs = results["distrt"], results["torch"]
    if not np.allclose(ours["losses"], theirs["losses"], rtol=0.01):
        sys.exit("the losses differ, so the times cannot be compared")
    ratio = theirs["seconds"] / ours["seconds"]
    print(f"  distrt runs at {ratio:.2f} times the speed of torch eager on {theirs['device']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 12, "width": 768, "heads": 12, "vocabulary": 50257, "length": 1024}
    for name, default in {**sizes, "batch": 8, "microbatches": 1, "steps": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--int4", action="store_true", help="freeze the matrices, in 4 bits")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--only", choices=["distrt", "torch"], help="time one side, print JSON")
    gpu_resnet.add_arguments(parser)
    size = parser.parse_args()
    if size.only is None:
        for variant in VARIANTS if not sys.argv[1:] else [sys.argv[1:]]:
            compare(size, variant)
        return
    if size.resnet:
        measure = gpu_resnet.time_distrt if size.only == "distrt" else gpu_resnet.time_torch
        print(json.dumps(measure(size, timed)))
        return
    text = np.random.default_rng(1).integers(size.vocabulary, size=(size.batch, size.length + 1))
    measure = time_distrt if size.only == "distrt" else time_torch
    print(json.dumps(measure(size, text[:, :-1].copy(), text[:, 1:].copy())))


if __name__ == "__main__":
    main()
