"""Time a GPT-2-small training step in bfloat16 on one GPU, beside PyTorch, eager and compiled.

Both start from the same weights and batch, keep float32 master weights, take the batch from the
host and read the loss back every step. PyTorch gets autocast, its fused attention and fused AdamW.
`torch.compile` takes its forward pass and loss. Each side runs in a process of its own, and their
first losses must agree.

With `--int4` the blocks' matrices are frozen: distrt has them in 4 bits, and PyTorch in bfloat16.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import gpu_llama
import gpu_resnet
import numpy as np

LEARNING_RATE = 1e-4
WARM_UP = 3
# GPT-2's vocabulary is odd, which slows torch's products; users who know that round it up.
ROUND = "--vocabulary=50304"
VARIANTS = [[], [ROUND], [ROUND, "--dropout=0.1"], [ROUND, "--microbatches=8"]]
VARIANTS += [[ROUND, "--int4"], ["--int4", "--batch=1", "--length=8"]]
VARIANTS += [["--resnet", "--batch=128"]]
LLAMA = ["--generate", "--layers=16", "--width=2048", "--heads=32", "--vocabulary=128256"]
VARIANTS += [[*LLAMA, "--length=128", "--steps=5", f"--batch={count}"] for count in (1, 64)]
STEP = 2**-7  # between the values of a 4-bit weight
PEERS = {"torch": "eager torch", "compiled": "compiled torch", "generate": "transformers"}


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


def gpt(size, weights, tokens, *, embed, linear, norm, gelu, attend, unstack, drop):
    """GPT-2 with tied embeddings, in whichever framework the keywords come from."""

    def layer(function, name, x):
        return function(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = drop(embed(tokens, weights["tokens"]) + weights["positions"])
    for block in range(size.layers):
        qkv = layer(linear, f"{block}.qkv", layer(norm, f"{block}.norm1", x))
        parts = unstack(qkv.reshape(-1, size.length, 3, size.heads, size.width // size.heads))
        mixed = attend(*(part.swapaxes(1, 2) for part in parts)).swapaxes(1, 2).reshape(x.shape)
        x = x + drop(layer(linear, f"{block}.mix", mixed))
        hidden = gelu(layer(linear, f"{block}.up", layer(norm, f"{block}.norm2", x)))
        x = x + drop(layer(linear, f"{block}.down", hidden))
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
        "attend": lambda q, k, v: ops.attention(q, k, v, causal=True, dropout=size.dropout),
        "unstack": lambda x: [x[:, :, part] for part in range(3)],
        "drop": lambda x: ops.dropout(x, size.dropout),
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
        "attend": lambda *qkv: functional.scaled_dot_product_attention(
            *qkv, dropout_p=size.dropout, is_causal=True
        ),
        "unstack": lambda x: x.unbind(2),
        "drop": lambda x: functional.dropout(x, size.dropout),
    }

    def loss_of(x, y):
        logits = gpt(size, weights, x, **functions)
        return functional.cross_entropy(logits.flatten(0, 1), y.flatten())

    if size.only == "compiled":
        loss_of = torch.compile(loss_of, fullgraph=True)

    def step():
        ids, targets = (torch.from_numpy(array).to(device) for array in (tokens, labels))
        total = 0
        for x, y in zip(*(t.chunk(size.microbatches) for t in (ids, targets)), strict=True):
            with torch.autocast(device, torch.bfloat16):
                loss = loss_of(x, y)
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


def targets(size):
    """The peers of a variant, each with the share of its speed that distrt aims at, or None."""
    if size.resnet:
        return {"torch": 0.8}
    if size.generate:
        return {"generate": None}
    return {"torch": None, "compiled": None if size.int4 else 1.0}


def run_side(size, arguments, side):
    python = sys.executable if side == "distrt" else size.torch_python
    command = [python, __file__, *arguments, "--only", side]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        print(f"  the {side} run failed")
        return None
    result = json.loads(ended.stdout.splitlines()[-1])
    losses = ", ".join(f"{loss:.3f}" for loss in result["losses"])
    cost = f"{1e3 * result['seconds']:8.2f} ms a step, {result['bytes'] / 2**30:.1f} GiB"
    print(f"  {side:9}{cost}; first losses {losses}")
    return result


def compare(size, arguments):
    """Returns whether distrt could be compared with every peer."""
    print(*arguments or ["GPT-2 small"])
    ours, compared = run_side(size, arguments, "distrt"), 0
    for side, target in targets(size).items() if ours else ():
        if (theirs := run_side(size, arguments, side)) is None:
            continue
        if not np.allclose(ours["losses"], theirs["losses"], rtol=0.01):
            print("    the losses differ, so the times cannot be compared")
            continue
        compared += 1
        ratio = theirs["seconds"] / ours["seconds"]
        goal = f" (target {target:.2f}: {'met' if ratio >= target else 'missed'})" if target else ""
        peer = f"{PEERS[side]} on {theirs['device']}"
        print(f"    distrt runs at {ratio:.2f} times the speed of {peer}{goal}")
    return compared == len(targets(size))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 12, "width": 768, "heads": 12, "vocabulary": 50257, "length": 1024}
    for name, default in {**sizes, "batch": 8, "microbatches": 1, "steps": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dropout", type=float, default=0.0, help="GPT-2 trains with 0.1")
    parser.add_argument("--int4", action="store_true", help="freeze the matrices, in 4 bits")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--only", choices=["distrt", *PEERS], help="time one side, print JSON")
    gpu_resnet.add_arguments(parser)
    gpu_llama.add_arguments(parser)
    size = parser.parse_args()
    if size.only is None:
        variants = [sys.argv[1:]] if sys.argv[1:] else VARIANTS
        compared = [compare(parser.parse_args(variant), variant) for variant in variants]
        if not all(compared):
            sys.exit("some runs could not be compared")
        return
    if size.resnet or size.generate:
        sides = gpu_resnet if size.resnet else gpu_llama
        measure = sides.time_distrt if size.only == "distrt" else sides.time_torch
        print(json.dumps(measure(size, timed)))
        return
    text = np.random.default_rng(1).integers(size.vocabulary, size=(size.batch, size.length + 1))
    measure = time_distrt if size.only == "distrt" else time_torch
    print(json.dumps(measure(size, text[:, :-1].copy(), text[:, 1:].copy())))


if __name__ == "__main__":
    main()
