"""From a full-batch program to the fastest plan that fits."""

from collections.abc import Iterator
from typing import NamedTuple

from distrt.config import Config
from distrt.errors import PlanError
from distrt.executable import Executable
from distrt.scheduler.choice import CallSpec, Choice, Placement, Target
from distrt.scheduler.cuts import resolve_cuts
from distrt.scheduler.lowering.assemble import assemble
from distrt.scheduler.passes import PassManager
from distrt.scheduler.report.plan import Plan, format_bytes
from distrt.scheduler.report.summary import summarize
from distrt.scheduler.search.search import Search

# The search only estimates memory. Each time that its choice does not fit, it gets warier.
_MARGINS = (0.85, 1.0, 1.15, 1.4, 2.0)


class Planned(NamedTuple):
    choice: Choice
    executable: Executable  # without its collectives
    summary: Plan
    readers: dict[str, list[int]]  # the layout's stages, by parameter


def compile_call(spec: CallSpec, config: Config, target: Target) -> Planned:
    return compile_passes(passes_for(spec, config, target), config, target)


def passes_for(spec: CallSpec, config: Config, target: Target) -> PassManager:
    """The first half of `compile_call`, after which the batch is known."""
    cuts = _fixed_cuts(spec, config, target.placement)
    on_gpu = any(device.kind == "gpu" for device in target.devices)
    return PassManager(spec, config, cuts if cuts and config.cuts else (), on_gpu)


def compile_passes(passes: PassManager, config: Config, target: Target) -> Planned:
    cuts = _fixed_cuts(passes.spec, config, target.placement)
    tried: dict[Choice, list[str]] = {}
    for choice in _choices(Search(passes, config, target, cuts), target.hint):
        if choice is None or choice in tried:
            continue
        assembly = assemble(passes, choice, target)
        summary = summarize(assembly, config, passes.batch)
        needs = zip(summary.peak_bytes, choice.placement.devices, strict=False)
        tried[choice] = shortfalls = [
            f"\n  worker {worker} needs {format_bytes(need)} "
            f"and has {format_bytes(device.memory)}: {format_bytes(need - device.memory)} short"
            for worker, (need, device) in enumerate(needs)
            if need > device.memory
        ]
        if not shortfalls:
            readers: dict[str, list[int]] = {}
            for index, stage in zip(assembly.graph.used, assembly.graph.stages, strict=True):
                for value in stage.forward.parameters:
                    readers.setdefault(value.name, []).append(index)
            return Planned(choice, assembly.executable, summary, readers)
    assert choice is not None
    raise PlanError(
        f"nothing that the settings allow fits in memory. Even with {choice.microbatches} "
        f"micro-batches on {len(choice.placement.owners)} stages:{''.join(tried[choice])}\n"
        "Use more workers, a smaller batch, a lower precision or a higher memory_limit."
    )


def _fixed_cuts(
    spec: CallSpec, config: Config, placement: Placement | None
) -> tuple[int, ...] | None:
    if placement is not None:
        return placement.cuts
    return None if config.cuts is None else resolve_cuts(spec.program, config.cuts)


def _choices(search: Search, hint: Choice | None) -> Iterator[Choice | None]:
    """The cheapest to find first."""
    if hint is not None:
        yield from search.like(hint)
    yield search.only()
    yield from map(search.fastest, _MARGINS)
    yield search.leanest()
