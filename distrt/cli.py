"""The command line: inspect, plan and run."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import click
import numpy as np

from distrt import progress
from distrt.api.axis_names import AxisNames
from distrt.api.batches import Batches
from distrt.api.layer import Layer, load
from distrt.api.pipeline import Pipeline
from distrt.config import Config, parse_yaml
from distrt.driver.cluster.resources import asks_for_gpu, cpu_share, devices_of, worker_specs
from distrt.errors import (
    ArgumentError,
    DistrtError,
    DoesNotFitError,
    ImporterError,
    extend_message,
    format_bytes,
    suggestion,
)
from distrt.host import usable_cores, usable_memory
from distrt.importers.limits import check_shape
from distrt.importers.load import load_model
from distrt.importers.model import Function, InputSpec, Model
from distrt.importers.npz import read_inputs, write_arrays
from distrt.importers.survey import survey
from distrt.ir.types import FLOAT32, Array, DType, Shape, TensorType
from distrt.pretrained import planning
from distrt.scheduler.choice import CallSpec, Target
from distrt.scheduler.compile import compile_call
from distrt.scheduler.cost import Device
from distrt.tracing.tape import no_grad

_MODEL = click.argument("model", type=click.Path(path_type=Path))
_FUNCTION = click.option("--function", default="forward", show_default=True)
_SHAPES = click.option("--input", "shapes", multiple=True, metavar="NAME=8x3x224x224[:DTYPE]")
_FILE = click.Path(dir_okay=False, path_type=Path)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ImporterError:
            raise  # a report of it needs the traceback
        except (DistrtError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(package_name="distrt")
def main() -> None:
    """Run a Paddle, ONNX or .pt2 MODEL as a pipeline."""
    logging.basicConfig(format="%(message)s")


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    for field in reversed(dataclasses.fields(Config)):
        flag = f"--{field.name.replace('_', '-')}"
        option = click.option(flag, metavar="VALUE", help="A setting, written as in YAML.")
        command = option(command)
    return click.option("--config", type=_FILE, help="A YAML file, which flags override.")(command)


def _config(config: Path | None, **flags: str | None) -> Config:
    settings = {name: _setting(name, text) for name, text in flags.items() if text is not None}
    return Config.from_yaml(config, **settings) if config else Config(**settings)


def _apply(flags: Mapping[str, Any]) -> Config:
    config = _config(**flags)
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


@main.command()
@_MODEL
@_SHAPES
def inspect(model: Path, shapes: Sequence[str]) -> None:
    """List the functions, inputs, parameters and operators, and whatever `run` would refuse.

    Each function's program is built for the inputs that you give, and for guesses at the others.
    """
    loaded = load_model(model)
    known = {spec.name: spec for one in loaded.functions.values() for spec in one.inputs}
    if unknown := [name for name in _given_types(shapes, _dtypes_in(known)) if name not in known]:
        raise ArgumentError(f"there is no input {unknown[0]!r}; {suggestion(unknown[0], known)}")
    for function in loaded.functions.values():
        click.echo(f"function {function.name}")
        for spec in function.inputs:
            click.echo(f"  input {spec.name}: {spec}" + " (has a default)" * spec.has_default)
        for name in function.output_names:
            click.echo(f"  output {name}")
        counts = Counter(function.source_ops)
        listed = ", ".join(f"{name} x{count}" for name, count in counts.most_common())
        click.echo(f"  {counts.total()} operators: {listed}")
        for line in _verdict(loaded, function, shapes):
            click.echo(f"  {line}")
    arrays = loaded.parameters
    weights, nbytes = (
        sum(math.prod(a.shape) for a in arrays.values()),
        sum(a.nbytes for a in arrays.values()),
    )
    click.echo(f"{len(arrays)} parameters: {weights:,} weights, {format_bytes(nbytes)}")
    for name, array in arrays.items():
        frozen = " (frozen)" * (name in loaded.frozen)
        click.echo(f"  {name}: {array.dtype.name}{list(array.shape)}{frozen}")


def _verdict(model: Model, function: Function, shapes: Sequence[str]) -> Iterator[str]:
    specs = {spec.name: spec for spec in function.inputs}
    given = {n: kind for n, kind in _given_types(shapes, _dtypes_in(specs)).items() if n in specs}
    for name, kind in given.items():
        specs[name].check(kind)
    found = survey(model, function, given)
    yield f"tried on {', '.join(f'{n}: {kind}' for n, kind in found.inputs.items()) or 'no inputs'}"
    yield from (f"UNSUPPORTED {line}" for line in (*function.unsupported, *found.refused))
    yield from (
        f"NOT TRIED past an error that a guess may have caused: {line}" for line in found.undecided
    )
    if found.untried:
        yield f"NOT TRIED {found.untried} operators that need the results of those"
    if found.fixed:
        names = ", ".join(sorted(found.fixed))
        yield f"NOT TRIED values other than ones for {names}, which decide sizes or settings"


@main.command()
@click.argument("model")
@_FUNCTION
@_SHAPES
@click.option("--inference", is_flag=True, help="Plan the forward pass alone.")
@click.option("--lora-rank", type=click.IntRange(1), help="Train only LoRA adapters of this rank.")
@click.option("--quantize", type=click.Choice(["int8", "int4"]), help="For the frozen matrices.")
@click.option("--save-config", type=_FILE, help="Write the settings that repeat this plan.")
@_with_settings
def plan(
    model: str,
    function: str,
    shapes: Sequence[str],
    inference: bool,
    lora_rank: int | None,
    quantize: str | None,
    save_config: Path | None,
    **flags: Any,
) -> None:
    """Show the cut, the memory and the schedule of a step with Adam. Starts no cluster.

    MODEL may also be a name on the Hugging Face hub, or a folder of transformers. Only its config
    is read.
    """
    config = _apply(flags)
    if planning.is_pretrained(model):
        given = _placeholders(_given_types(shapes, planning.usual_dtype))
        if not given:
            raise ArgumentError("expected an input, as in --input input_ids=8x2048")
        layer = planning.layer_to_plan(model, lora_rank, quantize)
        if not inference:
            layer.train()
        inputs = given if inference else planning.with_labels(layer, given)
        request = _request(layer, function, inputs, config, inference, "labels" in inputs)
    elif lora_rank or quantize:
        raise ArgumentError(f"--lora-rank and --quantize need a model of transformers, got {model}")
    else:
        loaded = load(model)
        inputs = _placeholders(_input_types(_input_specs(loaded, function), shapes))
        request = _request(loaded, function, inputs, config, inference, has_loss=False)
    with progress.task("Planning"):
        try:
            summary = compile_call(request, config, Target(_devices(config))).summary
        except DoesNotFitError as error:
            if config.memory_limit is None:
                extend_message(error, "\nTo plan for other machines, give --memory-limit.")
            raise
    click.echo(summary)
    if save_config:
        summary.config.to_yaml(save_config)


@main.command()
@_MODEL
@_FUNCTION
@click.option("--inputs", type=_FILE, required=True, help="An .npz file with an array per input.")
@click.option("--outputs", type=_FILE, required=True, help="The .npz file to write.")
@_with_settings
def run(model: Path, function: str, inputs: Path, outputs: Path, **flags: Any) -> None:
    """Run inference through a pipeline."""
    config, layer = _apply(flags), load(model)
    if layer.training:  # as a .pt2 may be
        layer.eval()
    arrays = read_inputs(inputs, _input_specs(layer, function))
    program = layer.function(function)._program((), arrays)  # so that bad input starts no cluster
    AxisNames(layer, config.batch_axis).check(program)
    if not outputs.parent.is_dir() or outputs.resolve() == inputs.resolve():
        raise ArgumentError(f"{outputs}: expected a new file in a folder that exists")
    with no_grad(), Pipeline(layer, config):
        tensors = layer.function(function)._run((), arrays)
    write_arrays(outputs, tensors)
    for name, tensor in tensors.items():
        click.echo(f"{name}: {tensor.type}")


def _request(
    layer: Layer,
    function: str,
    inputs: Mapping[str, Array],
    config: Config,
    inference: bool,
    has_loss: bool,
) -> CallSpec:
    """With no loss, every output gets a gradient."""
    program = layer.function(function)._program((), inputs)
    AxisNames(layer, config.batch_axis).check(program)
    if inference:
        return CallSpec(program)
    if has_loss:
        step = Batches(layer, None, config.batch_axis).training(inputs, (), None, None)
        return dataclasses.replace(step.spec, moments=2)
    wanted = frozenset(n for n, one in layer.parameters().items() if not one.stop_gradient)
    seeded = frozenset(value.name for value in program.outputs if value.type.is_float)
    return CallSpec(program, wanted, seeded, moments=2)


def _devices(config: Config) -> list[Device]:
    """Of memory, only this machine's own is known."""
    seats = worker_specs(config, usable_cores(), int(asks_for_gpu(config)), is_private=False)
    share = math.inf
    if config.cluster in (None, "inprocess"):
        processes = len(seats) if config.cluster is None else 0
        share = cpu_share(usable_memory(), len(seats), processes, has_driver=True)
    kinds = [(s.device, s.threads, "", share if s.device == "cpu" else math.inf) for s in seats]
    return devices_of(config, kinds)


def _input_specs(layer: Layer, function: str) -> dict[str, InputSpec]:
    return {spec.name: spec for spec in layer.function(function)._programs.source.inputs}


def _input_types(specs: Mapping[str, InputSpec], shapes: Sequence[str]) -> dict[str, TensorType]:
    """An input whose shape is fixed need not be given."""
    kinds = {
        name: TensorType(cast(Shape, spec.shape), spec.dtype or FLOAT32)
        for name, spec in specs.items()
        if spec.shape is not None and None not in spec.shape and not spec.optional
    }
    return kinds | _given_types(shapes, _dtypes_in(specs))


def _placeholders(kinds: Mapping[str, TensorType]) -> dict[str, Array]:
    """Arrays that take no memory."""
    return {name: np.broadcast_to(np.ones((), one.dtype), one.shape) for name, one in kinds.items()}


def _dtypes_in(specs: Mapping[str, InputSpec]) -> Callable[[str], DType | None]:
    return lambda name: specs[name].dtype if name in specs else None


def _given_types(
    shapes: Sequence[str], usual_dtype: Callable[[str], DType | None]
) -> dict[str, TensorType]:
    kinds = {}
    for text in shapes:
        found = re.fullmatch(r"(.+)=((?:\d{1,18}[xX,]?)*)(?::(\w+))?", text.strip())
        if not found or (found[3] and found[3].lower() not in np.sctypeDict):
            raise ArgumentError(f"expected an input such as x=8x3x224x224, got {text!r}")
        dtype = (found[3] or "").lower() or usual_dtype(found[1])
        check_shape(shape := tuple(map(int, re.findall(r"\d+", found[2]))))
        kinds[found[1]] = TensorType(shape, np.dtype(dtype or FLOAT32))
    return kinds
