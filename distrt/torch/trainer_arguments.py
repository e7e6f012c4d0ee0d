"""Divide `TrainingArguments` between the Trainer in this process and the pipeline."""

import copy
from collections.abc import Mapping
from typing import Any

from distrt.config import Config
from distrt.errors import ArgumentError, ConfigError

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
_DIVIDES = "The pipeline divides the work: see its settings stages and replicas"
_UNSUPPORTED = {
    "deepspeed": _DIVIDES,
    "fsdp": _DIVIDES,
    "parallelism_config": _DIVIDES,
    "bf16_full_eval": "bf16=True serves for evaluation too",
    "fp16_full_eval": "fp16=True serves for evaluation too",
    "use_liger_kernel": "The workers run distrt's own kernels",
}
_THE_TRAINERS_OWN = {
    "checkpoint_dir": "output_dir and save_strategy",
    "checkpoint_every": "save_steps",
    "clip_norm": "max_grad_norm",
    "loss": "compute_loss_func",
}


def pipeline_settings(args: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are `given`, and otherwise the precision that `args` ask for."""
    for name, advice in _UNSUPPORTED.items():
        if getattr(args, name, None):
            raise ConfigError(f"distrt's Trainer cannot take {name}. {advice}")
    if args.world_size > 1:
        raise ConfigError(
            f"distrt's Trainer runs in one process, but {args.world_size} were launched. Start the "
            f"script with python, and not with torchrun or accelerate. {_DIVIDES}"
        )
    if not isinstance(given, Mapping):
        raise ArgumentError(f"expected pipeline to be a dict of settings, got {given!r:.60}")
    for name, instead in _THE_TRAINERS_OWN.items():
        if given.get(name):
            raise ConfigError(f"the pipeline of a Trainer cannot take {name}. Use {instead}")
    asked = next((one for one in _PRECISIONS if getattr(args, one)), args.mixed_precision)
    settings = {"precision": _PRECISIONS.get(asked)} | dict(given)
    Config(seed=args.seed).replace(**settings)  # so that a bad one is refused now
    return settings


def for_the_driver(args: Any) -> Any:
    """A copy with which the Trainer leaves devices, precision and compiling to the workers."""
    args = copy.copy(args)
    args.use_cpu, args.dataloader_pin_memory, args.mixed_precision = True, False, "no"
    args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
    # This cached property has taken a GPU if there is one. It resets accelerate as it chooses
    # again, so that must happen before the Trainer makes its accelerator.
    vars(args).pop("_setup_devices", None)
    _ = args.device
    return args
