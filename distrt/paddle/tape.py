"""Put a call of the pipeline into Paddle's graph of gradients."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from distrt.errors import GradientError
from distrt.importers.paddle.live.tensors import copy_of, to_paddle, type_of
from distrt.ir.types import Array
from distrt.tracing.tape import Source
from distrt.tracing.tensor import Tensor

Roots = Sequence[tuple[Source, Array]]
"""The outputs that got a gradient, each with it."""
Backward = Callable[[Roots], dict[str, Array]]


@dataclass
class _Run:
    outputs: Sequence[Tensor]
    backward: Backward
    place: Any
    gradients: dict[str, Array] = field(default_factory=dict)  # that are yet to be handed over
    context_is_alive: Callable[[], object] = bool


class _Witness:
    """Lives as long as the context that holds it."""


def on_the_tape(
    outputs: Mapping[str, Tensor], wanted: Mapping[str, Any], backward: Backward, place: Any
) -> dict[str, Any]:
    """The outputs as Paddle's tensors, from which the `wanted` tensors get their gradients."""
    # The others stay out of the PyLayer, since one that marks them is never freed.
    tracked = {name: one for name, one in outputs.items() if not one.stop_gradient}
    tensors = {n: to_paddle(one.known, place) for n, one in outputs.items() if n not in tracked}
    if not tracked:
        return tensors
    run = _Run(list(tracked.values()), backward, place)
    token = paddle.add_n([_Recipient.apply(run, name, tensor) for name, tensor in wanted.items()])
    made = _OnPipeline.apply(run, token)
    for name, tensor in zip(tracked, made if len(tracked) > 1 else [made], strict=True):
        tensor.register_hook(functools.partial(_refuse_second_pass, run.context_is_alive))
        tensors[name] = tensor
    return tensors


def _refuse_second_pass(context_is_alive: Callable[[], object], gradient: Any) -> None:
    """`backward()` frees a PyLayer's context whatever it is told, and Paddle crashes without it."""
    if not context_is_alive():
        raise GradientError(
            "backward() reached one call of a prepared layer for the second time, which Paddle "
            "cannot do for a PyLayer, even with retain_graph=True. Add the losses and call "
            "backward() once, or call the layer again for the second loss"
        )


class _OnPipeline(PyLayer):  # type: ignore[misc]
    """Its one input is a token that stands for all the tensors that want a gradient.

    `paddle.grad` may ask for only some of them. It fails if a PyLayer returns any other gradient,
    and does not tell which it wants. So each has a `_Recipient`, which runs only if it is wanted.
    """

    @staticmethod
    def forward(context: Any, run: _Run, token: Any) -> Any:
        context.run, context.witness = run, _Witness()
        run.context_is_alive = weakref.ref(context.witness)
        context.set_materialize_grads(False)
        tensors = tuple(to_paddle(one.known, run.place) for one in run.outputs)
        return tensors if len(tensors) > 1 else tensors[0]

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        if paddle.is_grad_enabled():
            raise GradientError(
                "a prepared layer has no gradients of gradients, so create_graph=True cannot pass "
                "through it. For that term, call the layer that you gave to prepare"
            )
        run = context.run
        pairs = zip(run.outputs, seeds, strict=True)
        roots = [(output._producer, copy_of(seed)) for output, seed in pairs if seed is not None]
        run.gradients = run.backward(roots)
        return _token()


class _Recipient(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: _Run, name: str, tensor: Any) -> Any:
        context.run, context.name, context.place = run, name, tensor.place
        context.type, context.is_leaf = type_of(tensor), tensor.is_leaf
        return _token()

    @staticmethod
    def backward(context: Any, token: Any) -> Any:
        gradient = context.run.gradients.pop(context.name, None)
        if gradient is None and context.is_leaf:
            return None
        if gradient is None:  # some of Paddle's operators crash on a missing gradient
            gradient = np.zeros(context.type.shape, context.type.dtype)
        return to_paddle(gradient.astype(context.type.dtype, copy=False), context.place)


def _token() -> Any:
    return paddle.zeros([], "float32")
