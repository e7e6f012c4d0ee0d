"""Export a group of cases with Paddle's own outputs and gradients.

Usage: python -m paddle_cases.export GROUP FOLDER [NAME ...]

With no arguments, print the names of every group's cases as JSON.

Each case gets a folder with `model.*` and `reference.npz`, or with `refused.txt` if this version
of Paddle cannot run or export it. The loss is the sum of `out_<i> * cot_<i>`.
"""

import importlib
import json
import sys
import traceback
import zlib
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.base.proto import framework_pb2

GROUPS = ("tensors", "layers", "control", "sequences", "images", "decoders", "vision")
GROUPS += ("stops", "edges", "quantised")


def perturb(model, rng):
    """Zero biases, unit scales and untouched running statistics would hide mistakes."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            noise = rng.uniform(-0.2, 0.2, weight.shape) * (2 if "_variance" in name else 1)
            weight.set_value((weight.numpy() + noise).astype(weight.numpy().dtype))


def flattened(result):
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, (list, tuple)):
        return [tensor for part in result for tensor in flattened(part)]
    return [result]


def reference(model, arrays, rng):
    model.eval()
    for layer in model.sublayers():
        if isinstance(layer, (nn.LSTM, nn.GRU, nn.SimpleRNN)):
            layer.train()  # Paddle's fused RNN has no backward in eval mode
    inputs = [paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") for x in arrays]
    record = {f"in_{place}": x for place, x in enumerate(arrays)}
    loss = 0
    for place, output in enumerate(flattened(model(*inputs))):
        value = record[f"out_{place}"] = np.array(output.numpy())
        if value.dtype.kind == "f" and not output.stop_gradient:
            cotangent = np.asarray(rng.standard_normal(value.shape), value.dtype)
            record[f"cot_{place}"] = cotangent
            loss = loss + (output * paddle.to_tensor(cotangent)).sum().astype("float64")
    loss.backward()
    leaves = {f"gin_{place}": x for place, x in enumerate(inputs)}
    leaves |= {f"grad_{weight.name}": weight for weight in model.parameters()}
    for key, leaf in leaves.items():
        if not leaf.stop_gradient:
            record[key] = (paddle.zeros_like(leaf) if leaf.grad is None else leaf.grad).numpy()
    return record


def strip_call_stacks(path):
    """A legacy program holds Python tracebacks, which name the files of whoever exported it."""
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for attribute in (a for block in program.blocks for op in block.ops for a in op.attrs):
        if attribute.name == "op_callstack":
            attribute.ClearField("strings")
    path.write_bytes(program.SerializeToString())


def export(name, case, folder):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = case.build()
        perturb(model, rng)
        saved = {key: value.numpy().copy() for key, value in model.state_dict().items()}
        record = reference(model, [one.sample(rng) for one in case.inputs], rng)
        model.set_state_dict(saved)
        model.eval()
        specs = [one.spec(f"x{place}") for place, one in enumerate(case.inputs)]
        paddle.jit.save(model, str(folder / "model"), specs)
    for path in folder.glob("*.pdmodel"):
        strip_call_stacks(path)
    np.savez(folder / "reference.npz", coupled=case.coupled, tolerance=case.tolerance, **record)


def cases_of(group):
    return importlib.import_module(f"paddle_cases.{group}").CASES


def main(group, target, *names):
    paddle.set_device("cpu")
    cases = cases_of(group)
    for name in names or cases:
        folder = Path(target) / name
        folder.mkdir(parents=True, exist_ok=True)
        try:
            export(name, cases[name], folder)
        except Exception:
            (folder / "refused.txt").write_text(traceback.format_exc())
            paddle.disable_static()


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        print(json.dumps({group: list(cases_of(group)) for group in GROUPS}))
