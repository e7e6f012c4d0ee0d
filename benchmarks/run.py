"""Measure distrt beside its peers, and print the tables of docs/performance.md.

python benchmarks/run.py [steps] [nodes] [imported] [scripts] [sharded] [planning] [faults]
                         [driver_memory] [shard_memory] [scaling] [packed] [plan_command]
                         [mesh_plan] [sharded_state] [large_models] [perplexity] [generation]

Each peer counts with the better of its default and tuned forms. Sides take turns, each in a fresh
process, and a figure is the best of the turns' medians, since noise only ever adds time.
The rows of `nodes` are medians of the ratios of steps that take turns.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import chart
import peers

HERE = Path(__file__).parent
PIPELINE = {"stages": 2, "microbatches": 8}
AUTOMATIC = {"replicas": "auto"}


def results_of(script, *arguments, variables=()):
    """The JSON lines that a script prints."""
    command = [sys.executable, HERE / script, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | dict(variables))
    if run.returncode:
        raise SystemExit(f"{script} failed:\n{run.stderr[-3000:]}")
    return [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]


def ours(workload, settings, *flags):
    return "ours.py", "--workload", workload, "--settings", json.dumps(settings), *flags


def theirs(workload, *names):
    forms = [(), ("--tuned",)]
    return [("peers.py", "--workload", workload, "--peer", n, *f) for n in names for f in forms]


def contest(our_command, their_commands, turns):
    """Our best result and the peers'. All must have computed the same losses."""
    sides = [[], []]
    for _ in range(turns):
        for side, commands in zip(sides, ([our_command], their_commands), strict=True):
            steps = ("--steps", 300 if "tiny" in our_command else 20)
            side += [results_of(*command, *steps)[-1] for command in commands]
    for result in sides[0] + sides[1]:
        pairs = zip(result["losses"], sides[0][0]["losses"], strict=True)
        if not all(math.isclose(a, b, abs_tol=2e-4) for a, b in pairs):
            raise SystemExit(f"the losses differ: {result} against {sides[0][0]}")
    return [min(side, key=lambda result: result["median_s"]) for side in sides]


def row(work, against, results, target):
    ours_s, peer_s = (result["median_s"] for result in results)
    note = results[0]["plan"].partition(";")[0]
    if "peer" in results[1]:
        note += f"; peer: {results[1]['peer']}{' tuned' * results[1]['tuned']}"
    times = {"ours_s": ours_s, "peer_s": peer_s}
    return {"work": work, "against": against, "target": target, "note": note} | times


def step_rows(turns):
    for workload, target in (("gpt", 1.4), ("mlp", 1.7), ("tiny", 8)):
        peer = theirs(workload, "torch-pipelining-1f1b")
        results = contest(ours(workload, PIPELINE), peer, turns)
        yield row(f"{workload}, 2 stages, 8 micro-batches", "torch pipelining", results, target)
    for workload, target in (("mlp", 1.0), ("gpt", 1.2)):
        peer = theirs(workload, "torch-1proc-2threads", "jax")
        results = contest(ours(workload, AUTOMATIC), peer, turns)
        yield row(f"{workload}, automatic plan", "torch or JAX, one process", results, target)
    floor = {
        "median_s": peers.WORKLOADS["gpt"].gemm_flops / results_of("ours.py", "--gemm")[0]["flops"]
    }
    yield row(
        "gpt, automatic plan", "its products at the best BLAS rate", [results[0], floor], 1 / 1.35
    )
    gpipe = PIPELINE | {"schedule": "gpipe"}
    results = contest(ours("gpt", gpipe, "--eager"), [ours("gpt", gpipe)], turns)
    yield row("gpt, eager `run_program`", "`train_step` under GPipe", results, 1 / 1.1)


def node_rows(turns):
    for flags in ((), ("--tls",)):
        yield from results_of("two_nodes.py", "--pairs", 30 * turns, *flags)


def imported_rows(turns):
    """Both sides take turns within one process, so the form that suits the peer better counts."""
    for script in (
        "distilgpt2.py",
        "smollm.py",
        "resnet.py",
        "minilm.py",
        "ocr.py",
        "deep_import.py",
    ):
        forms = [results_of(script, variables=form) for form in ({}, peers.TUNED)]
        for pair in zip(*forms, strict=True):
            yield min(pair, key=lambda one: one["peer_s"] / one["ours_s"])
    yield from results_of("resnet.py", "--replicas", "--steps", "40")


def script_rows(turns):
    """The stock Trainer gets a row in each of its forms."""
    yield from results_of("lengths.py")
    yield from results_of("prepared.py")
    for form in ({}, peers.TUNED):
        yield from results_of("smollm_trainer.py", variables=form)


def sharded_rows(turns):
    yield from results_of("sharded_steps.py")


def print_row(one):
    ratio = chart.ratio_of(one)
    cells = [one["work"], one["against"], *(f"{one[k] * 1e3:,.1f}" for k in ("ours_s", "peer_s"))]
    cells += [f"{ratio:.2f}", f"{one['target']:.2f}", "met" if ratio >= one["target"] else "missed"]
    print(f"| {' | '.join(cells)} |  {one.get('note', '')}".rstrip(), flush=True)


def main():
    tables = {
        "steps": step_rows,
        "nodes": node_rows,
        "imported": imported_rows,
        "scripts": script_rows,
        "sharded": sharded_rows,
    }
    sections = [*tables, "planning", "faults", "driver_memory", "shard_memory", "scaling"]
    sections += ["packed", "plan_command", "mesh_plan", "sharded_state"]
    sections += ["large_models", "perplexity", "generation"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"by default all of: {' '.join(sections)}")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()!r}")
    chosen, rows = options.sections or sections, []
    print(
        f"{os.cpu_count()} cores. The workloads are sized for two: use taskset on a larger machine."
    )
    for section, measure in tables.items():
        for one in measure(options.turns) if section in chosen else ():
            if not rows:
                print("| Work | Against | distrt, ms | Peer, ms | Ratio | Target | |")
                print("|---|---|--:|--:|--:|--:|---|")
            rows.append(one)
            print_row(one)
    if options.chart and rows:
        options.chart.write_text(chart.as_svg(rows))
    for section in sections[len(tables) :]:
        if section in chosen:
            print(f"\n{section}", flush=True)
            subprocess.run([sys.executable, HERE / f"{section}.py"], check=True)


if __name__ == "__main__":
    main()
