"""A layer's entry points."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distrt.driver.cache import Cache
from distrt.errors import ArgumentError, ProgramError, blame_operator, suggestion
from distrt.importers import model
from distrt.importers.specialise import can_fix, specialise
from distrt.ir.program import Program
from distrt.ir.types import TensorType, is_float
from distrt.tracing.captures import hidden_inputs, is_stale
from distrt.tracing.expr import ACTIVE_TRACE, Expr, numeric_array
from distrt.tracing.tensor import Tensor

if TYPE_CHECKING:
    from distrt.api.layer import Layer

_CACHED_PROGRAMS = 32


class FunctionInfo:
    """The names of a traced function's outputs are those of its latest program."""

    def __init__(self, source: model.Function) -> None:
        self._name = source.name
        self._inputs = [spec.name for spec in source.inputs]
        self._outputs = list(source.output_names) or ["out"]

    def name(self) -> str:
        return self._name

    def input_names(self) -> list[str]:
        return list(self._inputs)

    def output_names(self) -> list[str]:
        return list(self._outputs)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(self._inputs)}) -> {', '.join(self._outputs)}"


class Programs:
    """One function's programs, each built for one signature."""

    def __init__(self, source: model.Function, parameters: Mapping[str, Tensor]) -> None:
        self.source, self.info = source, FunctionInfo(source)
        self._parameters = parameters
        self._specs = {spec.name: spec for spec in source.inputs}
        self._cache = Cache[Program](_CACHED_PROGRAMS)
        self._fixed: frozenset[str] = frozenset()  # inputs whose values are part of the signature
        self._lock = threading.RLock()

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], copy: bool = True
    ) -> dict[str, Tensor]:
        """The inputs by name, in the function's order."""
        given = (self.source.arrange or self._arrange)(args, kwargs)
        for spec in self._specs.values():
            if given.get(spec.name) is None and not spec.optional:
                raise ArgumentError(f"expected the input {spec.name!r} for {self.info}")
        return {
            name: self._tensor(name, given[name], copy)
            for name in {**self._specs, **given}
            if given.get(name) is not None
        }

    def get(self, inputs: Mapping[str, Tensor], training: bool) -> Program:
        def key() -> tuple[Any, ...]:
            values = [(n, inputs[n].known.tobytes()) for n in sorted(fixed)]
            return training, *((name, x.type) for name, x in inputs.items()), *values

        with self._lock:
            fixed = frozenset(name for name in self._fixed if can_fix(inputs.get(name)))
            program = self._cache.find(key())
            if program is None or is_stale(program):
                program, fixed = specialise(
                    self.source, self._parameters, inputs, training, fixed, program
                )
                self._fixed |= fixed
                self._cache.put(key(), program)
            self.info._outputs = [value.name for value in program.outputs]
            if not self._specs.keys() >= inputs.keys():
                self.info._inputs = list(inputs)
            return program

    def pack(self, outputs: Mapping[str, Expr]) -> Any:
        if self.source.pack:
            return self.source.pack(outputs)
        values = tuple(outputs.values())
        return values[0] if len(values) == 1 else values

    def _arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self._specs):
            raise ArgumentError(f"expected the inputs of {self.info}, got {len(args)} inputs")
        given = dict(zip(self._specs, args, strict=False))
        for name in kwargs:
            if name not in self._specs:
                raise ArgumentError(f"there is no input {name!r}; {suggestion(name, self._specs)}")
            if name in given:
                raise ArgumentError(f"the input {name!r} is given twice")
        return {**given, **kwargs}

    def _tensor(self, name: str, value: Any, copy: bool) -> Tensor:
        spec = self._specs.get(name) or model.InputSpec(name)
        if not isinstance(value, Tensor):
            array = numeric_array(value)
            is_python = isinstance(value, list | tuple | int | float)  # with no dtype of its own
            if is_python and spec.dtype and (is_float(spec.dtype) or not is_float(array.dtype)):
                array = array.astype(spec.dtype)
            spec.check(TensorType.of(array))
            return Tensor(array) if copy else Tensor._adopt(array)
        spec.check(value.type)
        return value


class Function:
    """Called like the layer, with whose other functions it shares the parameters."""

    def __init__(self, layer: Layer, programs: Programs) -> None:
        self._layer, self._programs = layer, programs

    def info(self) -> FunctionInfo:
        return self._programs.info

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        return self._programs.pack(self._run(inputs, named_inputs))

    def _program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
        inputs = self._programs.bind(args, kwargs, copy=False)
        return self._programs.get(inputs, self._layer.training)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        layer, name = self._layer, self._programs.source.name
        if ACTIVE_TRACE.get() is not None:
            raise ProgramError(
                "a layer cannot be called inside a traced function or a pipeline's loss. "
                "Call it beforehand, and pass its output as an input or a target."
            )
        with blame_operator("run_program"):
            inputs = self._programs.bind(args, kwargs)
            program = self._programs.get(inputs, layer.training)
            inputs |= hidden_inputs(program)
            outputs = layer._engines[name].run(program, inputs, layer.parameters())
            if not isinstance(outputs, Sequence) or len(outputs) != len(program.outputs):
                raise ProgramError(
                    f"expected the engine of {name!r} to return a list of {len(program.outputs)}"
                )
            return {
                value.name: one if isinstance(one, Tensor) else Tensor(one)
                for value, one in zip(program.outputs, outputs, strict=True)
            }

    def __repr__(self) -> str:
        return f"<Function {self.info()}>"
