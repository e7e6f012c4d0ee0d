"""A torch function or module as a pipeline's loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from distrt.errors import ArgumentError
from distrt.importers.torch.module import import_module
from distrt.tracing.expr import Expr
from distrt.tracing.trace import Trace


class Loss(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, loss: Callable[..., Any], pack: Callable[[Any], Any]) -> None:
        super().__init__()
        self.loss = loss
        # In a function, so that the layer's importer, which owns `pack`, is not copied with this.
        self.pack: Callable[[Any], Any] = lambda outputs: pack(outputs)

    def forward(self, outputs: Mapping[str, Any], targets: Sequence[Any]) -> Any:
        return self.loss(self.pack(outputs), *targets)


def trace_loss(
    trace: Trace,
    loss: Callable[..., Any],
    pack: Callable[[Mapping[str, Expr]], Any],
    outputs: Mapping[str, Expr],
    targets: Sequence[Expr],
) -> Any:
    """`loss(pack(outputs), *targets)`. Its own tensors, such as class weights, become constants."""
    module, arguments = Loss(loss, pack), (dict(outputs), list(targets))
    if trained := [name for name, one in module.named_parameters() if one.requires_grad]:
        raise ArgumentError(
            f"the loss has the parameter {trained[0].removeprefix('loss.')!r}, which no optimizer "
            "would train. Make the loss a part of the module that is imported, or freeze it"
        )
    model = import_module(module, arguments)
    function = model.functions["forward"]
    assert function.arrange
    assert function.pack
    before = _settings(module)
    trace.watch(lambda: _settings(module) != before)
    constants = {name: trace.constant(array.copy()) for name, array in model.parameters.items()}
    with trace.in_modes(model.modes):
        return function.pack(function.body(trace, constants, function.arrange(arguments, {})))


def _settings(module: Any) -> list[object]:
    """What a user may change between steps, as by setting `weight` or `label_smoothing`."""
    tensors = [*module.parameters(), *module.buffers()]
    plain = bool | int | float | str
    numbers = [v for part in module.modules() for v in vars(part).values() if isinstance(v, plain)]
    return [*((one.data_ptr(), one.is_inference() or one._version) for one in tensors), *numbers]
