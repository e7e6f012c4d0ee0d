"""The record of eager calls that `Tensor.backward` walks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from distrt.errors import GradientError
from distrt.ir.types import Array

_RECORDING = ContextVar("recording", default=True)
_ORDER = itertools.count()


@contextmanager
def no_grad() -> Iterator[None]:
    """Within this, nothing is kept for a backward pass."""
    token = _RECORDING.set(False)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def is_recording() -> bool:
    return _RECORDING.get()


class Leaf(Protocol):
    def add_grad(self, gradient: Array) -> None: ...


Source: TypeAlias = "tuple[Node, int] | Leaf | None"
"""Where a gradient goes: to a result of a recorded call, into a tensor, or nowhere."""

PullBack: TypeAlias = Callable[[Sequence["Array | None"]], Sequence["Array | None"]]


@dataclass(eq=False)
class Node:
    """One recorded call. `pull_back` holds what the call saved, and is dropped once used."""

    sources: Sequence[Source]
    result_count: int
    pull_back: PullBack | None
    order: int = field(default_factory=_ORDER.__next__)


def backpropagate(source: Source, gradient: Array) -> None:
    """Carry `gradient` back from `source`. Leaves change only once every call has succeeded."""
    nodes = _reachable(source)
    if any(node.pull_back is None for node in nodes):
        raise GradientError(
            "backward was called a second time, but the first call freed the saved activations. "
            "Run the forward pass again, or add the losses and call backward once."
        )
    pending: dict[Node, list[Array | None]] = {}
    leaves: list[tuple[Leaf, Array]] = []

    def deliver(target: Source, term: Array | None) -> None:
        if target is None or term is None:
            return
        if not isinstance(target, tuple):
            leaves.append((target, term))
            return
        node, position = target
        sums = pending.setdefault(node, [None] * node.result_count)
        sums[position] = term if sums[position] is None else sums[position] + term

    deliver(source, gradient)
    for node in nodes:
        if node in pending and node.pull_back is not None:
            pull_back, node.pull_back = node.pull_back, None
            with no_grad():
                terms = pull_back(pending.pop(node))
            for target, term in zip(node.sources, terms, strict=True):
                deliver(target, term)
            node.sources = ()
    for leaf, term in leaves:
        leaf.add_grad(term)


def _reachable(source: Source) -> list[Node]:
    """The calls that `source` depends on, latest first."""
    found: set[Node] = set()
    stack = [source]
    while stack:
        target = stack.pop()
        if isinstance(target, tuple) and target[0] not in found:
            found.add(target[0])
            stack.extend(target[0].sources)
    return sorted(found, key=lambda node: -node.order)
