"""From a name to a layer: the files, the module, its adapter, and what stays frozen."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from distrt import progress
from distrt.api.arguments import as_path, require
from distrt.api.places import Place
from distrt.deferred import Deferred
from distrt.errors import ArgumentError
from distrt.importers.torch.module import import_by_name
from distrt.pretrained.adapters import ADAPTER_FILES, adapt, find_adapter
from distrt.pretrained.frozen import choose_quantised, keep_small
from distrt.pretrained.layer import PretrainedLayer
from distrt.pretrained.lazy import Lazy, contents_of, replace_tensors
from distrt.pretrained.loading import load_module
from distrt.pretrained.repository import ADAPTER_CONFIG, CONFIG, HUB_ARGUMENTS, Repository
from distrt.pretrained.saving import Original
from distrt.pretrained.tokenizer import own_first


def build(
    name: str | os.PathLike[str],
    auto_class: Any,
    lora: Any,
    quantize: str | None,
    frozen: bool,
    place: Place,
    arguments: Mapping[str, Any],
    has_weights: bool,
) -> PretrainedLayer:
    if quantize not in (None, "int8", "int4"):
        raise ArgumentError(f"expected quantize to be 'int8' or 'int4', got {quantize!r}")
    require("frozen", frozen, bool, "True or False")
    arguments = dict(arguments)
    hub = {key: arguments.pop(key) for key in HUB_ARGUMENTS if key in arguments}
    hub["trusts"] = bool(arguments.get("trust_remote_code"))
    repository = Repository.find(as_path(name), arguments.pop("subfolder", ""), **hub)
    hub.pop("revision", None)  # which is that repository's alone
    if repository.has(ADAPTER_CONFIG):
        repository, lora = _base_and_adapter(repository, lora, hub)
    adapter = None if lora is None else find_adapter(lora, hub)
    with progress.task(f"Building {repository.name}"), torch.inference_mode(False):
        module, new = load_module(repository, auto_class, arguments, has_weights)
        adapted = None if adapter is None else adapt(module, adapter, new)
        schemes = _freeze_matrices(module, quantize, has_adapter=adapted is not None)
        # An adapter's weights are not the base model's, even if they are frozen below.
        own = {name for name, x in module.named_parameters() if adapted and x.requires_grad}
        if frozen:
            module.requires_grad_(False)
        stored = _take_weights(module.eval())
        model, quantised = keep_small(import_by_name(module, stored, {"use_cache": False}), schemes)
    companions = repository.companions()
    if isinstance(adapter, Repository):
        companions = own_first(companions, adapter.companions())
    original = Original(module, adapted, repository.folder, companions, hub["trusts"])
    return PretrainedLayer(replace(model, base=model.base - own), place, original, quantised)


def _base_and_adapter(
    repository: Repository, lora: Any, hub: Mapping[str, Any]
) -> tuple[Repository, Any]:
    """As in transformers, an adapter's name stands for its base model with that adapter."""
    if lora is not None:
        raise ArgumentError(f"{repository.name} has an adapter, so it takes no second one as lora")
    repository.fetch(ADAPTER_FILES)
    if repository.has(CONFIG):
        return repository, repository.folder
    config = json.loads((repository.folder / ADAPTER_CONFIG).read_bytes())
    base = Repository.find(str(config.get("base_model_name_or_path")), **hub)
    return base, repository.folder


def _freeze_matrices(module: Any, quantize: str | None, has_adapter: bool) -> dict[str, str]:
    """The scheme of each that is to be quantised. New ones, and those that peft trains, are not."""
    chosen, schemes = choose_quantised(module, quantize) if quantize else {}, {}
    for name, parameter in module.named_parameters():
        is_trained = has_adapter and parameter.requires_grad
        if id(parameter) in chosen and isinstance(parameter, Lazy) and not is_trained:
            schemes[name] = chosen[id(parameter)]
            parameter.requires_grad_(False)
    return schemes


def _take_weights(module: Any) -> dict[str, Deferred]:
    """Leaves meta parameters in their place. Buffers are read, since code may ask about them."""
    stored = {}

    def take(name: str, tensor: Any) -> Any:
        if not isinstance(tensor, Lazy):
            return tensor
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor.values()
        stored[name] = contents_of(tensor)
        return torch.empty_like(tensor, device="meta")

    replace_tensors(module, take)
    return stored
