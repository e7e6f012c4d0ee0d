"""Time MiniLM inference on the automatic plan, beside ONNX Runtime with two threads.

Both run the same downloaded file on the same padded batch, and their outputs must agree.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from rows import onnx_runtime, row, take_turns

import distrt


def padded_batch(rows, length):
    random = np.random.default_rng(0)
    mask = np.arange(length) < random.integers(length // 2 + 1, length + 1, (rows, 1))
    ids = random.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"batch": 32, "length": 128, "calls": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    batch = padded_batch(options.batch, options.length)
    session, layer = onnx_runtime(path), distrt.load(path)
    with distrt.Pipeline(layer, replicas="auto") as pipeline, distrt.no_grad():
        print(pipeline.plan(batch))
        seconds, outputs = take_turns(
            lambda: layer(**batch).numpy(), lambda: session.run(None, batch)[0], options.calls
        )
    np.testing.assert_allclose(*outputs, atol=1e-4)
    work = f"MiniLM inference, batch {options.batch} x {options.length}"
    print(row(work, "ONNX Runtime, 2 threads", seconds, 1.0))


if __name__ == "__main__":
    main()
