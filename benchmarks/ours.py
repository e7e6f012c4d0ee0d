"""Time distrt on a workload of peers.py. Prints one JSON line, as that script does."""

import argparse
import json
from typing import Any

import peers

import distrt
from distrt import ops


def attend(qkv: Any) -> Any:
    q, k, v = (qkv[:, :, part].transpose(0, 2, 1, 3) for part in range(3))
    return ops.attention(q, k, v, causal=True).transpose(0, 2, 1, 3)


OPS = peers.Ops(
    distrt.linear, ops.gelu, ops.layer_norm, ops.embedding, attend, ops.mse_loss, ops.cross_entropy
)


def make_layer(work: peers.Workload) -> distrt.Layer:
    layers = peers.initial_weights(work)
    names = [list(layer) for layer in layers]

    def model(params: Any, x: Any) -> Any:
        weights = [{name: params[f"{i}.{name}"] for name in one} for i, one in enumerate(names)]
        return peers.apply_layers(OPS, work, weights, x)

    return distrt.trace(
        model, {f"{i}.{name}": w for i, layer in enumerate(layers) for name, w in layer.items()}
    )


def time_steps(workload: str, steps: int, eager: bool = False, **settings: Any) -> dict[str, Any]:
    work = peers.WORKLOADS[workload]
    layer, (x, y) = make_layer(work), peers.batch_data(work)
    optimizer = distrt.optim.AdamW(layer.parameters(), peers.LEARNING_RATE)

    def loss(output: Any, target: Any) -> Any:
        return peers.loss_of(OPS, work, output, target)

    def eager_step() -> float:
        value = loss(layer(x), y)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(value)

    with distrt.Pipeline(layer, loss=loss, optimizer=optimizer, **settings) as pipeline:
        step = eager_step if eager else lambda: pipeline.train_step(x, y).loss
        result = peers.measure(step, 3, 1)
        early = [worker.peak_bytes for worker in pipeline.workers]
        result |= peers.measure(step, 0, steps) | {"losses": result["losses"]}
        late = [worker.peak_bytes for worker in pipeline.workers]
        plan = pipeline.plan(x, y)
    return result | {
        "memory_growth": round(max(b / a for a, b in zip(early, late, strict=True)) - 1, 4),
        "plan": str(plan).splitlines()[0],
        "predicted_s": plan.predicted_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=peers.WORKLOADS, required=True)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="run_program, backward and step")
    parser.add_argument("--settings", type=json.loads, default={}, help="of the pipeline, in JSON")
    options = parser.parse_args()
    print(json.dumps(time_steps(options.workload, options.steps, options.eager, **options.settings)))


if __name__ == "__main__":
    main()
