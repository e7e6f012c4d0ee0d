"""Run batches through an ONNX model that is cut into stages, and compare with one process.

python examples/onnx_inference.py --stages 2
python examples/onnx_inference.py model.onnx --inputs inputs.npz --stages 4
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import distrt


def write_classifier(path, widths=(64, 512, 512, 512, 512, 10)):
    """A model with random weights and a free batch axis, for when none is given."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for n, shape in enumerate(pairwise(widths)):
        weight = (random.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)
        weights.append(numpy_helper.from_array(weight, f"dense.{n}.weight"))
        kind = "Gelu" if n < len(widths) - 2 else "Softmax"
        nodes += [
            helper.make_node(
                "MatMul", [f"x{n}", weights[-1].name], [f"h{n}"], f"/dense.{n}/MatMul"
            ),
            helper.make_node(kind, [f"h{n}"], [f"x{n + 1}"], f"/dense.{n}/{kind}"),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["batch", widths[n]])
        for n in (0, len(widths) - 1)
    )
    graph = helper.make_graph(nodes, "classifier", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)
    return {first.name: random.standard_normal((256, widths[0]), np.float32)}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="default: a small random one")
    parser.add_argument("--inputs", type=Path, help="an .npz of each input's rows, by name")
    parser.add_argument("--stages", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--cluster", help='a Ray address, or "inprocess"')
    options = parser.parse_args()
    if (options.model is None) != (options.inputs is None):
        parser.error("expected a model and --inputs together, or neither")
    if min(options.stages, options.batch) < 1:
        parser.error("expected --stages and --batch from 1 up")
    return options


def first_output(layer, batch):
    with distrt.no_grad():  # or the workers would keep activations for a backward pass
        result = layer(**batch)
    return (result[0] if isinstance(result, tuple) else result).numpy()


def run(path, inputs, options):
    layer = distrt.load(path)
    print(layer)
    rows = min(map(len, inputs.values()))
    batches = [
        {name: x[start : start + options.batch] for name, x in inputs.items()}
        for start in range(0, rows, options.batch)
    ]
    alone = first_output(layer, batches[0])
    with distrt.Pipeline(layer, stages=options.stages, cluster=options.cluster) as pipeline:
        print(pipeline.plan(batches[0]))
        start = time.perf_counter()
        outputs = [first_output(layer, batch) for batch in batches]
        seconds = time.perf_counter() - start
    print(f"{rows} rows in {len(outputs)} batches took {seconds:.2f} s, the first call included")
    gap = np.abs(outputs[0].astype(float) - alone).max()
    print(f"largest difference from one process: {gap:.1e}")


def main():
    options = parse_options()
    try:
        if options.model:
            run(options.model, dict(np.load(options.inputs)), options)
        else:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "classifier.onnx")
                run(path, write_classifier(path), options)
    except (distrt.DistrtError, OSError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
