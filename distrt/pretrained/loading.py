"""Have transformers build a model and map its files' names, with tensors that are never read."""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.utils import logging as transformers_logging

from distrt.api.weight_files import open_weights
from distrt.deferred import Deferred, Held
from distrt.errors import ArgumentError, DistrtError, ModelFileError, abridged, suggestion
from distrt.importers.torch.tensors import DTYPES
from distrt.importers.torch.twin import state_of_module
from distrt.pretrained.lazy import Lazy
from distrt.pretrained.repository import CONFIG, Repository

_PLACEMENT = "distrt places the weights: see the settings of Pipeline"
_REFUSED = {
    "dtype": (
        "results are the float32 model's; Pipeline's precision sets another type, and frozen=True "
        "keeps the weights in that of their files"
    ),
    "quantization_config": "use quantize='int8' or 'int4'",
    "gguf_file": "GGUF files are not read",
    "state_dict": "use the layer's set_state_dict",
    **dict.fromkeys(("device_map", "max_memory", "tp_plan", "distributed_config"), _PLACEMENT),
}
_FOR_LOADING = ("ignore_mismatched_sizes", "key_mapping", "generation_config")
_OF_A_LAYER = re.compile(r"\.\d+\.|\b(weight|bias)$")


class Loaded(NamedTuple):
    module: Any
    new: list[str]  # the parameters that the files lack, which were initialised


def load_module(
    repository: Repository, auto_class: Any, arguments: Mapping[str, Any], has_weights: bool
) -> Loaded:
    arguments = _checked(arguments)
    variant, trusts = arguments.pop("variant", None), arguments.pop("trust_remote_code", False)
    options = {name: arguments.pop(name) for name in _FOR_LOADING if name in arguments}
    is_altered = options.get("ignore_mismatched_sizes") or arguments.keys() & {
        "config",
        "add_cross_attention",
    }
    with _blaming(repository), _without_bars():
        config, for_model = _config(repository, bool(trusts), arguments)
        blank = _blank(_class_for(config, auto_class), config, bool(trusts), for_model)
        if has_weights:
            repository.fetch(type(config).extra_files)
            extras = (name for name in type(config).extra_files if repository.has(name))
            files = repository.weights(variant)
            for name in extras:
                files |= open_weights(repository.folder / name)
        else:
            files = _zero_weights(blank, config)
        if repository.has("generation_config.json") and "generation_config" not in options:
            options["generation_config"] = transformers.GenerationConfig.from_pretrained(
                repository.folder
            )
        checks = _Checks(
            repository.name, type(blank).__name__ in (config.architectures or ()), bool(is_altered)
        )
        with checks.before_initialising(type(blank)):
            module = type(blank).from_pretrained(
                None,
                config=blank.config,
                state_dict={key: Lazy(one) for key, one in files.items()},
                dtype=torch.float32,
                use_kernels=False,
                **options,
                **for_model,
            )
    module.name_or_path = module.config.name_or_path = repository.name
    return Loaded(module, checks.new)


def _checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = {"dtype" if name == "torch_dtype" else name: one for name, one in arguments.items()}
    if given.get("dtype") in (None, "auto", "float32", torch.float32):
        given.pop("dtype", None)
    for name, reason in _REFUSED.items():
        if given.pop(name, None) is not None:
            raise ArgumentError(f"from_pretrained takes no {name}: {reason}")
    for name in ("low_cpu_mem_usage", "use_safetensors"):  # which is how it works anyway
        given.pop(name, None)
    return given


def _config(
    repository: Repository, trusts: bool, arguments: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Also the arguments that are not the config's, and so go to the model."""
    if not repository.has(CONFIG):
        raise ModelFileError(f"{repository.name} has no {CONFIG}")
    written = json.loads((repository.folder / CONFIG).read_bytes())
    is_known = written.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in written and not is_known and not trusts:
        raise ModelFileError(
            f"{repository.name} needs remote code. Read its Python files, and if you trust them, "
            "pass trust_remote_code=True"
        )
    if quantised := written.get("quantization_config"):
        raise ModelFileError(
            f"{repository.name} is stored quantised, by {quantised.get('quant_method')}, which "
            "distrt does not read. Load the model that it was made from, with quantize='int4'"
        )
    rest = dict(arguments)
    config = rest.pop("config", None) or repository.folder
    if not isinstance(config, transformers.PreTrainedConfig):
        config, rest = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trusts, **rest
        )
    return config, {name: one for name, one in rest.items() if name != "name_or_path"}


def _class_for(config: Any, given: Any) -> Any:
    if given is None:
        own = [name for name in getattr(config, "auto_map", ()) if name.startswith("AutoModel")]
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        names = [
            *(config.architectures or ()),
            *sorted(own, key=lambda name: name == "AutoModel"),
            "AutoModelForCausalLM" if is_causal else "AutoModel",
        ]
        given = next(name for name in names if hasattr(transformers, name))
    if isinstance(given, str):
        if not hasattr(transformers, given):
            hint = suggestion(given, [name for name in dir(transformers) if "AutoModel" in name])
            raise ArgumentError(f"transformers has no class {given!r}; {hint}")
        given = getattr(transformers, given)
    is_model = isinstance(given, type) and issubclass(given, transformers.PreTrainedModel)
    if not is_model and not hasattr(given, "_model_mapping"):
        raise ArgumentError(f"expected a model class of transformers as auto_class, got {given!r}")
    return given


def _blank(kind: Any, config: Any, trusts: bool, for_model: Mapping[str, Any]) -> Any:
    """On the meta device. It shows which class and which part of the config an auto class takes."""
    with torch.device("meta"):
        if issubclass(kind, transformers.PreTrainedModel):
            return kind._from_config(copy.deepcopy(config), **for_model)
        return kind.from_config(copy.deepcopy(config), trust_remote_code=trusts, **for_model)


def _zero_weights(blank: Any, config: Any) -> dict[str, Deferred]:
    """They take no memory, and have the type that the config gives the files."""
    stored = config.dtype if config.dtype in DTYPES else torch.float32

    def zeros(tensor: Any) -> Deferred:
        dtype = DTYPES[stored if tensor.is_floating_point() else tensor.dtype]
        return Held.of(np.broadcast_to(np.zeros((), dtype), tensor.shape))

    saved = blank.state_dict()
    return {name: zeros(x) for name, x in state_of_module(blank).items() if name in saved}


class _Checks:
    """transformers would fill what is missing or misshapen with random numbers, however large."""

    def __init__(self, name: str, is_own_class: bool, is_altered: bool) -> None:
        self._name, self._is_own_class, self._is_altered = name, is_own_class, is_altered
        self.new: list[str] = []

    @contextlib.contextmanager
    def before_initialising(self, kind: Any) -> Iterator[None]:
        finalize = kind._finalize_model_loading

        def checking(module: Any, load_config: Any, found: Any) -> Any:
            self._check(module, copy.deepcopy(found), load_config.ignore_mismatched_sizes)
            return finalize(module, load_config, found)

        with mock.patch.object(kind, "_finalize_model_loading", staticmethod(checking)):
            yield

    def _check(self, module: Any, found: Any, allows_other_shapes: bool) -> None:
        for key, error in found.conversion_errors.items():
            raise ModelFileError(f"{self._name}: the files' tensors do not make {key!r}: {error}")
        for key, stored, wanted in sorted(found.mismatched_keys):
            if not allows_other_shapes:
                raise ModelFileError(
                    f"{self._name}: {key!r} has the shape {list(stored)} in the files, but "
                    f"{list(wanted)} by the config. If it is a new head, pass "
                    "ignore_mismatched_sizes=True"
                )
        module._adjust_missing_and_unexpected_keys(found)
        missing = found.missing_keys & dict(module.named_parameters(remove_duplicate=False)).keys()
        for pair in module.all_tied_weights_keys.items():
            if not found.missing_keys.issuperset(pair):
                missing = missing.difference(pair)
        self.new = sorted(missing | {key for key, _, _ in found.mismatched_keys})
        # Another class has another head, but the same numbered layers.
        base = f"{module.base_model_prefix}." if module.base_model is not module else ""
        lost = [
            name
            for name in sorted(missing)
            if (
                _OF_A_LAYER.search(name)
                if self._is_own_class
                else re.match(rf"{base}.*\.\d+\.", name)
            )
        ]
        if lost and not self._is_altered:
            raise ModelFileError(
                f"{self._name} lacks the weights {abridged(lost)}. To start them at random, pass "
                "ignore_mismatched_sizes=True"
            )


@contextlib.contextmanager
def _blaming(repository: Repository) -> Iterator[None]:
    try:
        yield
    except DistrtError:
        raise
    except Exception as error:  # whatever a config, or a model's own code, causes
        message = f"transformers cannot load {repository.name}: {type(error).__name__}: {error}"
        raise ModelFileError(message[:1000]) from error


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    """Its bar would claim that weights are being loaded."""
    with mock.patch.object(transformers_logging, "_tqdm_active", False):
        yield
