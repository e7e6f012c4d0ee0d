"""An operator without a row is replaced by what torch's own decomposition of it does.

That is traced at each new set of shapes, since a decomposition may branch on them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from distrt.errors import UnsupportedOpError
from distrt.importers.build import Walk
from distrt.importers.flow import Variables
from distrt.importers.source import Graph, Key, keys_read
from distrt.importers.torch.mapped import Mapped
from distrt.importers.torch.reader import Reader
from distrt.importers.torch.table import torch_table
from distrt.importers.torch.tensors import TORCH_DTYPES, as_exported
from distrt.ir.program import Origin
from distrt.ir.types import Shape
from distrt.tracing.expr import Expr

_MAX_DEPTH = 8  # of decompositions within decompositions
_CACHED_SHAPES = 16


@dataclass(frozen=True)
class _Input:
    position: int


@dataclass(frozen=True)
class _Blank:
    """The type of a tensor in torch."""

    shape: Shape
    dtype: Any


@dataclass(frozen=True)
class _Expansion:
    graph: Graph
    arguments: Sequence[Key]
    gives_list: bool


def decompose(op: Any, node: Any, origin: Origin, depth: int = 0) -> Callable[..., Any] | None:
    """A function of the node's inputs, or None unless everything that it needs has a row."""
    rule = None if op is None or depth > _MAX_DEPTH else _rule(op)
    if rule is None:
        return None
    inputs = node.all_input_nodes
    call = torch.fx.map_arg((node.args, node.kwargs), lambda one: _Input(inputs.index(one)))
    expand = functools.lru_cache(_CACHED_SHAPES)(
        functools.partial(_expand, rule, call, origin, depth)
    )
    examples = [_example(one.meta["val"]) for one in inputs]
    try:
        expand(*examples)
    except UnsupportedOpError:
        return None

    def apply(*values: Any) -> Any:
        expansion = expand(*map(_blank, values, examples))
        graph, tensors = expansion.graph, [v for v in values if isinstance(v, Expr)]
        variables: Variables = dict(zip(expansion.arguments, tensors, strict=True))
        read = frozenset([*keys_read(graph.steps), *graph.outputs.values()])
        Walk(torch_table(), read, "torch's decomposition").run(graph.steps, variables)
        results = [variables[key] for key in graph.outputs.values()]
        return results if expansion.gives_list else results[0]

    return apply


def _rule(op: Any) -> Any:
    if isinstance(op, Mapped):
        return op
    if op._schema.is_mutable:
        return None
    return op.decompose if op._can_decompose() else torch._decomp.decomposition_table.get(op)


def _example(value: Any) -> Any:
    if torch.is_tensor(value):
        return _Blank(tuple(map(as_exported, value.shape)), value.dtype)
    return as_exported(value)


def _blank(value: Any, example: Any) -> Any:
    if not isinstance(value, Expr):
        return value
    if isinstance(example, _Blank) and example.dtype.is_complex:
        return _Blank(value.shape[:-1], example.dtype)
    return _Blank(value.shape, TORCH_DTYPES[value.dtype])


def _expand(rule: Any, call: Any, origin: Origin, depth: int, *inputs: Any) -> _Expansion:
    """`inputs` has a type for each tensor, and each number as it is."""

    def run(*tensors: Any) -> Any:
        rest = iter(tensors)
        values = [next(rest) if isinstance(one, _Blank) else one for one in inputs]
        args, kwargs = torch.fx.node.map_aggregate(
            call, lambda one: values[one.position] if isinstance(one, _Input) else one
        )
        return rule(*args, **kwargs)

    types = [one for one in inputs if isinstance(one, _Blank)]
    blanks = [torch.empty(kind.shape, dtype=kind.dtype) for kind in types]
    try:
        module = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*blanks)
    except Exception as error:  # whatever torch's Python code raises
        raise UnsupportedOpError(f"torch cannot decompose it: {error!s:.200}") from error
    reader = Reader(functools.partial(decompose, depth=depth + 1), origin=origin)
    arguments = [reader.tape.key() for _ in blanks]
    outputs = {str(place): key for place, key in enumerate(reader.read(module, arguments))}
    graph = Graph({}, {}, tuple(reader.tape.steps), outputs)
    if torch_table().unsupported(graph):
        raise UnsupportedOpError("its decomposition needs operators that distrt lacks")
    gives_list = isinstance(module.graph.output_node().args[0], tuple | list)
    return _Expansion(graph, arguments, gives_list)
