"""Schedules. Each gives an order and nothing more; transfers and memory follow from it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from distrt.plan import Action, Phase


@dataclass(frozen=True)
class Schedule:
    """The actions of each worker, in the order in which it takes them."""

    orders: tuple[tuple[Action, ...], ...]


def gpipe(stages: int, microbatches: int) -> Schedule:
    """Every forward pass, then every backward pass (Huang et al. 2019)."""
    return Schedule(
        tuple(
            tuple(Action(phase, stage, one) for phase in Phase for one in range(microbatches))
            for stage in range(stages)
        )
    )


def one_forward_one_backward(stages: int, microbatches: int) -> Schedule:
    """As fast as GPipe, with at most `stages` micro-batches in flight (Narayanan et al. 2021)."""

    def actions(stage: int) -> Iterator[Action]:
        lead = stages - stage  # forwards that fit before the first gradient comes back
        for turn in range(-lead, microbatches):
            for phase, microbatch in ((Phase.BACKWARD, turn), (Phase.FORWARD, turn + lead)):
                if 0 <= microbatch < microbatches:
                    yield Action(phase, stage, microbatch)

    return Schedule(tuple(tuple(actions(stage)) for stage in range(stages)))


SCHEDULES: Mapping[str, Callable[[int, int], Schedule]] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
}
