"""Run a model that Paddle exported across a pipeline of Ray actors. Paddle is not needed."""

import argparse
import sys

import numpy as np

import distrt


def shape(text):
    return tuple(int(size) for size in text.split("x"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the export's folder, its prefix, or any one of its files")
    parser.add_argument("--stages", type=int, default=2)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--inputs", help="an .npz file with an array for each input, by name")
    source.add_argument(
        "--shape", type=shape, help="random floats for a model of one input, such as 8x3x224x224"
    )
    parser.add_argument("--outputs", help="an .npz file to write the outputs to")
    arguments = parser.parse_args()
    if arguments.outputs:
        distrt.check_output_path(arguments.outputs)

    layer = distrt.load(arguments.model)
    print(layer)
    info = layer.function_info("forward")
    if arguments.inputs:
        inputs = dict(np.load(arguments.inputs))
    else:
        noise = np.random.default_rng(0).standard_normal(arguments.shape, np.float32)
        inputs = {info.input_names()[0]: noise}

    with distrt.Pipeline(layer, stages=arguments.stages) as pipeline, distrt.no_grad():
        print(pipeline.plan(inputs))
        results = layer.forward([inputs[name] for name in info.input_names()])

    outputs = {name: y.numpy() for name, y in zip(info.output_names(), results, strict=True)}
    for name, y in outputs.items():
        print(f"{name}: {y.dtype}{list(y.shape)}, from {y.min():.4g} to {y.max():.4g}")
    if arguments.outputs:
        np.savez(arguments.outputs, **outputs)


if __name__ == "__main__":
    try:
        main()
    except (distrt.DistrtError, OSError) as error:
        sys.exit(f"error: {error}")
