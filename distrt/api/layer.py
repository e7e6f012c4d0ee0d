"""A model that can be called: functions over shared parameters."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from numpy.typing import ArrayLike

from distrt.api.arguments import as_path, require
from distrt.api.engine import Engine, InProcessEngine
from distrt.api.function import Function, FunctionInfo, Programs
from distrt.api.places import CPUPlace, Place, device_of
from distrt.driver.cluster import interrupts
from distrt.driver.session import Session
from distrt.driver.state.store import Parameter
from distrt.errors import ArgumentError, ModelFileError, UnsupportedOpError, suggestion
from distrt.files import drafted
from distrt.importers.load import load_model, read_state
from distrt.importers.model import Model
from distrt.importers.trace import traced_model
from distrt.ir.program import Program
from distrt.ir.types import Array
from distrt.tracing.tensor import Tensor

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
_CPU = CPUPlace()


class Layer:
    """Made by `trace`, `load` or `from_torch`."""

    def __init__(self, model: Model, place: Place = _CPU) -> None:
        self.training = model.training
        self._local = InProcessEngine(device_of(place))
        self._pipeline: Engine | None = None
        self._storages = {
            name: Parameter(name, array, self._local._session)
            for name, array in model.parameters.items()
        }
        self._local._session.parameters.update(self._storages)
        self._parameters: dict[str, Tensor] = {}
        for name, storage in self._storages.items():
            is_frozen = name in model.frozen or not storage.type.is_float
            self._parameters[name] = Tensor(name=name, stop_gradient=is_frozen)
            self._parameters[name]._storage = storage
        self._model = replace(model, parameters={})  # so that workers can hold the only copy
        self._programs = {n: Programs(f, self._parameters) for n, f in model.functions.items()}
        self._engines: dict[str, Engine] = dict.fromkeys(self._programs, self._local)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        return self.function("forward")(*inputs, **named_inputs)

    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        if not isinstance(inputs, list | tuple):
            raise ArgumentError(f"expected a list of inputs, got {type(inputs).__name__}")
        return list(self.function("forward")._run(inputs, {}).values())

    def function(self, name: str) -> Function:
        return Function(self, _find("function", name, self._programs))

    def function_dict(self) -> dict[str, Function]:
        return {name: self.function(name) for name in self._programs}

    def function_names(self) -> list[str]:
        return list(self._programs)

    def function_info(self, name: str = "forward") -> FunctionInfo:
        return self.function(name).info()

    def program(self, /, *inputs: Any, function: str = "forward", **named_inputs: Any) -> Program:
        return self.function(function)._program(inputs, named_inputs)

    def attribute(self, name: str) -> Any:
        """A value that was saved with the model."""
        return _find("attribute", name, self._model.attributes)

    def parameters(self) -> dict[str, Tensor]:
        return dict(self._parameters)

    def state_dict(self) -> dict[str, Array]:
        """Copies. A weight that the source knows by several names appears under each."""
        model = self._model
        state = {n: t.numpy() for n, t in self._parameters.items() if n not in model.unsaved}
        return state | {
            alias: state[name] for alias, name in model.aliases.items() if name in state
        }

    def set_state_dict(self, arrays: Mapping[str, ArrayLike] | str | os.PathLike[str]) -> None:
        """Take arrays by name, or a .pdparams or .safetensors file. An error changes nothing."""
        require("arrays", arrays, Mapping | str | os.PathLike, "a mapping from names, or a path")
        given = self._read_state(arrays) if isinstance(arrays, str | os.PathLike) else arrays
        values: dict[str, Array] = {}
        for alias, array in given.items():
            name = self._model.aliases.get(alias, alias)
            value = _find("parameter", name, self._parameters)._conformed(array, "value")
            if name in values and values[name].tobytes() != value.tobytes():
                raise ArgumentError(f"{alias!r} is tied to {name!r}, but their values differ")
            values[name] = value
        with interrupts.held_back(through_waits=True):
            for name, value in values.items():
                self._storages[name].write(value)
        if kept := sorted(self._parameters.keys() - values.keys() - self._model.unsaved):
            logger.warning("%d parameters keep their values, such as %r.", len(kept), kept[0])

    def _read_state(self, path: str | os.PathLike[str]) -> dict[str, Array]:
        """A checkpoint with all that is trained may also hold weights that the export left out."""
        state, names = read_state(path), self._parameters.keys() | self._model.aliases.keys()
        trained = {name for name, one in self._parameters.items() if not one.stop_gradient}
        if trained and trained <= state.keys() and (unused := sorted(state.keys() - names)):
            logger.warning(
                "%d arrays in %s are not used, such as %r.", len(unused), path, unused[0]
            )
            return {name: array for name, array in state.items() if name in names}
        return state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the source format with today's weights, or else a safetensors file."""
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        path = as_path(path)
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            if self._model.save:
                self._model.save(Path(path), {n: s.read() for n, s in self._storages.items()})
            else:
                with drafted(path) as (draft,):
                    save_file(self.state_dict(), draft)
        except (OSError, SafetensorError) as error:
            raise ModelFileError(f"cannot write {path}: {error}") from error

    def train(self) -> Self:
        self.training = True
        return self

    def eval(self) -> Self:
        self.training = False
        return self

    def to(self, place: Place) -> Self:
        """Move the parameters, with their gradients and optimizer state."""
        self._require_no_pipeline()
        self._local._device = device_of(place)
        self._move_to(None)
        return self

    def set_engine(self, name: str, engine: Engine) -> None:
        _find("function", name, self._programs)
        if not isinstance(engine, Engine):
            raise ArgumentError(
                "expected an engine with the method run(program, inputs, parameters), "
                f"got {type(engine).__name__}"
            )
        self._engines[name] = engine

    def engine_map(self) -> dict[str, Engine]:
        return dict(self._engines)

    def _names_of(self, tensors: Iterable[Tensor]) -> list[str]:
        """Of those among `tensors` that are this layer's parameters."""
        held = (one._storage for one in tensors)
        return [
            s.name for s in held if isinstance(s, Parameter) and self._storages.get(s.name) is s
        ]

    def _require_no_pipeline(self) -> None:
        if self._pipeline is not None:
            raise ArgumentError("an open pipeline holds this layer's parameters; close it first")

    def _attach(self, pipeline: Engine, session: Session) -> None:
        self._move_to(session)
        self._swap_engines(self._local, pipeline)
        self._pipeline = pipeline

    def _detach(self) -> None:
        self._move_to(None)
        self._swap_engines(self._pipeline, self._local)
        self._pipeline = None

    def _move_to(self, session: Session | None) -> None:
        """Bring the parameters home, and promise them to `runner` or to the in-process engine."""
        self._local._session.close()
        self._local._session = self._local._new_session()
        session = session or self._local._session
        session.parameters.update(self._storages)
        for storage in self._storages.values():
            storage.session = session

    def _swap_engines(self, old: Engine | None, new: Engine) -> None:
        self._engines = {name: new if one is old else one for name, one in self._engines.items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> Layer:
        """A layer with today's weights, frozen ones and mode, which runs in this process."""
        arrays = {name: storage.read() for name, storage in self._storages.items()}
        frozen = frozenset(name for name, one in self._parameters.items() if one.stop_gradient)
        model = replace(self._model, parameters=arrays, frozen=frozen, training=self.training)
        copy = Layer(model, self._local._device)
        memo |= {id(one): copy._parameters[name] for name, one in self._parameters.items()}
        return copy

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a Layer cannot be pickled. Send its state_dict(), or save and load it."
        )

    def __repr__(self) -> str:
        weights = sum(storage.type.size for storage in self._storages.values())
        functions = "; ".join(str(programs.info) for programs in self._programs.values())
        return f"<Layer of {weights:,} weights: {functions}>"


def _find(kind: str, name: str, items: Mapping[str, Item]) -> Item:
    if not isinstance(name, str) or name not in items:
        raise ArgumentError(f"the layer has no {kind} {name!r}; {suggestion(str(name), items)}")
    return items[name]


def trace(fn: Callable[..., Any], params: Mapping[str, ArrayLike]) -> Layer:
    """A layer that traces `fn(params, *inputs)` once for each signature. `params` are copied."""
    return Layer(traced_model(fn, params))


def load(path: str | os.PathLike[str], place: Place = _CPU) -> Layer:
    """Read a Paddle prefix, folder or file, an .onnx or a .pt2."""
    return Layer(_supported(load_model(as_path(path)), str(path)), place)


def from_torch(module: Any, example_inputs: Any, place: Place = _CPU) -> Layer:
    """Export a torch module on a tensor, a tuple or a dict of keywords, and import it."""
    from distrt.importers.torch.module import import_module

    return Layer(_supported(import_module(module, example_inputs), type(module).__name__), place)


def _supported(model: Model, source: str) -> Model:
    lines = dict.fromkeys(line for one in model.functions.values() for line in one.unsupported)
    if lines:
        listed = "".join(f"\n  {line}" for line in lines)
        raise UnsupportedOpError(f"{source} needs operators that distrt does not have:{listed}")
    return model
