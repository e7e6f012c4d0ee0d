"""The settings of a pipeline, as flags."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from distrt import progress
from distrt.config import Config, parse_yaml

FILE = click.Path(dir_okay=False, path_type=Path)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    for field in reversed(dataclasses.fields(Config)):
        flag = f"--{field.name.replace('_', '-')}"
        option = click.option(flag, metavar="VALUE", help="A setting, written as in YAML.")
        command = option(command)
    return click.option("--config", type=FILE, help="A YAML file, which flags override.")(command)


def config_from(config: Path | None, **flags: str | None) -> Config:
    settings = {name: _setting(name, text) for name, text in flags.items() if text is not None}
    return Config.from_yaml(config, **settings) if config else Config(**settings)


def apply_settings(flags: Mapping[str, Any]) -> Config:
    config = config_from(**flags)
    click.get_current_context().with_resource(progress.Choice(config.progress))
    return config


def _setting(name: str, text: str) -> Any:
    """A value as YAML writes it, except that it needs no outer brackets or quotes."""
    if name in ("checkpoint_dir", "cluster"):
        return text
    is_bare_mapping = name in ("resources", "batch_axis") and ":" in text and "{" not in text
    value = parse_yaml(f"{{{text}}}" if is_bare_mapping else f"[{text}]")
    if not isinstance(value, list) or len(value) != 1:
        return value
    return value if name == "cuts" and not isinstance(value[0], list | None) else value[0]
