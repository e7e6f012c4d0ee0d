"""Say by how much a call exceeds the workers' memory, and what would fit.

Each remedy is tried out on the leanest plan, which is also the planner's own last resort.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from distrt.buffers import Role
from distrt.config import Config
from distrt.errors import DoesNotFitError, format_bytes
from distrt.scheduler.choice import Choice, Target
from distrt.scheduler.cost import Device
from distrt.scheduler.lowering.assemble import assemble
from distrt.scheduler.network import Network, Route
from distrt.scheduler.report.plan import Plan
from distrt.scheduler.report.summary import summarize
from distrt.scheduler.search.search import Search
from distrt.settings import MAX_STAGES

_MOST_LISTED = 4  # workers
_WORTH_DOUBLING = 0.9  # the workers, if it leaves less than this of the need
_UNMEASURED = 1.02  # room for the kernels' workspace, which only measuring tells
_OF_TRAINING = (Role.GRADIENT, Role.KEPT, Role.MASTER, "moments")
_OF_THE_BATCH = ("activations", "scratch", "outputs", "messages")


def fits(plan: Plan, devices: Sequence[Device]) -> bool:
    return all(need <= one.memory for need, one in zip(plan.peak_bytes, devices, strict=False))


class Refusal:
    """`choice` is the leanest that the settings allow, and `plan` is what it compiles to."""

    def __init__(self, search: Search, choice: Choice, plan: Plan) -> None:
        self._search, self._choice, self._plan = search, choice, plan
        self._passes = search.passes
        self._config, self._devices = search.config, choice.placement.devices
        self._target = replace(search.target, cores=0, hint=None)
        self._spare = 1.0 if self._target.costs.is_measured else _UNMEASURED
        self._needs = plan.peak_bytes[: len(self._devices)]

    def error(self) -> DoesNotFitError:
        plan, needed = self._plan, sum(self._needs)
        lines = [
            f"the model does not fit in memory. It needs {format_bytes(needed)} in all, and has "
            f"{format_bytes(sum(device.memory for device in self._devices))}. With "
            f"{_counted(plan.microbatches, 'micro-batch', 'es')} on "
            f"{_counted(plan.stages, 'stage')}, which takes the least:",
            *self._shortfalls(),
            "What would fit:",
            *(f"  - {remedy}" for remedy in self._remedies()),
            *self._causes(),
        ]
        if self._config.memory_limit is None and self._devices[0].kind == "cpu":
            lines.append(
                "Workers on one machine share its memory, less what the driver and their "
                "interpreters take, so more workers need more machines."
            )
        return DoesNotFitError("\n".join(lines))

    def _shortfalls(self) -> Iterator[str]:
        pairs = enumerate(zip(self._needs, self._devices, strict=True))
        short = {worker: need - one.memory for worker, (need, one) in pairs if need > one.memory}
        for worker in sorted(sorted(short, key=lambda worker: -short[worker])[:_MOST_LISTED]):
            yield (
                f"  worker {worker} needs {format_bytes(self._needs[worker])} and has "
                f"{format_bytes(self._devices[worker].memory)}: {format_bytes(short[worker])} short"
            )
        if len(short) > _MOST_LISTED:
            yield f"  and {len(short) - _MOST_LISTED} more, none by more than these"

    def _remedies(self) -> Iterator[str]:
        is_settled = not self._passes.batch.doubt  # or no other division can be tried
        if is_settled and (freed := self._with_settings_freed()):
            yield freed
        if is_settled and (stages := self._fewest_stages()):
            memory = format_bytes(min(device.memory for device in self._devices))
            yield f"a Pipeline with stages={stages}, if each worker has {memory} of its own"
        size = self._least_memory()
        if self._config.memory_limit is None:
            yield f"{size} for each worker"
        else:
            yield f"memory_limit='{size.replace(' ', '')}'"

    def _causes(self) -> Iterator[str]:
        """Of the need of the worker that lacks the most."""
        workers = range(len(self._needs))
        worker = max(workers, key=lambda one: self._needs[one] - self._devices[one].memory)
        need, memory = self._needs[worker], self._devices[worker].memory
        batch = self._bytes(worker, _OF_THE_BATCH)
        if need - batch < memory:
            yield (
                f"Activations take {format_bytes(batch)} on worker {worker}, which has room for "
                f"{format_bytes(memory - need + batch)} of them. Use a smaller batch, with fewer "
                "or shorter rows."
            )
        needed = sum(self._needs)
        training = sum(self._bytes(worker, _OF_TRAINING) for worker in workers)
        if 3 * training > needed:
            yield (
                f"The trained weights' gradients and optimizer state take {format_bytes(training)}."
                f" Freezing them, as LoRA does, would leave {format_bytes(needed - training)} in "
                "all, or less if they are stored in fewer bits."
            )

    def _bytes(self, worker: int, buffers: Sequence[str]) -> int:
        return sum(self._plan.buffers[worker].get(name, 0) for name in buffers)

    def _least_memory(self) -> str:
        """It is tried too, since a worker with more memory measures more kernels' workspace."""
        need = max(self._needs)
        while True:
            memory, text = _rounded_up(need * self._spare)
            devices = tuple(replace(device, memory=memory) for device in self._devices)
            placement = self._target.placement and replace(self._target.placement, devices=devices)
            target = replace(self._target, devices=devices, placement=placement)
            plan = self._leanest(self._config, target, self._search.cuts)
            if (need := max(plan.peak_bytes)) <= memory:
                return text

    def _with_settings_freed(self) -> str | None:
        config, placement = self._config, self._choice.placement
        unset = {"cuts": None, "schedule": "auto", "recompute": "auto"}
        if config.batch_coupling != "per_microbatch":  # or their number decides the result
            unset["microbatches"] = "auto"
        names = [name for name, value in unset.items() if getattr(config, name) != value]
        is_later = self._target.placement is not None and placement.mesh.depth > 1
        if not names and not is_later:
            return None
        if placement.mesh.depth > self._search.most_stages_when_split():  # for any but given cuts
            return None
        needs = zip(self._anew(self._devices, **unset).peak_bytes, self._devices, strict=True)
        if any(need * self._spare > device.memory for need, device in needs):
            return None
        changes = [f"with no setting for {' or '.join(names)}"] * bool(names)
        first = ["with this call as its first, since that fixes the cut"] * is_later
        return f"a Pipeline on these workers, {', '.join([*changes, *first])}"

    def _fewest_stages(self) -> int | None:
        """Memory falls about in proportion to the workers, but in steps of whole weights."""
        placement, least = self._choice.placement, min(self._devices, key=lambda one: one.memory)
        plans = {placement.mesh.depth: self._plan}

        def fullness(workers: int) -> float:
            if workers not in plans:
                plans[workers] = self._anew([least] * workers * len(placement.mesh.lines()))
            return max(plans[workers].peak_bytes) * self._spare / least.memory

        each = len(placement.owners) // placement.mesh.depth
        room = self._search.most_stages_when_split() // each
        most = min(room, MAX_STAGES // 2 // len(placement.mesh.lines()))
        too_few, stride = placement.mesh.depth, 1
        while too_few < most:
            enough = min(most, max(too_few + stride, math.ceil(too_few * fullness(too_few))))
            if fullness(enough) <= 1:
                counts = range(too_few + 1, enough + 1)
                fewest = counts[bisect.bisect_left(counts, True, key=lambda n: fullness(n) <= 1)]
                return plans[fewest].stages
            halved = [fullness(workers) for workers in plans if 2 * workers <= enough]
            if halved and fullness(enough) > _WORTH_DOUBLING * min(halved):
                break  # such as for one weight that no worker can hold
            too_few, stride = enough, 2 * stride
        return None

    def _anew(self, devices: Sequence[Device], **changes: Any) -> Plan:
        """The leanest plan of another pipeline, without the settings that are by stage."""
        config, mesh = self._config, self._choice.placement.mesh
        settings = {
            "workers": len(devices) // len(mesh.lines()),
            "replicas": mesh.replicas,
            "microbatches": config.microbatches,
            "batch_coupling": config.batch_coupling,
            "schedule": config.schedule if isinstance(config.schedule, str) else "auto",
            "recompute": config.recompute if isinstance(config.recompute, bool) else "auto",
        }
        network = Network.uniform(Route(rendezvous=self._target.network.rendezvous))
        target = Target(devices, self._target.costs, network=network)
        return self._leanest(Config(**settings | changes), target, None)

    def _leanest(self, config: Config, target: Target, cuts: tuple[int, ...] | None) -> Plan:
        choice = self._search.given(config, target, cuts).leanest()
        return summarize(assemble(self._passes, choice, target), config)


def _counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{ending * (count != 1)}"


def _rounded_up(nbytes: float) -> tuple[int, str]:
    """A size that its text gives exactly."""
    power = min(3, max(1, int(math.log(nbytes, 1024))))
    units = math.ceil(10 * nbytes / 1024**power) / 10
    return round(units * 1024**power), f"{units:.1f} {' KMG'[power]}iB"
