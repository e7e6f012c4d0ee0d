"""The walk that all formats share: a source graph and a table become a `Function`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from distrt.errors import DistrtError, ModelFileError, UnsupportedOpError, extend_message
from distrt.importers.flow import Flow, Variables, run_backward, run_branch, run_loop
from distrt.importers.limits import MALFORMED, check_shape
from distrt.importers.model import Function
from distrt.importers.source import (
    Backward,
    Branch,
    Graph,
    Key,
    Node,
    Ref,
    Step,
    Table,
    all_steps,
    keys_read,
    operator_counts,
)
from distrt.ir.modes import enclosing_paths
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import evaluator
from distrt.tracing.trace import Trace


def build_function(name: str, graph: Graph, table: Table, file: str) -> Function:
    """`file` is what errors blame when the graph makes no sense."""
    unsupported = table.unsupported(graph)
    read = frozenset([*keys_read(graph.steps), *graph.outputs.values()])

    def body(
        trace: Trace, parameters: Mapping[str, Expr], inputs: Mapping[str, Expr]
    ) -> dict[str, Expr]:
        if unsupported:
            raise UnsupportedOpError(f"{file} needs operators: {'; '.join(unsupported)}")
        variables: Variables = {key: inputs.get(spec.label) for key, spec in graph.inputs.items()}
        state = {k: parameters[n] for k, n in graph.parameters.items() if variables.get(k) is None}
        variables |= state
        before = trace.origin
        try:
            Walk(table, read, file).run(graph.steps, variables)
        finally:
            trace.origin = before
        for output, key in graph.outputs.items():
            if not isinstance(variables.get(key), Expr):
                raise UnsupportedOpError(f"{file}: expected the output {output!r} to be a tensor")
        for key, old in state.items():
            if variables[key] is not old:  # a buffer that the model writes to
                trace.assign(old, variables[key])
        return {output: variables[key] for output, key in graph.outputs.items()}

    inputs = list(graph.inputs.values())
    counts = operator_counts(graph)
    paths = {step.origin.path for step in all_steps(graph.steps)}
    parts = frozenset(part for path in paths for part in enclosing_paths(path))
    return Function(name, inputs, list(graph.outputs), body, counts, unsupported, parts=parts)


class Walk:
    """Applies the rows of a table, step by step, inside the active trace."""

    def __init__(self, table: Table, read: frozenset[Key], file: str) -> None:
        self._table, self._file = table, file
        self._flow = Flow(self.run, read)
        self._blamed: BaseException | None = None

    def run(self, steps: Sequence[Step], variables: Variables) -> None:
        trace = evaluator()  # inside a branch or a loop, a nested one
        assert isinstance(trace, Trace)
        for step in steps:
            trace.origin = step.origin
            try:
                if isinstance(step, Node):
                    self._apply(step, variables)
                elif isinstance(step, Branch):
                    run_branch(self._flow, step, variables)
                elif isinstance(step, Backward):
                    run_backward(self._flow, step, variables)
                else:
                    run_loop(self._flow, step, variables)
            except (DistrtError, *MALFORMED) as error:
                if error is self._blamed:  # a step inside this one has been named already
                    raise
                self._blamed = self._blame(error, step)
                raise self._blamed from (None if isinstance(error, DistrtError) else error)

    def _apply(self, node: Node, variables: Variables) -> None:
        def value(ref: Ref) -> Any:
            if isinstance(ref, tuple):
                return [variables.get(key) for key in ref]  # a branch not taken leaves gaps
            if ref is not None and ref not in variables:
                raise ModelFileError(f"nothing that distrt computes gives the operand {ref!r}")
            return None if ref is None else variables[ref]

        named = {name: value(ref) for name, ref in node.named_operands.items()}
        row = self._table.rows[node.kind]
        made = row(*map(value, node.operands), **self._table.attributes_for(node) | named)
        # A row leaves out the trailing results that only the source's own backward pass reads.
        results = made if isinstance(made, tuple) else (made,)
        for ref, result in zip(node.results, results, strict=False):
            if isinstance(result, Expr):
                check_shape(result.shape)
            if isinstance(ref, tuple):
                variables.update(zip(ref, result, strict=True))
            elif ref is not None:
                variables[ref] = result

    def _blame(self, error: Exception, step: Step) -> BaseException:
        if isinstance(error, ModelFileError):
            return ModelFileError(f"{self._file}: {step.origin}: {error}")
        if isinstance(error, DistrtError):
            return extend_message(error, f"\n  at {step.origin} in {self._file}")
        return ModelFileError(
            f"{self._file}: {step.origin} has operands or attributes that it cannot use "
            f"({type(error).__name__}: {error!s:.200})"
        )
