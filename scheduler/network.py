"""The links between workers, as the planner sees them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Route(NamedTuple):
    """What is known of one link. Equal routes are equally fast."""

    name: str = ""
    rendezvous: bool = False  # whether it blocks until both ends arrive, as NCCL does
    sends_in_background: bool = False
    nodes: frozenset[str] = frozenset()

    @property
    def crosses_nodes(self) -> bool:
        return len(self.nodes) > 1


COPY = Route("a copy")
"""From a worker to itself."""


@dataclass(frozen=True)
class Network:
    between: Callable[[int, int], Route]  # two workers, the lower first
    rendezvous: bool = False  # whether any route has it

    @staticmethod
    def uniform(route: Route) -> Network:
        return Network(lambda first, second: route, route.rendezvous)

    def route(self, first: int, second: int) -> Route:
        return COPY if first == second else self.between(min(first, second), max(first, second))

    def ring(self, group: Sequence[int]) -> set[Route]:
        """From each member to the next, and from the last to the first."""
        return set(itertools.starmap(self.route, itertools.pairwise([*group, group[0]])))
