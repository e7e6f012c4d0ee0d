"""Train a byte-level GPT with tied embeddings on a text, across two Ray actors.

python examples/train_gpt.py
python examples/train_gpt.py --text book.txt --steps 2000 --stages 4
distrt submit --address http://head:8265 examples/train_gpt.py --checkpoint-dir /mnt/shared/gpt
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import distrt
from distrt import ops

LAYERS, WIDTH, HEADS, CONTEXT, BYTES, BATCH = 4, 128, 4, 64, 256, 32


def initial_weights(random):
    def matrix(rows, columns, scale=1.0):
        return random.standard_normal((rows, columns), np.float32) * scale

    def dense(name, rows, columns, scale=1.0):
        weight = matrix(rows, columns, scale / math.sqrt(rows))
        return {f"{name}.weight": weight, f"{name}.bias": np.zeros(columns, np.float32)}

    def norm(name):
        ones = np.ones(WIDTH, np.float32)
        return {f"{name}.weight": ones, f"{name}.bias": 0 * ones}

    weights = {"tokens": matrix(BYTES, WIDTH, 0.1), "positions": matrix(CONTEXT, WIDTH, 0.1)}
    for block in (f"blocks.{index}" for index in range(LAYERS)):
        weights |= norm(f"{block}.norm1") | norm(f"{block}.norm2")
        weights |= dense(f"{block}.qkv", WIDTH, 3 * WIDTH)
        weights |= dense(f"{block}.merge", WIDTH, WIDTH, 0.1)
        weights |= dense(f"{block}.up", WIDTH, 4 * WIDTH)
        weights |= dense(f"{block}.down", 4 * WIDTH, WIDTH, 0.1)
    return weights | norm("norm")


def gpt(params, ids):
    def dense(name, x):
        return distrt.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def norm(name, x):
        return ops.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"])

    batch, length = ids.shape
    x = ops.embedding(ids, params["tokens"]) + params["positions"][:length]
    for block in (f"blocks.{index}" for index in range(LAYERS)):
        qkv = dense(f"{block}.qkv", norm(f"{block}.norm1", x)).reshape(batch, length, 3, HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        mixed = ops.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)
        x = x + dense(f"{block}.merge", mixed)
        x = x + dense(f"{block}.down", ops.gelu(dense(f"{block}.up", norm(f"{block}.norm2", x))))
    return norm("norm", x) @ params["tokens"].T  # tied: the first and last stages both hold it


def draw_batch(data, random):
    starts = random.integers(len(data) - CONTEXT, size=(BATCH, 1))
    windows = data[starts + np.arange(CONTEXT + 1)].astype(np.int64)
    return windows[:, :-1], windows[:, 1:]


def sample(layer, prompt, count, random):
    text = list(prompt)
    for _ in range(count):  # a full window each time, so that one plan serves every call
        logits = layer(np.array([text[-CONTEXT:]], np.int64)).numpy()[0, -1]
        text.append(np.argmax(logits / 0.7 + random.gumbel(size=BYTES)))
    return bytes(text[len(prompt) :]).decode(errors="replace")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--stages", type=int, help="2, unless --config says otherwise")
    parser.add_argument("--cluster", help='a Ray address, or "inprocess"')
    parser.add_argument("--checkpoint-dir", help="where to save the run, and resume it from")
    parser.add_argument("--config", type=Path, help="a YAML file of settings")
    return parser.parse_args()


def main():
    options, random = parse_options(), np.random.default_rng(0)
    text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    if len(text) < 20 * CONTEXT:
        raise SystemExit(f"expected a text of at least {20 * CONTEXT} bytes, got {len(text)}")
    training, validation = np.split(np.frombuffer(text, np.uint8), [len(text) * 9 // 10])

    def learning_rate(step):
        return 4e-3 * min((step + 1) / 20, 1.05 - step / options.steps)

    layer = distrt.trace(gpt, initial_weights(random))
    optimizer = distrt.optim.AdamW(layer.parameters(), learning_rate, betas=(0.9, 0.95))
    flags = {name: vars(options)[name] for name in ("stages", "cluster", "checkpoint_dir")}
    with distrt.Pipeline(
        layer,
        options.config or distrt.Config(stages=2, microbatches=8, clip_norm=1.0),
        loss=ops.cross_entropy,
        optimizer=optimizer,
        **{name: value for name, value in flags.items() if value is not None},
    ) as pipeline:
        print(pipeline.plan(*draw_batch(training, random)), flush=True)
        for step in (progress := trange(pipeline.step, options.steps, unit="step")):
            # By the step alone, so that a resumed run goes on with the same data.
            result = pipeline.train_step(*draw_batch(training, np.random.default_rng(step)))
            speed = BATCH * CONTEXT / result.seconds
            progress.set_postfix_str(f"loss {result.loss:.3f}, {speed:,.0f} tokens/s", False)

        layer.eval()
        with distrt.no_grad():
            batches = [draw_batch(validation, random) for _ in range(8)]
            loss = np.mean([ops.cross_entropy(layer(x), y).item() for x, y in batches])
            print(f"validation loss {loss:.3f} (a blind guess gives {math.log(BYTES):.3f})")
            print(f"sample:\n{sample(layer, validation[:CONTEXT], 300, random)}")


if __name__ == "__main__":
    try:
        main()
    except (distrt.DistrtError, OSError) as error:
        raise SystemExit(error) from None
