"""A recording as a function of a layer."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace

from distrt.errors import ProgramError, UnsupportedOpError
from distrt.importers.build import build_function
from distrt.importers.model import Body, Function
from distrt.importers.paddle.live.recording import Recording
from distrt.importers.paddle.live.subject import Subject
from distrt.importers.paddle.live.tensors import is_trained
from distrt.importers.source import Table, all_steps, keys_assigned
from distrt.ir.types import Array
from distrt.tracing.expr import Expr
from distrt.tracing.trace import Trace


def function_of(subject: Subject, recording: Recording, table: Table) -> Function:
    graph, weights = recording.graph, subject.weights()
    function = build_function("forward", graph, table, subject.label)
    if function.unsupported:
        listed = "".join(f"\n  {line}" for line in function.unsupported)
        raise UnsupportedOpError(
            f"{subject.label} needs operators that distrt does not have:{listed}"
        )
    for name in filter(None, map(graph.parameters.get, keys_assigned(graph.steps))):
        if name not in weights or is_trained(weights[name]):
            what = f"the trained parameter {name}" if name in weights else "a tensor"
            raise ProgramError(
                f"{subject.label} writes to {what} in forward. Only its buffers may be written"
            )
    return replace(function, body=functools.partial(_run, function.body, recording.constants))


def outline_of(recording: Recording) -> frozenset[Hashable]:
    """What stays the same for calls that take one way through the layer's code."""
    origins = (step.origin for step in all_steps(recording.graph.steps))
    return frozenset([*((one.source, one.path) for one in origins), *map(str, recording.changes)])


def _run(
    body: Body,
    constants: Mapping[str, Array],
    trace: Trace,
    parameters: Mapping[str, Expr],
    inputs: Mapping[str, Expr],
) -> Mapping[str, Expr]:
    known = {name: trace.constant(array) for name, array in constants.items()}
    return body(trace, {**parameters, **known}, inputs)
