"""What the planner is given, and what it decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from distrt.schedule import Schedule
from distrt.scheduler.cost import Costs, Device


@dataclass(frozen=True)
class Placement:
    """Where the model lies. The first plan fixes it, so that parameters never move."""

    cuts: tuple[int, ...]
    owners: tuple[int, ...]  # the worker of each stage, within a replica
    replicas: int
    devices: tuple[Device, ...]  # of the workers that are used, replica after replica

    @property
    def workers(self) -> int:
        return max(self.owners) + 1

    def stages_of(self, worker: int) -> tuple[int, ...]:
        return tuple(s for s, owner in enumerate(self.owners) if owner == worker % self.workers)


@dataclass(frozen=True)
class Choice:
    placement: Placement
    microbatches: int  # for each replica
    name: str
    schedule: Schedule
    recompute: tuple[bool, ...]  # by stage


@dataclass(frozen=True)
class Target:
    """The workers that a plan is for, and what earlier plans have fixed."""

    devices: Sequence[Device]
    costs: Costs = field(default_factory=Costs)
    cores: int = 0  # that fewer workers may share out among themselves
    rendezvous: bool = False  # whether some link blocks until both ends arrive
    placement: Placement | None = None
    readers: Mapping[str, Sequence[int]] = field(default_factory=dict)  # stages, by parameter
    hint: Choice | None = None  # made for a call much like this one
