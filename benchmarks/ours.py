"""Time distrt on a workload of peers.py. Prints one JSON line, as that script does."""

import argparse
import contextlib
import json
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peers
from threadpoolctl import threadpool_limits

import distrt
from distrt import ops


def attend(qkv):
    q, k, v = (qkv[:, :, part].transpose(0, 2, 1, 3) for part in range(3))
    return ops.attention(q, k, v, causal=True).transpose(0, 2, 1, 3)


OPS = peers.Ops(
    distrt.linear, ops.gelu, ops.layer_norm, ops.embedding, attend, ops.mse_loss, ops.cross_entropy
)


def make_layer(work, layers=None):
    layers = layers or peers.initial_weights(work)
    names = [list(layer) for layer in layers]

    def model(params, x):
        weights = [{name: params[f"{i}.{name}"] for name in one} for i, one in enumerate(names)]
        return peers.apply_layers(OPS, work, weights, x)

    return distrt.trace(
        model, {f"{i}.{name}": w for i, layer in enumerate(layers) for name, w in layer.items()}
    )


def loss_for(work):
    return lambda output, target: peers.loss_of(OPS, work, output, target)


def open_pipeline(work, layer=None, optimizer=None, **settings):
    layer = layer or make_layer(work)
    optimizer = optimizer or distrt.optim.AdamW(layer.parameters(), peers.LEARNING_RATE)
    return distrt.Pipeline(layer, loss=loss_for(work), optimizer=optimizer, **settings)


@contextlib.contextmanager
def one_cluster():
    """Saves starting Ray for each of several pipelines."""
    from distrt.driver.cluster.ray_session import ray_session

    with ray_session("local", timeout=60):
        yield


def time_steps(work, steps, eager=False, **settings):
    layer, (x, y) = make_layer(work), peers.batch_data(work)
    optimizer = distrt.optim.AdamW(layer.parameters(), peers.LEARNING_RATE)

    def eager_step():
        value = loss_for(work)(layer(x), y)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(value)

    with open_pipeline(work, layer, optimizer, **settings) as pipeline:
        step = eager_step if eager else lambda: pipeline.train_step(x, y).loss
        first = peers.measure(step, 1, 2)
        early = [worker.process_bytes for worker in pipeline.workers]
        result = peers.measure(step, 0, steps)
        workers, plan = pipeline.workers, pipeline.plan(x, y)
    return result | {
        "losses": first["losses"],
        "first_step_s": first["first_step_s"],
        "plan": str(plan).splitlines()[0],
        "peak_bytes": [worker.peak_bytes for worker in workers],
        "process_bytes": [worker.process_bytes for worker in workers],
        "growth": max(w.process_bytes / e for w, e in zip(workers, early, strict=True)) - 1,
    }


def best_gemm_rate():
    """Flops a second of two cores, each on a large product of its own."""

    def rate(size):
        a, b, c = np.ones((3, size, size), np.float32)
        return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(a, b, c), number=1, repeat=8))

    with threadpool_limits(1), ThreadPoolExecutor(2) as pool:
        return sum(pool.map(rate, [2048] * 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=peers.WORKLOADS, default="gpt")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="run_program, backward and step")
    parser.add_argument("--settings", type=json.loads, default={}, help="of the pipeline, in JSON")
    parser.add_argument("--gemm", action="store_true", help="measure only the best rate of BLAS")
    options = parser.parse_args()
    if options.gemm:
        return print(json.dumps({"flops": best_gemm_rate()}))
    work = peers.WORKLOADS[options.workload]
    print(json.dumps(time_steps(work, options.steps, options.eager, **options.settings)))


if __name__ == "__main__":
    main()
