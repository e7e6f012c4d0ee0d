"""Run a function of arrays as a traced program, whole or in micro-batches."""

import numpy as np

from distrt.ir.division import divide
from distrt.ir.evaluate import evaluate
from distrt.ir.layout import Shard
from distrt.ir.program import CONTEXT
from distrt.ir.types import TensorType
from distrt.tracing.trace import Trace
from distrt.transforms.microbatch import Batching, microbatch


def traced(function, inputs, parameters=(), **options):
    """The program of `function(*inputs, *parameters)`, and its arrays by name."""
    arrays = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs)}
    arrays |= {f"p{n}": np.asarray(x) for n, x in enumerate(parameters)}
    with Trace(**options) as trace:
        declare = {"x": trace.input, "p": trace.parameter}
        returned = function(*(declare[k[0]](k, TensorType.of(x)) for k, x in arrays.items()))
        results = returned if isinstance(returned, list | tuple) else [returned]
        return trace.finish({f"y{n}": y for n, y in enumerate(results)}), arrays


def in_microbatches(function, inputs, parameters=(), rewrite=lambda program: program):
    """The results of two micro-batches, joined. Every result must have rows."""
    program, arrays = traced(function, inputs, parameters)
    program = rewrite(program)
    names = frozenset(value.name for value in program.inputs)
    batching, pieces = Batching(divide(len(inputs[0]), 2), dict.fromkeys(names, Shard(0))), []
    for span in batching.spans:
        split = microbatch(program, batching, len(span), differentiated=names)
        rows = {name: arrays[name][span.start : span.stop] for name in names}
        context = {CONTEXT.name: np.array([0, span.start])}
        pieces.append(evaluate(split.program, arrays | rows | context))
    shardings = [split.shardings[value.name] for value in split.program.outputs]
    assert all(isinstance(sharding, Shard) and sharding.outer == 1 for sharding in shardings)
    return [
        np.concatenate(parts, rows.axis) for *parts, rows in zip(*pieces, shardings, strict=True)
    ]
