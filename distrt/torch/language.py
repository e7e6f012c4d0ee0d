"""A prepared module as a language model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from distrt.api.language import LanguageModel
from distrt.api.layer import Layer
from distrt.ir.modes import Modes
from distrt.ir.types import Array


class ModuleLanguage(LanguageModel):
    """`select(keywords)` gives a call's tensors, and leaves its form in the layer's modes."""

    def __init__(
        self, module: Any, layer: Layer, select: Callable[[Any], Mapping[str, Any]]
    ) -> None:
        super().__init__(layer.function("forward")._programs, layer._parameters, layer._modes)
        self._layer, self._select = layer, select
        names = list(inspect.signature(module.forward).parameters)
        self._name = "input_ids" if "input_ids" in names else names[0]
        takes_a_cache = "use_cache" in names or hasattr(module, "generation_config")
        self._settings = {"use_cache": False} if takes_a_cache else {}

    def inputs(self, ids: Array) -> Mapping[str, Any]:
        return self._select({self._name: torch.from_numpy(ids), **self._settings})

    def modes(self) -> Modes:
        return self._layer._modes


@contextlib.contextmanager
def in_eval_mode(module: Any) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
