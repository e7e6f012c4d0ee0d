"""Call run_program, forward and backward, with one stage of the program on each visible GPU.

python examples/multi_gpu.py
python examples/multi_gpu.py --device cpu --stages 2
"""

import argparse

import numpy as np

import distrt
from distrt import ops

WIDTH, ROWS = 64, 32


def mlp(params, x):
    for depth in range(len(params) // 2):
        x = x + ops.gelu(distrt.linear(x, params[f"{depth}.weight"], params[f"{depth}.bias"]))
    return x


def make_layer(depth):
    random, weights = np.random.default_rng(0), {}
    for index in range(depth):
        weights[f"{index}.weight"] = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
        weights[f"{index}.bias"] = np.zeros(WIDTH, np.float32)
    return distrt.trace(mlp, weights)


def forward_and_backward(layer, batch):
    """The output, the input's gradient, and every parameter's gradient."""
    info, block = layer.function_info("forward"), layer.program(batch).block()
    x = distrt.Tensor(batch, name=info.input_names()[0], stop_gradient=False)
    out = distrt.Tensor(name=info.output_names()[0])
    parameters = list(layer.parameters().values())
    distrt.run_program([x], parameters, [out], [distrt.Scope()], None, "global_block", block)
    (out * out).mean().backward()
    return [out.numpy(), *(tensor.grad.numpy() for tensor in (x, *parameters))]


def count_workers(layer, settings):
    """A pipeline that is given no number of stages starts a worker on every GPU of its cluster."""
    with distrt.Pipeline(layer, **settings) as pipeline:
        return len(pipeline.workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--stages", type=int, help="by default, one for each GPU")
    parser.add_argument("--cluster", help='a Ray address, or "inprocess"')
    options = parser.parse_args()

    batch = np.random.default_rng(1).standard_normal((ROWS, WIDTH), np.float32)
    layer = make_layer(depth=16)
    settings = {"device": options.device, "cluster": options.cluster}
    # Left to itself, the planner would find one GPU fastest for so small a model.
    stages = options.stages or count_workers(layer, settings)
    with distrt.Pipeline(layer, stages=stages, **settings) as pipeline:
        results = forward_and_backward(layer, batch)
        for worker in pipeline.workers:
            print(f"stages {list(worker.stages)} ran on {worker.device} in process {worker.pid}")

    for actual, expected in zip(results, forward_and_backward(make_layer(16), batch), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
    print("The output and all gradients match those of one process on the CPU.")


if __name__ == "__main__":
    try:
        main()
    except distrt.DistrtError as error:
        raise SystemExit(error) from None
