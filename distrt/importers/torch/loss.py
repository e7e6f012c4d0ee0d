"""A torch function or module as a pipeline's loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from distrt.errors import ArgumentError
from distrt.importers.torch.guard.watch import Watch
from distrt.importers.torch.lines import current_line
from distrt.importers.torch.module import import_module
from distrt.importers.torch.substitution import Intercepting
from distrt.tracing.expr import Expr
from distrt.tracing.trace import Trace

_FACTS = frozenset(["device", "dtype", "shape", "size", "dim", "numel", "is_floating_point"])


class _Layer:
    """What a loss needs of the layer. It has slots, so that nothing copies or watches that."""

    __slots__ = ("_weight_in", "pack")

    def __init__(self, pack: Callable[[Any], Any], weight_in: Callable[[Any], str | None]) -> None:
        self.pack, self._weight_in = pack, weight_in

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def refusing_weights(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The user's module keeps its first weights, while the layer's are trained."""
        asked = function.__self__ if function.__name__ == "__get__" else function
        leaves = () if asked.__name__ in _FACTS else tree_leaves((args, kwargs))
        for name in filter(None, map(self._weight_in, filter(torch.is_tensor, leaves))):
            raise ArgumentError(
                f"the loss reads {name} of the torch module at {current_line()}, but the layer "
                "trains a copy of it. Compute that in forward and return it, or write the loss "
                "with distrt.ops and layer.parameters(). For a fixed reference, use a deepcopy"
            )
        return function(*args, **kwargs)


class Loss(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, loss: Callable[..., Any], layer: _Layer) -> None:
        super().__init__()
        self.loss, self.layer = loss, layer

    def forward(self, outputs: Mapping[str, Any], targets: Sequence[Any]) -> Any:
        with Intercepting(self.layer.refusing_weights):
            return self.loss(self.layer.pack(outputs), *targets)


def trace_loss(
    trace: Trace,
    loss: Callable[..., Any],
    pack: Callable[[Mapping[str, Expr]], Any],
    weight_in: Callable[[Any], str | None],
    outputs: Mapping[str, Expr],
    targets: Sequence[Expr],
) -> Any:
    """`loss(pack(outputs), *targets)`. Its own tensors, such as class weights, become constants."""
    module, arguments = Loss(loss, _Layer(pack, weight_in)), (dict(outputs), list(targets))
    if trained := [name for name, one in module.named_parameters() if one.requires_grad]:
        raise ArgumentError(
            f"the loss has the parameter {trained[0].removeprefix('loss.')!r}, which no optimizer "
            "would train. Make the loss a part of the module that is imported, or freeze it"
        )
    model = import_module(module, arguments)
    function = model.functions["forward"]
    assert function.arrange
    assert function.pack
    trace.watch(Watch(module).has_changed)
    constants = {name: trace.constant(np.array(array)) for name, array in model.parameters.items()}
    with trace.in_modes(model.modes):
        return function.pack(function.body(trace, constants, function.arrange(arguments, {})))
