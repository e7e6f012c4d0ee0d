"""From the batches that a user gives a pipeline to kinds of call, and their arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from cachetools import LRUCache

from distrt import progress
from distrt.api.axis_names import AxisNames
from distrt.api.layer import Layer
from distrt.api.loss import LOSS, target_name, with_loss
from distrt.api.metrics import Metrics, split_metrics
from distrt.config import BatchAxis
from distrt.errors import ArgumentError
from distrt.ir.modes import Modes
from distrt.ir.program import Program
from distrt.ir.types import Array, TensorType
from distrt.optim import Optimizer
from distrt.scheduler.choice import CallSpec
from distrt.tracing.captures import hidden_inputs, is_stale, retrace
from distrt.tracing.expr import numeric_array
from distrt.tracing.tape import Source, layers_behind, leaves_behind
from distrt.tracing.tensor import Tensor, TensorLeaf
from distrt.transforms.batch.find import has_no_rows

_CACHED_LOSSES = 32

_WithLoss: TypeAlias = tuple[Program, Metrics | None]


class Batch(NamedTuple):
    spec: CallSpec
    arrays: Mapping[str, Array]  # the user's own, good only until the user's call returns
    sources: Mapping[str, Source]  # of the inputs that get gradients
    is_empty: bool = False
    metrics: Metrics | None = None


class _Scored(NamedTuple):
    """A batch with the program that gives its loss."""

    program: Program
    metrics: Metrics | None
    arrays: Mapping[str, Array]
    given: Mapping[str, Any]  # what the arrays came from, some of which may await gradients


class Batches:
    def __init__(self, layer: Layer, loss: Callable[..., Any] | None, axis: BatchAxis) -> None:
        self._layer, self._loss, self._axis = layer, loss, axis
        self.names = AxisNames(layer, axis)
        self._with_loss: LRUCache[tuple[Program, tuple[TensorType, ...]], _WithLoss]
        self._with_loss = LRUCache(_CACHED_LOSSES)
        self._last_spec: CallSpec | None = None
        self._last_is_empty = False

    def inference(self, inputs: Any, modes: Modes) -> Batch:
        program, tensors = self._bind(inputs, modes)
        self.names.check(program)
        return Batch(CallSpec(program), {name: one.known for name, one in tensors.items()}, {})

    def evaluation(self, inputs: Any, targets: Any) -> Batch:
        """For the loss in eval mode, whatever the layer's mode is."""
        modes = self._layer._modes.choosing("", False)
        program, metrics, arrays, _ = self._scored(inputs, targets, modes)
        self.names.check(program, has_loss=True)
        return Batch(CallSpec(program), arrays, {}, has_no_rows(program, self._axis), metrics)

    def training(
        self, inputs: Any, targets: Any, only: Optimizer | None, optimizer: Optimizer | None
    ) -> Batch:
        """For the gradients of the parameters that `only` has, or of all. An input gets one if
        `optimizer` has it or trains what made it, or with no optimizer, if it is a leaf.
        """
        program, metrics, arrays, given = self._scored(inputs, targets, self._layer._modes)
        sources = {
            name: source
            for name, one in given.items()
            if isinstance(one, Tensor)
            and (source := one._source)
            and self._wants(optimizer, source)
        }
        wanted = frozenset([*self._trained(only), *sources])
        spec = self._last_spec  # one that is used again finds its plan at once
        if spec is None or spec.program is not program or spec.wanted != wanted:
            self.names.check(program, has_loss=True)
            self._last_is_empty = has_no_rows(program, self._axis)
            moments = optimizer._state.moments if optimizer else 0
            spec = self._last_spec = CallSpec(program, wanted, frozenset([LOSS]), moments=moments)
        return Batch(spec, arrays, sources, self._last_is_empty, metrics)

    def _scored(self, inputs: Any, targets: Any, modes: Modes) -> _Scored:
        if isinstance(targets, Mapping):
            raise ArgumentError("expected targets as an array, or a tuple in the loss's order")
        model, tensors = self._bind(inputs, modes)
        given = {target_name(index): one for index, one in enumerate(_several(targets))}
        labels = {name: numeric_array(one) for name, one in given.items()}
        program, metrics = self._program(model, tuple(map(TensorType.of, labels.values())), modes)
        tensors |= hidden_inputs(program)
        arrays = {name: one.known for name, one in tensors.items()} | labels
        return _Scored(program, metrics, arrays, tensors | given)

    def _trained(self, only: Optimizer | None) -> Sequence[str]:
        if only is None:
            return [name for name, one in self._layer._parameters.items() if not one.stop_gradient]
        shares, store = only._state.shares(), self._layer._store
        return next((share.trained for share in shares if share.session.store is store), ())

    def _bind(self, inputs: Any, modes: Modes) -> tuple[Program, dict[str, Tensor]]:
        programs = self._layer.function("forward")._programs
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (_several(inputs), {})
        tensors = programs.bind(args, kwargs, copy=False)
        program = programs.get(tensors, modes)
        return program, tensors | hidden_inputs(program)

    def _wants(self, optimizer: Optimizer | None, source: Source) -> bool:
        """The layer's own earlier outputs, and those of a teacher, count as data."""
        if optimizer is None:
            return isinstance(source, TensorLeaf)
        others = optimizer._state.store_ids - {self._layer._store.id}
        leaves = {id(one.tensor) for one in leaves_behind(source) if isinstance(one, TensorLeaf)}
        return not (
            others.isdisjoint(layers_behind([source]))
            and leaves.isdisjoint(map(id, optimizer._state.tensors))
        )

    def _program(self, model: Program, targets: tuple[TensorType, ...], modes: Modes) -> _WithLoss:
        program, metrics = self._with_loss.get((model, targets), (None, None))
        if program is None or is_stale(program):
            layer, forward = self._layer, self._layer._programs["forward"]
            arguments = model, self._loss, forward, targets, layer._parameters, modes
            with progress.task("Adding the loss"):
                whole = retrace(program, lambda varying: with_loss(*arguments, varying))
            program, metrics = self._with_loss[model, targets] = split_metrics(whole)
        return program, metrics


def _several(arrays: Any) -> tuple[Any, ...]:
    """A list of numbers is one array, but a list of arrays is several."""
    if isinstance(arrays, list) and all(hasattr(one, "shape") and one.shape for one in arrays):
        return tuple(arrays)
    return () if arrays is None else arrays if isinstance(arrays, tuple) else (arrays,)
