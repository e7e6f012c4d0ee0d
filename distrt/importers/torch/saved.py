"""Read a `.pt2` file, which `torch.export.save` wrote."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from distrt.errors import ModelFileError, ShapeError
from distrt.importers.limits import reading
from distrt.importers.model import Function, Model
from distrt.importers.torch import trees
from distrt.importers.torch.modes import in_mode
from distrt.importers.torch.program import Exported, function_of, weights_only
from distrt.importers.torch.tensors import without_torch
from distrt.tracing.expr import Expr
from distrt.tracing.trace import Trace

_EXPECTED = "a program saved by torch.export.save"


def load_pt2(path: Path) -> Model:
    """Loading may run code from the file, as `torch.export.load` may."""
    with reading(path, _EXPECTED), path.open("rb") as file:
        try:
            program = torch.export.load(file)
        except Exception as error:  # torch's readers raise a dozen kinds
            raise ModelFileError(
                f"expected {_EXPECTED}, but it is damaged, cut short or needs a module that is "
                f"not imported ({type(error).__name__}: {error!s:.300})"
            ) from error
        stored = program.state_dict | program.constants
        state = [
            (spec.target, stored[spec.target])
            for spec in program.graph_signature.input_specs
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
        ]
        weights = weights_only(state, program.state_dict, _memory_of)
        return replace(weights, functions={"forward": _function(program, weights, str(path))})


def _memory_of(tensor: Any) -> Any:
    """Tied weights come back from the file as separate objects over the same memory."""
    return (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)


def _function(program: Any, weights: Model, label: str) -> Function:
    signature, call = program.graph_signature, program.module_call_graph[0].signature
    given = [spec.arg for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    inputs = [_leaf(argument) for argument in given]
    args, kwargs = call.in_spec.unflatten(inputs)
    names = call.forward_arg_names or [f"input{place}" for place in range(len(args))]
    arguments = trees.map_leaves(_naming(str), dict(zip(names, args, strict=False)) | kwargs)

    made = [spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [_leaf(argument) for argument in made]
    name_output = functools.partial(
        trees.output_name, taken=[*trees.slots(arguments), *weights.parameters]
    )
    results = trees.map_leaves(_naming(name_output), call.out_spec.unflatten(outputs), records=True)

    exported = Exported(program, _names(inputs), _names(outputs), arguments)
    graph, counts = exported.read(weights)
    modes = {mode: function_of(in_mode(graph, mode), counts, label) for mode in (False, True)}

    def body(
        trace: Trace, parameters: Mapping[str, Expr], inputs: Mapping[str, Expr]
    ) -> Mapping[str, Expr]:
        shapes = {name: value.shape for name, value in inputs.items()}
        if objection := exported.objection(shapes, trusts_ones=True):
            listed = ", ".join(f"{name}: {value.type}" for name, value in inputs.items())
            raise ShapeError(
                f"{label}: expected {objection}, as when it was exported, got {listed}"
            )
        return modes[trace.training].body(trace, parameters, inputs)

    return replace(
        modes[False],
        body=body,
        arrange=lambda args, kwargs: without_torch(trees.arrange(arguments, args, kwargs)),
        pack=functools.partial(trees.fill, results),
    )


def _leaf(argument: Any) -> Any:
    return argument.value if isinstance(argument, ConstantArgument) else trees.Slot("")


def _naming(name_of: Any) -> Any:
    """Names each slot in place, so that the flat list of leaves learns the names too."""

    def named(path: str, leaf: Any) -> Any:
        if isinstance(leaf, trees.Slot):
            leaf.name = name_of(path)
        return leaf

    return named


def _names(leaves: list[Any]) -> list[str | None]:
    return [leaf.name if isinstance(leaf, trees.Slot) else None for leaf in leaves]
