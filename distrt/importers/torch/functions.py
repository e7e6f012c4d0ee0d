"""A `torch.autograd.Function` with its own backward pass, which the exporter would leave out."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction

from distrt.errors import GradientError
from distrt.importers.torch.backward import Backwards, reason_for
from distrt.importers.torch.lines import definition
from distrt.importers.torch.markers import markers, takes_gradient
from distrt.importers.torch.substitution import Intercepting


@contextlib.contextmanager
def applying_functions(
    backwards: Backwards, special: Mapping[type, Callable[..., Any]]
) -> Iterator[None]:
    """The `special` functions are replaced by other code."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function in special:
            return special[function](*args, **kwargs)
        with _counting_chunks(function, args):
            return _Application(function, backwards, args, kwargs).run()

    # `Function.apply` goes through its base class, even if it was bound to a name long ago.
    mode = Intercepting(lambda function, args, kwargs: function(*args, **kwargs))
    with mode, mode.replacing(_SingleLevelFunction, "apply", classmethod(apply)):
        yield


@contextlib.contextmanager
def _counting_chunks(function: Any, args: Sequence[Any]) -> Iterator[None]:
    """Such functions often work in chunks, as TRL's loss does. Python's `range(0, rows, 4096)`
    would fix the rows, so that each length needs an export. This fixes only the number of chunks.
    """
    scope = getattr(function.forward, "__globals__", {})
    sizes = (size for one in args if torch.is_tensor(one) for size in one.shape)
    if "range" in scope or not any(isinstance(size, torch.SymInt) for size in sizes):
        yield
        return
    scope["range"] = _range_of_chunks
    try:
        yield
    finally:
        del scope["range"]


def _range_of_chunks(*bounds: Any) -> range:
    match bounds:
        case int(start), torch.SymInt() as stop, int(step) if step > 1:
            return range(start, start + step * int((stop - start + step - 1) // step), step)
    return range(*bounds)


class _Context(FunctionCtx):  # type: ignore[misc]
    """The `ctx` of one application. Its methods only set these attributes."""

    to_save: Sequence[Any] = ()
    dirty_tensors: Sequence[Any] = ()
    non_differentiable: Sequence[Any] = ()
    materialize_grads = True

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


class _Application:
    def __init__(
        self, function: Any, backwards: Backwards, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._function, self._backwards = function, backwards
        self._args, self._kwargs = args, kwargs
        self._backward = function.backward if function.vjp is Function.vjp else function.vjp
        self._context = _Context(tuple(map(takes_gradient, args)))

    def run(self) -> Any:
        with torch.no_grad():
            returned = self._forward()
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        excluded = set(map(id, self._context.non_differentiable))
        dirty = set(map(id, self._context.dirty_tensors))
        places = [n for n, y in enumerate(outputs) if takes_gradient(y) and id(y) not in excluded]
        sources = list(filter(takes_gradient, self._args))
        results = [y.detach() if takes_gradient(y) else y for y in outputs]
        if places and sources and torch.is_grad_enabled():
            marked = self._with_backward(outputs, {n: results[n] for n in places}, sources)
            for place, y in zip(places, marked, strict=True):
                results[place] = outputs[place].copy_(y) if id(outputs[place]) in dirty else y
        if not isinstance(returned, tuple):
            return results[0]
        return tuple(results)

    def _with_backward(
        self, outputs: Sequence[Any], values: Mapping[int, Any], sources: list[Any]
    ) -> list[Any]:
        """One that cannot be exported is refused only when a gradient has to pass it."""

        def rule(seeds: list[Any]) -> list[Any]:
            return self._gradients(outputs, dict(zip(values, seeds, strict=True)))

        try:
            return self._backwards.attach(rule, list(values.values()), sources)
        except Exception as error:  # whatever the user's code raises
            why = (
                f"cannot export {definition(self._backward)}: {reason_for(error)}.\n"
                "Write it in torch's operators, or freeze the parameters before it."
            )
            return list(markers().without_gradients(list(values.values()), sources, why))

    def _forward(self) -> Any:
        function, context = self._function, self._context
        if function.setup_context is Function.setup_context:
            return function.forward(context, *self._args, **self._kwargs)
        returned = function.forward(*self._args, **self._kwargs)
        function.setup_context(context, self._args, returned)
        return returned

    def _gradients(self, outputs: Sequence[Any], seeds: Mapping[int, Any]) -> list[Any]:
        context = self._context
        for name, kept in list(vars(context).items()):
            setattr(context, name, self._backwards.private(kept))
        absent = torch.zeros_like if context.materialize_grads else lambda y: None
        given = [
            seeds[place] if place in seeds else absent(y) if torch.is_tensor(y) else None
            for place, y in enumerate(outputs)
        ]
        is_boxed = getattr(self._function, "boxed_grads_call", False)
        returned = self._backward(context, *([given] if is_boxed else given))
        gradients = returned if isinstance(returned, tuple) else (returned,)
        count = len(self._args)
        if len(gradients) < count or any(one is not None for one in gradients[count:]):
            raise GradientError(f"expected it to return {count} gradients, got {len(gradients)}")
        return [dx for dx, x in zip(gradients, self._args, strict=False) if takes_gradient(x)]
