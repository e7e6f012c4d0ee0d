"""Append a loss to a model's program, so that it runs in the last stage."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from distrt.api.programs import Programs
from distrt.errors import ArgumentError, DistrtError, ShapeError, extend_message
from distrt.ir.builder import needed_for
from distrt.ir.modes import Modes
from distrt.ir.program import TARGET, Program
from distrt.ir.types import TensorType
from distrt.ir.verify import verify
from distrt.tracing.expr import Expr
from distrt.tracing.tensor import Tensor
from distrt.tracing.trace import Trace

LOSS = "@loss"
_FIRST_LOSS_SITE = 1 << 20  # past every dropout of a model


def target_name(position: int) -> str:
    return f"{TARGET}{position}"


def with_loss(
    program: Program,
    loss: Callable[..., Any] | None,
    forward: Programs,
    targets: Sequence[TensorType],
    parameters: Mapping[str, Tensor],
    modes: Modes,
    varying: Set[Tensor] = frozenset(),
) -> Program:
    """The loss may use the layer's parameters too. Without one, the output is or has `loss`."""
    with Trace("%loss", modes=modes, first_site=_FIRST_LOSS_SITE, varying=varying) as trace:
        for name, tensor in parameters.items():
            trace.parameter(name, tensor.type, tensor)
        outputs = {v.name: trace.input(v.name, v.type) for v in program.outputs}
        output = forward.pack(outputs)
        if loss is None and isinstance(output, Mapping):
            output = output.get("loss")
        labels = [trace.input(target_name(index), kind) for index, kind in enumerate(targets)]
        if loss is None and (labels or not isinstance(output, Expr) or output.size != 1):
            raise ArgumentError(
                "expected a loss, as in Pipeline(layer, loss=ops.cross_entropy), "
                "or a layer that returns one, as a model of transformers does when given labels"
            )
        value = output if loss is None else _called(trace, loss, forward, outputs, labels)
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


def _called(
    trace: Trace,
    loss: Callable[..., Any],
    forward: Programs,
    outputs: Mapping[str, Expr],
    targets: Sequence[Expr],
) -> Any:
    """A function that cannot take distrt's values may be written for torch's."""
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(loss, torch.nn.Module)
    _require_fit(loss.forward if is_module else loss, len(targets))  # type: ignore[attr-defined]
    failure = None
    if not is_module:
        try:
            return loss(forward.pack(outputs), *targets)
        except (TypeError, AttributeError, ShapeError) as error:
            # torch's `transpose(1, 2)`, for one, is a wrong shape to distrt.
            is_ours = isinstance(error, DistrtError) and not isinstance(error, ShapeError)
            if torch is None or is_ours:
                raise
            failure = error
    from distrt.importers.torch.loss import trace_loss

    try:
        return trace_loss(trace, loss, forward.pack, forward.source.weight_in, outputs, targets)
    except Exception as error:
        if isinstance(failure, ShapeError):
            raise failure from None
        if failure and isinstance(error, DistrtError):
            extend_message(error, f"\nThe loss was taken for torch code, after {failure!r:.200}")
        raise


def _require_fit(loss: Callable[..., Any], targets: int) -> None:
    try:
        inspect.signature(loss, follow_wrapped=False).bind(*range(1 + targets))
    except TypeError as error:
        raise ArgumentError(
            f"the loss cannot take the layer's output and {targets} targets: {error}"
        ) from None
    except ValueError:
        pass  # a built-in has no signature
