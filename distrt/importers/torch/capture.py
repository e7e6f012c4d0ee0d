"""Run `torch.export` on a module whose arguments and results may have any structure."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from distrt.errors import ArgumentError
from distrt.importers import trees
from distrt.importers.fixed import state_of
from distrt.importers.torch.carrying import run_carrying
from distrt.importers.torch.idioms import exportable
from distrt.importers.torch.program import Exported
from distrt.importers.torch.questions import Questions
from distrt.importers.torch.repeats import reusing_work, without_python_code
from distrt.importers.torch.tensors import TORCH_DTYPES
from distrt.importers.torch.twin import Twin, state_of_module
from distrt.ir.types import TensorType


@dataclass(frozen=True)
class Call:
    """How the example inputs are passed to `forward`."""

    templates: Mapping[str, Any]  # for each argument, in order
    positional: int  # how many go by position
    defaults: Mapping[str, Any]  # of those that may be left out

    def arguments(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: trees.fill(template, tensors)
            for name, template in self.templates.items()
            if not (slots := set(trees.slots(template))) or not slots.isdisjoint(tensors)
        }

    def apply(self, module: Any, arguments: Mapping[str, Any]) -> Any:
        given, leading = dict(arguments), list(self.templates)[: self.positional]
        args = [given.pop(name) if name in given else self.defaults[name] for name in leading]
        before = {path: (leaf, state_of(leaf)) for path, leaf in trees.leaves(arguments)}
        returned = module(*args, **given)
        for path, leaf in trees.leaves(arguments):
            old, state = before.get(path, (None, None))
            if old is not leaf or state != state_of(leaf):
                raise ArgumentError(
                    f"{type(module).__name__}.forward stores something in its argument {path}, "
                    "as in a cache, and a layer cannot change its arguments. Leave it out of the "
                    "example, or have forward take the state as tensors and return the new state"
                )
        return returned


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes tensors by name and returns a list of them. `results` is the structure they had."""

    def __init__(
        self, twin: Twin, call: Call, taken: Collection[str], questions: Questions, excuse: str
    ) -> None:
        super().__init__()
        module = self.module = twin.module
        results: list[Any] = []  # in a closure, since the exporter undoes changes to attributes

        def run(tensors: Mapping[str, Any]) -> list[Any]:
            outputs: dict[str, Any] = {}

            def slot(path: str, leaf: Any) -> Any:
                if isinstance(leaf, torch.Tensor | torch.SymInt | torch.SymFloat):
                    name = trees.output_name(path, [*taken, *outputs])
                    outputs[name] = leaf
                    return trees.Slot(name)
                return leaf if trees.is_plain(leaf) else trees.Opaque(type(leaf).__name__)

            with questions.answering(module, tensors), exportable(module):
                returned = call.apply(module, call.arguments(tensors))
            results[:] = [trees.map_leaves(slot, returned, shells=True)]
            return list(outputs.values())

        self.run: Callable[[Any], list[Any]] = lambda x: run_carrying(twin, run, x, excuse)
        self.results: Callable[[], Any] = lambda: results[0]
        self.afterwards = contextlib.ExitStack()  # from the module's return to the exporter's

    def forward(self, tensors: Mapping[str, Any]) -> list[Any]:
        with reusing_work():
            returned = self.run(tensors)
        self.afterwards.enter_context(without_python_code())
        return returned


def capture(
    twin: Twin,
    call: Call,
    types: Mapping[str, TensorType],
    free: Mapping[str, Collection[int]],
    questions: Questions,
    excuse: str = "",
) -> tuple[Exported, Any]:
    """The program and the template of its results.

    The `free` axes stay symbols as far as the module allows, which may be not at all. An
    `excuse` says why the module's own backward passes are left out.
    """
    state = state_of_module(twin.module)
    flat = _Flat(twin, call, [*trees.slots(call.templates), *state], questions, excuse)
    axes = {  # torch fixes a size of zero or one anyway, and warns if it was asked not to
        name: {axis: torch.export.Dim.AUTO for axis in free.get(name, ()) if kind.shape[axis] > 1}
        for name, kind in types.items()
    }
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        blanks = {n: torch.zeros(t.shape, dtype=TORCH_DTYPES[t.dtype]) for n, t in types.items()}
        # Pruning and recurrent layers do this harmlessly. The guard refuses it where it matters.
        warnings.filterwarnings("ignore", r"The tensor attributes? .* assigned during export")
        with flat.afterwards:
            program = torch.export.export(flat, (blanks,), dynamic_shapes=(axes,), strict=False)
    arguments = {"tensors": {name: trees.Slot(name) for name in types}}
    outputs = list(trees.slots(flat.results()))
    owners = {tensor.data_ptr(): name for name, tensor in state.items() if tensor.numel()}
    exported = Exported(program, list(types), outputs, arguments, "module.", owners)
    return exported, flat.results()
