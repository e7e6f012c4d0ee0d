"""A Python function over named parameters, as a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from distrt.errors import ArgumentError, ProgramError, suggestion
from distrt.importers.model import Function, InputSpec, Model
from distrt.ir.modes import TRAIN
from distrt.tracing.expr import Expr, numeric_array
from distrt.tracing.operands import as_expr
from distrt.tracing.trace import Trace


def traced_model(fn: Callable[..., Any], params: Mapping[str, ArrayLike]) -> Model:
    if not callable(fn):
        raise ArgumentError(f"expected a function fn(params, *inputs), got {type(fn).__name__}")
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ArgumentError("expected params to map names to arrays")
    arrays = {name: numeric_array(array, detach=True) for name, array in params.items()}
    traced = _Traced(fn)
    function = Function(
        "forward", traced.inputs, (), traced.body, arrange=traced.arrange, pack=traced.pack
    )
    return Model({"forward": function}, arrays, modes=TRAIN, is_borrowed=True)


class _Parameters(dict[str, Expr]):
    def __missing__(self, name: str) -> Expr:
        raise _UnknownParameterError(
            f"there is no parameter {name!r}; {suggestion(str(name), self)}"
        )


class _UnknownParameterError(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__


class _Traced:
    """Inputs take the names of the function's arguments, and `*xs` gives xs0, xs1 and so on."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            self._fn, self._signature = fn, inspect.signature(fn)
        except ValueError as error:
            raise ArgumentError(
                f"expected a Python function fn(params, *inputs): {error}"
            ) from None
        # By the outputs' names, since each signature may give others: the keys, if it gives a dict.
        self._keys: dict[tuple[str, ...], list[Any] | None] = {}
        arguments = list(self._signature.parameters.values())
        if not arguments:
            raise ArgumentError("expected a function fn(params, *inputs), but it takes nothing")
        if arguments[0].kind is not arguments[0].VAR_POSITIONAL:
            self._signature = self._signature.replace(parameters=arguments[1:])
        self.inputs = [
            InputSpec(one.name, optional=one.default is not one.empty)
            for one in self._signature.parameters.values()
            if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        ]
        parameters = self._signature.parameters
        is_plain = all(one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters.values())
        self._positional = tuple(parameters) if is_plain else None

    def arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        # The usual call is spared `bind`, which would be felt in a small step.
        if self._positional and len(args) == len(self._positional) and not kwargs:
            return dict(zip(self._positional, args, strict=True))
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"expected the inputs {self._signature}: {error}") from None
        inputs: dict[str, Any] = {}
        for name, value in given.items():
            argument = self._signature.parameters[name]
            if argument.kind is argument.VAR_POSITIONAL:
                inputs |= {f"{name}{index}": item for index, item in enumerate(value)}
            else:
                inputs |= value if argument.kind is argument.VAR_KEYWORD else {name: value}
        return inputs

    def body(
        self, trace: Trace, parameters: Mapping[str, Expr], inputs: Mapping[str, Expr]
    ) -> dict[str, Expr]:
        args: list[Any] = []
        kwargs = dict(inputs)
        for name, argument in self._signature.parameters.items():
            if argument.kind is argument.VAR_POSITIONAL:
                names = (f"{name}{index}" for index in range(len(inputs)))
                args += [kwargs.pop(one) for one in names if one in kwargs]
            elif argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD):
                args.append(kwargs.pop(name, argument.default))
        result = self._fn(_Parameters(parameters), *args, **kwargs)

        def unused(name: str) -> str:
            return unused(f"{name}_") if name in parameters or name in inputs else name

        if isinstance(result, tuple | list):
            named = {f"out{index}": value for index, value in enumerate(result)}
        else:
            named = dict(result) if isinstance(result, Mapping) else {"out": result}
        outputs = {unused(str(key)): value for key, value in named.items()}
        is_nested = any(isinstance(one, tuple | list | Mapping | None) for one in outputs.values())
        if not outputs or is_nested or len(outputs) < len(named):
            raise ProgramError(
                "expected the traced function to return a tensor, or a flat tuple or dict of them"
            )
        self._keys[tuple(outputs)] = list(result) if isinstance(result, Mapping) else None
        return {name: as_expr(value) for name, value in outputs.items()}

    def pack(self, outputs: Mapping[str, Expr]) -> Any:
        values, keys = tuple(outputs.values()), self._keys[tuple(outputs)]
        if keys is not None:
            return dict(zip(keys, values, strict=True))
        return values[0] if len(values) == 1 else values
