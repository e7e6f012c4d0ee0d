"""From the batches that a user gives a pipeline to requests, and the arrays that go with them."""

from collections.abc import Callable, Mapping
from typing import Any

from distrt.api.layer import Layer
from distrt.api.loss import LOSS, target_name, with_loss
from distrt.driver.cache import Cache
from distrt.errors import ArgumentError
from distrt.ir.program import Program
from distrt.ir.types import Array, TensorType
from distrt.optim import Optimizer
from distrt.scheduler.choice import CallSpec
from distrt.tracing.captures import hidden_inputs, is_stale, retrace
from distrt.tracing.expr import numeric_array

_CACHED_LOSSES = 32


class Batches:
    """The arrays that it gives are the user's own, good only until the user's call returns."""

    def __init__(self, layer: Layer, loss: Callable[..., Any] | None, moments: int) -> None:
        self._layer, self._loss, self._moments = layer, loss, moments
        self._with_loss = Cache[Program](_CACHED_LOSSES)

    def inference(self, inputs: Any) -> tuple[CallSpec, dict[str, Array]]:
        programs = self._layer.function("forward")._programs
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (_several(inputs), {})
        tensors = programs.bind(args, kwargs, copy=False)
        program = programs.get(tensors, self._layer.training)
        tensors |= hidden_inputs(program)
        return CallSpec(program), {name: tensor.known for name, tensor in tensors.items()}

    def training(
        self, inputs: Any, targets: Any, optimizer: Optimizer | None
    ) -> tuple[CallSpec, dict[str, Array]]:
        """For the gradients of the optimizer's parameters, or without one, of all."""
        if isinstance(targets, Mapping):
            raise ArgumentError("expected targets as an array, or a tuple in the loss's order")
        layer, (spec, arrays) = self._layer, self.inference(inputs)
        labels = list(map(numeric_array, _several(targets)))
        arrays |= {target_name(index): label for index, label in enumerate(labels)}
        program = self._program(spec.program, tuple(map(TensorType.of, labels)))
        arrays |= {name: tensor.known for name, tensor in hidden_inputs(program).items()}
        tensors = optimizer._tensors if optimizer else layer._parameters.values()
        wanted = frozenset(layer._names_of(one for one in tensors if not one.stop_gradient))
        return CallSpec(program, wanted, frozenset([LOSS]), moments=self._moments), arrays

    def _program(self, model: Program, targets: tuple[TensorType, ...]) -> Program:
        if (program := self._with_loss.find((model, targets))) is None or is_stale(program):
            layer, pack = self._layer, self._layer._programs["forward"].pack
            arguments = model, self._loss, pack, targets, layer._parameters, layer.training
            program = retrace(program, lambda varying: with_loss(*arguments, varying))
            self._with_loss.put((model, targets), program)
        return program


def _several(arrays: Any) -> tuple[Any, ...]:
    """A list of numbers is one array, but a list of arrays is several."""
    if isinstance(arrays, list) and all(hasattr(one, "shape") and one.shape for one in arrays):
        return tuple(arrays)
    return () if arrays is None else arrays if isinstance(arrays, tuple) else (arrays,)
