"""The user's layer, as the code that traces and probes it sees it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from unittest import mock

import paddle

from distrt.errors import ProgramError
from distrt.importers.model import Model
from distrt.importers.paddle.live.draws import refusing_draws
from distrt.importers.paddle.live.state import State
from distrt.importers.paddle.live.tensors import copy_of, named_tensors, type_of
from distrt.ir.types import Array, TensorType


@dataclass(frozen=True)
class Subject:
    """`types` are those of the weights that programs take, by name.

    A layer that `stays_in_use` in its script runs its own hooks there, gets the changes that a
    call makes to Python state, and keeps the classes of its results.
    """

    layer: Any
    types: Mapping[str, TensorType]
    stays_in_use: bool

    @classmethod
    def of(cls, layer: Any, weights: Model, stays_in_use: bool) -> Self:
        types = {name: TensorType.of(array) for name, array in weights.parameters.items()}
        return cls(layer, types, stays_in_use)

    @property
    def label(self) -> str:
        return type(self.layer).__name__

    @property
    def entry(self) -> Any:
        return self.layer.forward if self.stays_in_use else self.layer

    def state(self) -> State:
        return State(self.layer, without_hooks=self.stays_in_use)

    def weights(self) -> dict[str, Any]:
        """The tensors that now have the weights' names and types."""
        found = named_tensors(self.layer)
        return {
            name: found[name]
            for name, kind in self.types.items()
            if name in found and type_of(found[name]) == kind
        }

    def constant_of(self, tensor: Any) -> Array:
        """For a tensor that a call reads, and that is none of the weights."""
        keys = [name for name, one in named_tensors(self.layer).items() if one is tensor]
        if keys and keys[0] in self.types:
            raise ProgramError(
                f"{keys[0]} has changed from {self.types[keys[0]]} to {type_of(tensor)}. "
                "Give the layer to distrt after that change"
            )
        if not tensor.stop_gradient:
            raise ProgramError(
                f"{self.label} uses {keys[0] if keys else tensor.name}, which needs a gradient but "
                "was none of its parameters when it was given to distrt. Register it as a "
                "parameter before that, or pass it as an input"
            )
        return copy_of(tensor)

    @contextlib.contextmanager
    def sandbox(self, state: State) -> Iterator[None]:
        """Within this the layer's own Python code runs, and leaves no trace in `state`."""
        translator = paddle.jit.dy2static.program_translator.ProgramTranslator.get_instance()
        with (
            state.undoing(),
            refusing_draws(state),
            paddle.amp.auto_cast(enable=False),
            mock.patch.object(translator, "enable_to_static", False),
        ):
            yield
