"""Frozen weights stay small on the workers: in the type that they were stored in, or quantised."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from distrt.deferred import Deferred, by_rows, cast
from distrt.importers.model import Function, Model
from distrt.ir.arrays import HOST
from distrt.ir.modes import Modes
from distrt.ir.types import FLOAT32, HALVES, Array, TensorType
from distrt.opset.packed import Packing, Unpack
from distrt.opset.quantise import Scheme, scheme
from distrt.tracing.expr import Expr
from distrt.tracing.trace import Trace

_SUFFIXES = ("", "_scales", "_zeros")


class Quantised(NamedTuple):
    """A matrix that is stored as several parameters. Its codes have its own name."""

    name: str
    scheme: Scheme

    @property
    def names(self) -> list[str]:
        return [self.name + suffix for suffix in _SUFFIXES[: len(self.scheme.types)]]

    def stored(self, matrix: Deferred) -> dict[str, Deferred]:
        arrays = by_rows(
            self.scheme.quantise_blocks, [matrix], self.scheme.types, self.scheme.widths
        )
        return dict(zip(self.names, arrays, strict=True))

    def rounded(self, stored: Mapping[str, Deferred]) -> Deferred:
        unpack = functools.partial(_unpack, self.scheme.packing)
        kind = TensorType(self.scheme.shape, FLOAT32)
        return by_rows(unpack, [stored[name] for name in self.names], [kind])[0]


def choose_quantised(module: Any, quantize: str) -> dict[int, str]:
    """The scheme for each of the module's matrices, by its id.

    Embeddings and the output layer lose most by rounding, and keep 8 bits. Routers, which decide
    between experts by small differences, are no linear layers and stay as they are.
    """
    chosen: dict[int, str] = {}
    output = module.get_output_embeddings()
    tables = [] if output is None else list(output.modules())
    for path, part in module.named_modules():
        is_table = isinstance(part, torch.nn.Embedding) or any(part is one for one in tables)
        is_linear = isinstance(part, torch.nn.Linear | Conv1D)
        for parameter in part.parameters(recurse=False):
            if parameter.ndim == 2 and is_table:
                chosen[id(parameter)] = "int8"
            elif parameter.ndim == 2 if is_linear else parameter.ndim == 3 and "experts" in path:
                chosen.setdefault(id(parameter), quantize)
    return chosen


def keep_small(model: Model, schemes: Mapping[str, str]) -> tuple[Model, list[Quantised]]:
    """The model's programs are in float32, but its parameters have the types of their files."""
    parameters: dict[str, Any] = {}
    quantised, halves = [], []
    for name, values in model.parameters.items():
        if name in schemes:
            quantised.append(Quantised(name, scheme(schemes[name], values.shape)))
            parameters |= quantised[-1].stored(values)
        elif isinstance(values, Deferred) and values.dtype in HALVES:
            parameters[name] = values if name in model.frozen else cast(values, FLOAT32)
            halves += [name] * (name in model.frozen)
        else:
            parameters[name] = values
    added = parameters.keys() - model.parameters.keys()
    small = replace(
        model,
        functions={n: _widening(one, halves, quantised) for n, one in model.functions.items()},
        parameters=parameters,
        frozen=model.frozen | added,
        base=model.base | added,
        unsaved=model.unsaved | added,
    )
    return small, quantised


def _widening(
    function: Function, halves: Sequence[str], quantised: Sequence[Quantised]
) -> Function:
    """A pass moves each widening to its uses, and into the products."""

    def body(
        trace: Trace, parameters: Mapping[str, Expr], inputs: Mapping[str, Expr]
    ) -> Mapping[str, Expr]:
        wide = {name: parameters[name].astype(FLOAT32) for name in halves}
        for one in quantised:
            wide[one.name] = Unpack(one.scheme.packing)(*(parameters[name] for name in one.names))
        return function.body(trace, {**parameters, **wide}, inputs)

    def choose(tensors: Mapping[str, Expr], modes: Modes) -> Function:
        assert function.choose
        return _widening(function.choose(tensors, modes), halves, quantised)

    return replace(function, body=body, choose=choose if function.choose else None)


def _unpack(packing: Packing, *stored: Array) -> tuple[Array]:
    return (Unpack(packing).compute(HOST, *stored),)
