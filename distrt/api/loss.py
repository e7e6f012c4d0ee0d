"""Append a loss to a model's program, so that it runs in the last stage."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from distrt.errors import ArgumentError, ShapeError
from distrt.ir.builder import needed_for
from distrt.ir.modes import Modes
from distrt.ir.program import Program
from distrt.ir.types import TensorType
from distrt.ir.verify import verify
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import Tensor
from distrt.tracing.trace import Trace

LOSS = "@loss"
_FIRST_LOSS_SITE = 1 << 20  # past every dropout of a model


def target_name(position: int) -> str:
    return f"@target{position}"


def with_loss(
    program: Program,
    loss: Callable[..., Any] | None,
    pack: Callable[[Mapping[str, Expr]], Any],
    targets: Sequence[TensorType],
    parameters: Mapping[str, Tensor],
    modes: Modes,
    varying: Set[Tensor] = frozenset(),
) -> Program:
    """The loss may use the layer's parameters too. Without one, the output is or has `loss`."""
    with Trace("%loss", modes=modes, first_site=_FIRST_LOSS_SITE, varying=varying) as trace:
        for name, tensor in parameters.items():
            trace.parameter(name, tensor.type, tensor)
        output = pack({v.name: trace.input(v.name, v.type) for v in program.outputs})
        if loss is None and isinstance(output, Mapping):
            output = output.get("loss")
        labels = [trace.input(target_name(index), kind) for index, kind in enumerate(targets)]
        if loss is None and (labels or not isinstance(output, Expr) or output.size != 1):
            raise ArgumentError(
                "expected a loss, as in Pipeline(layer, loss=ops.cross_entropy), "
                "or a layer whose one output is the loss"
            )
        value = output if loss is None else _called(loss, output, labels)
        if not isinstance(value, Expr) or value.size != 1 or not value.type.is_float:
            got = value.type if isinstance(value, Expr) else type(value).__name__
            raise ShapeError(f"expected the loss to be one floating-point number, got {got}")
        tail = trace.finish({LOSS: value.reshape(())})
    first = len(program.operations)
    shifted = (
        replace(one, origin=replace(one.origin, path="loss", index=first + one.origin.index))
        for one in tail.operations
    )
    updates = (*program.updates, *tail.updates)
    live = [*tail.outputs, *(new for _, new in updates)]
    joined = Program(
        inputs=(*program.inputs, *tail.inputs[len(program.outputs) :]),
        parameters=tuple(dict.fromkeys((*program.parameters, *tail.parameters))),
        operations=needed_for((*program.operations, *shifted), live),
        outputs=tail.outputs,
        updates=updates,
        captures=tail.captures,
    )
    return verify(joined)


def _called(loss: Callable[..., Any], output: Any, targets: Sequence[Expr]) -> Any:
    try:
        inspect.signature(loss, follow_wrapped=False).bind(output, *targets)
    except TypeError as error:
        raise ArgumentError(
            f"the loss cannot take the layer's output and {len(targets)} targets: {error}"
        ) from None
    return loss(output, *targets)
