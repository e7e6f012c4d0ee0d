"""What `distrt plan` needs to know of transformers: its models' names, and their inputs."""

from __future__ import annotations

import glob
import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from distrt.errors import ArgumentError
from distrt.ir.types import FLOAT32, INT64, Array, DType
from distrt.pretrained import from_config

if TYPE_CHECKING:
    from distrt.pretrained.layer import PretrainedLayer

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_OF_OTHER_FORMATS = (".onnx", ".pt2", ".json", ".pdmodel", ".pdiparams", ".pdparams")
_OF_INTEGERS = ("_ids", "_mask", "_positions", "labels")


def is_pretrained(name: str) -> bool:
    """Whether it is a folder of transformers, or else no file and like a name on the hub."""
    if (path := Path(name)).is_dir():
        has_config = any((path / one).is_file() for one in ("config.json", "adapter_config.json"))
        return has_config and not any(path.glob("*.pdiparams"))
    is_local = path.exists() or glob.glob(f"{glob.escape(name)}.*")  # or Paddle's prefix
    is_file_name = path.suffix.lower() in _OF_OTHER_FORMATS
    return bool(_HUB_NAME.fullmatch(name)) and not (is_local or is_file_name)


def layer_to_plan(name: str, lora_rank: int | None, quantize: str | None) -> PretrainedLayer:
    """LoRA adapts every linear layer but the output layer."""
    if lora_rank is None:
        return from_config(name, quantize=quantize)
    if importlib.util.find_spec("peft") is None:
        raise ArgumentError("--lora-rank needs `pip install peft`")
    from peft import LoraConfig

    lora = LoraConfig(r=lora_rank, target_modules="all-linear")
    return from_config(name, lora=lora, quantize=quantize)


def usual_dtype(name: str) -> DType:
    return INT64 if name.endswith(_OF_INTEGERS) else FLOAT32


def with_labels(layer: PretrainedLayer, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """A language model learns to give one token for each that it is given."""
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if tokens is None or layer._original.module.get_output_embeddings() is None:
        return dict(inputs)
    return {**inputs, "labels": inputs.get("labels", tokens)}
