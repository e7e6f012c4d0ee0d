"""A user's script: it trains on Ray, compares with the eager tape, and prints what it saw."""

import json
import os
import subprocess
import sys

import numpy as np

import distrt
from distrt import ops


def cube(x):
    return [x**3]


def model(p, ids):
    hidden = ops.custom("cube", ops.tanh(ops.embedding(ids, p["table"]) @ p["a"]))
    return ops.tanh(hidden @ p["b"]) @ p["table"].T


builder = distrt.OpMetaInfoBuilder("cube").inputs(["X"]).outputs(["Y"])
builder.set_kernel_fn(cube).set_rowwise().set_backward_op("cube_grad").inputs(
    ["X", "Y@GRAD"]
).outputs(["X@GRAD"]).set_kernel_fn(lambda x, dy: [3 * x * x * dy])
distrt.register_all_custom_operator()

random = np.random.default_rng(0)
weights = {n: random.normal(size=(9 if n == "table" else 4, 4)) for n in ("table", "a", "b")}
ids, labels = random.integers(9, size=(2, 7, 3))
plain = {name: distrt.Tensor(array, stop_gradient=False) for name, array in weights.items()}
ops.cross_entropy(model(plain, ids), labels).backward()

before, layer = dict(os.environ), distrt.trace(model, weights)
with distrt.Pipeline(layer, loss=ops.cross_entropy, stages=2, **json.loads(sys.argv[1])) as pipe:
    pipe.forward_backward(ids, labels)
    for name, tensor in layer.parameters().items():
        np.testing.assert_allclose(tensor.grad, plain[name].grad, 1e-9, 1e-9)
    seen = {
        "plan": str(pipe.plan(ids, labels)),
        "pids": [worker.pid for worker in pipe.workers],
        "nodes": len({worker.node_id for worker in pipe.workers}),
        "changed": [name for name in before if os.environ.get(name) != before[name]],
    }
    if "listeners" in sys.argv:
        lines = subprocess.check_output(["ss", "-Hltun"], text=True).splitlines()
        seen["listeners"] = [line.split()[4].rpartition(":")[0] for line in lines]
    print(json.dumps(seen), flush=True)
    while "forever" in sys.argv:
        pipe.forward_backward(ids, labels)
