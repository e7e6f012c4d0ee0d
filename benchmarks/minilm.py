"""Time MiniLM inference on two one-thread stages, beside ONNX Runtime with two threads.

Both run the same downloaded file on the same padded batch, and their outputs must agree. They take
turns, so that a change in the machine's speed meets both.
"""

import argparse
import statistics
import timeit

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import distrt


def padded_batch(rows, length):
    random = np.random.default_rng(0)
    mask = np.arange(length) < random.integers(length // 2 + 1, length + 1, (rows, 1))
    ids = random.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def onnx_runtime(path):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 2
    # Its threads would otherwise go on spinning into distrt's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"batch": 32, "length": 128, "calls": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    batch = padded_batch(options.batch, options.length)
    session, layer = onnx_runtime(path), distrt.load(path)
    runs = [lambda: layer(**batch).numpy(), lambda: session.run(None, batch)[0]]
    with distrt.Pipeline(layer, stages=2, threads=1) as pipeline, distrt.no_grad():
        print(pipeline.plan(batch))
        np.testing.assert_allclose(*(run() for run in runs), atol=1e-4)
        turns = [[timeit.timeit(run, number=1) for run in runs] for _ in range(options.calls)]

    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(
        f"MiniLM on {options.batch} x {options.length} tokens: distrt {ours:.3f} s, "
        f"ONNX Runtime {theirs:.3f} s; ONNX Runtime / distrt = {theirs / ours:.2f}"
    )


if __name__ == "__main__":
    main()
