"""LoRA, by peft's own layers and files."""

from __future__ import annotations

import copy
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distrt.deferred import Deferred
from distrt.errors import ArgumentError, DistrtError, ModelFileError, abridged
from distrt.importers.torch.tensors import dtype_of
from distrt.ir.slices import TensorSlice
from distrt.ir.types import Array, TensorType
from distrt.pretrained.lazy import Lazy, contents_of, replace_tensors
from distrt.pretrained.repository import ADAPTER_CONFIG, Repository

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
_MERGED_AT_ONCE = 2  # a file may alternate between the slices of two stacks of experts


def find_adapter(lora: Any, hub: Mapping[str, Any]) -> Any:
    """A `LoraConfig` of our own, or the `Repository` of a trained adapter."""
    if importlib.util.find_spec("peft") is None:
        raise ArgumentError("lora needs `pip install 'distrt[transformers]'`, which brings peft")
    import peft

    found = config = copy.deepcopy(lora)
    if isinstance(lora, str | os.PathLike):
        found = Repository.find(os.fspath(lora), **hub)
        found.fetch(ADAPTER_FILES)
        if not found.has(ADAPTER_CONFIG) or not any(found.folder.glob("adapter_model.*")):
            raise ModelFileError(f"{lora}: expected an {ADAPTER_CONFIG} and an {ADAPTER_WEIGHTS}")
        config = peft.PeftConfig.from_pretrained(str(found.folder))
    if not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise ArgumentError(
            f"expected a peft.LoraConfig or a LoRA adapter as lora, got {type(config).__name__}"
        )
    if config.alora_invocation_tokens:
        raise ArgumentError("activated LoRA searches each batch in Python, which distrt cannot do")
    return found


def adapt(module: Any, adapter: Any, new: Sequence[str]) -> Any:
    """Put the adapter into `module`, and return peft's model around it.

    `new` are the parameters that the files lack. They are trained and saved with the adapter,
    since it would be of no use with other random ones.
    """
    import peft

    try:
        if isinstance(adapter, Repository):
            return _load(module, adapter)
        parts = {name.rpartition(".")[0] for name in new if name.endswith(".weight")}
        if parts:
            adapter.modules_to_save = sorted({*(adapter.modules_to_save or ()), *parts})
        adapter.inference_mode = False
        return peft.get_peft_model(module, adapter)
    except DistrtError:
        raise
    except (ValueError, TypeError, RuntimeError, KeyError, OSError) as error:
        raise ArgumentError(
            f"the adapter does not fit {module.name_or_path}: {error!s:.1000}"
        ) from error


def _load(module: Any, adapter: Repository) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.inference_mode, config.base_model_name_or_path = False, module.name_or_path
    adapted = peft.get_peft_model(module, config)
    found = adapted.load_adapter(
        str(adapter.folder), "default", is_trainable=True, torch_device="cpu"
    )
    # peft only warns, and would run with part of the adapter.
    if misfits := [*found.missing_keys, *found.unexpected_keys]:
        raise ValueError(f"only one of them has {abridged(misfits)}")
    return adapted


@dataclass(frozen=True, eq=False)
class _Merged(Deferred):
    merge: Callable[[], Mapping[str, Deferred]]
    name: str

    def read(self, block: TensorSlice) -> Array:
        return self.merge()[self.name].read(block).astype(self.dtype, copy=False)


def merged(adapted: Any) -> Any:
    """The plain model, which `adapted` becomes. peft merges each layer when it is read."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    def tuners_in(part: Any) -> list[Any]:
        return [one for one in part.modules() if isinstance(one, BaseTunerLayer)]

    @functools.lru_cache(_MERGED_AT_ONCE)
    def merge(original: Any) -> dict[str, Deferred]:
        layer = copy.deepcopy(original)
        with torch.no_grad():
            for tuner in tuners_in(layer):
                tuner.merge()
        return {name: contents_of(x) for name, x in layer.get_base_layer().named_parameters()}

    def defer(layer: Any) -> None:
        make = functools.partial(merge, copy.deepcopy(layer))

        def later(name: str, old: Any) -> Any:
            kind = TensorType(tuple(old.shape), dtype_of(old, name))
            return Lazy(_Merged(kind, make, name)) if isinstance(old, torch.nn.Parameter) else old

        replace_tensors(layer.get_base_layer(), later)

    inner = {id(one) for layer in tuners_in(adapted) for one in tuners_in(layer)[1:]}
    for layer in tuners_in(adapted):
        if id(layer) not in inner:
            defer(layer)
    for layer in tuners_in(adapted):
        layer.merge = lambda *arguments, **options: None  # which is done by now
    with warnings.catch_warnings(action="ignore"):  # of ties, which saving deals with
        return adapted.merge_and_unload()
