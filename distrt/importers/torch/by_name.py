"""A module with no example. Each call's tensors, by name, are the example for calls like it."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from distrt.errors import ArgumentError, suggestion
from distrt.importers.model import Function, InputSpec
from distrt.importers.torch.tensors import without_torch
from distrt.ir.modes import Modes
from distrt.tracing.expr import Expr
from distrt.tracing.trace import Trace

_LIKE_A_TYPO = 0.85


class ByName:
    """`function_for(example)` imports the module. Every call passes it the `settings` too."""

    def __init__(
        self,
        module: Any,
        settings: Mapping[str, Any],
        function_for: Callable[[Mapping[str, Any]], Function],
    ) -> None:
        formal = inspect.signature(module.forward).parameters.values()
        named = [p for p in formal if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_others = any(p.kind is p.VAR_KEYWORD for p in formal)
        self._defaults = {p.name: p.default for p in named}
        self._settings = {name: one for name, one in settings.items() if name in self._defaults}
        self._defaults |= self._settings
        self._label, self._function_for = type(module).__name__, function_for
        self._names = dict.fromkeys(self._defaults)  # in the order of a program's inputs
        self._functions: dict[tuple[Any, ...], Function] = {}
        self._packs: dict[tuple[str, ...], Callable[[Mapping[str, Expr]], Any] | None] = {}

    def function(self) -> Function:
        empty = inspect.Parameter.empty
        inputs = [
            InputSpec(name, optional=default is not empty)
            for name, default in self._defaults.items()
            if default is None or default is empty
        ]
        return Function(
            "forward",
            inputs,
            (),
            self._body,
            arrange=self._arrange,
            pack=self._pack,
            choose=self._choose,
        )

    def _arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self._defaults):
            raise ArgumentError(f"expected at most {len(self._defaults)} inputs, got {len(args)}")
        given = dict(zip(self._defaults, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise ArgumentError(f"the input {twice.pop()!r} is given twice")
        inputs = {n: x for n, x in {**given, **kwargs}.items() if self._is_input(n, x)}
        if not inputs:
            raise ArgumentError(
                f"expected a tensor for {self._label}, such as {next(iter(self._names))}"
            )
        self._names |= dict.fromkeys(inputs)
        return without_torch(inputs)

    def _is_input(self, name: str, value: Any) -> bool:
        default = self._defaults.get(name)
        if name not in self._defaults and value is not None:
            # `**kwargs` would swallow a misspelt mask, and the model would run without one.
            is_typo = difflib.get_close_matches(name, self._defaults, cutoff=_LIKE_A_TYPO)
            if is_typo or not self._takes_others:
                raise ArgumentError(f"there is no input {name!r}; {suggestion(name, self._names)}")
        is_setting = default is not None and default is not inspect.Parameter.empty
        if hasattr(value, "shape") or (isinstance(value, list) and not is_setting):
            return True
        if value is None or (is_setting and value == default):
            return False
        if type(value) in (int, float) and not is_setting:
            return True
        raise ArgumentError(
            f"expected a tensor for {name!r}, got {value!r:.60}. The layer takes only tensors: "
            "give the model's settings when you load it"
        )

    def _choose(self, tensors: Mapping[str, Expr], modes: Modes) -> Function:
        inputs = {name: tensors[name] for name in self._names if name in tensors}
        key = tuple((name, x.ndim, x.dtype) for name, x in inputs.items())
        if key not in self._functions:
            with torch.inference_mode(False):
                self._functions[key] = self._function_for(inputs | self._settings)
        like_this = self._functions[key]
        assert like_this.choose
        chosen = like_this.choose(tensors, modes)
        self._packs[tuple(chosen.output_names)] = like_this.pack
        return chosen

    def _body(
        self, trace: Trace, parameters: Mapping[str, Expr], inputs: Mapping[str, Expr]
    ) -> Mapping[str, Expr]:
        return self._choose(inputs, trace.modes).body(trace, parameters, inputs)

    def _pack(self, outputs: Mapping[str, Expr]) -> Any:
        pack = self._packs[tuple(outputs)]
        assert pack
        return pack(outputs)
