"""Fit workers into rooms, which are nodes or bundles, each with so much of each resource."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

Amounts: TypeAlias = Mapping[str, float]
# From a room's size and the workers that it has so far. The room with the highest is taken.
Preference: TypeAlias = Callable[[Amounts, int], Any]

_SLACK = 1e-6  # far below Ray's finest grain


def covers(room: Amounts, asked: Amounts) -> bool:
    return all(room.get(name, 0) + _SLACK >= amount for name, amount in asked.items())


def without(room: Amounts, taken: Amounts) -> dict[str, float]:
    return {name: max(0.0, amount - taken.get(name, 0)) for name, amount in room.items()}


def total(many: Sequence[Amounts]) -> dict[str, float]:
    return {name: sum(one.get(name, 0) for one in many) for name in set().union(*many)}


def joined(asks: Sequence[Amounts], together: int) -> list[Amounts]:
    """What each run of so many asks for."""
    return [total(asks[start : start + together]) for start in range(0, len(asks), together)]


def show(rooms: Sequence[Amounts], names: Sequence[str]) -> str:
    return "; ".join(", ".join(f"{room.get(n, 0):g} {n}" for n in names) for room in rooms)


def fewest_rooms(room: Amounts, workers: int) -> Any:
    return workers > 0, room.get("GPU", 0), room.get("CPU", 0)


def most_rooms(room: Amounts, workers: int) -> Any:
    return -workers, room.get("GPU", 0), room.get("CPU", 0)


def most_cores_each(room: Amounts, workers: int) -> Any:
    return room.get("CPU", 0) / (workers + 1), -workers


def _smallest_room(room: Amounts, workers: int) -> Any:
    return -len(room), -room.get("GPU", 0), -room.get("CPU", 0)


def arrange(
    asks: Sequence[Amounts],
    step: int,
    rooms: Sequence[Amounts],
    prefer: Preference,
    tenants: Sequence[int] = (),
    shards: int = 1,
) -> list[int]:
    """A room for each of the first `asks`, for as many as fit, in whole sets of `step`.

    `tenants` gives the rooms of earlier workers, which have been deducted already. Each run of
    `shards` gets one room, where that can be.
    """
    chosen: list[int] = []
    free, workers = list(rooms), [tenants.count(room) for room in range(len(rooms))]

    def fit(some: Sequence[Amounts], together: int, preference: Preference) -> bool:
        some, left, counts, found = joined(some, together), list(free), list(workers), {}
        # The most demanding first, or a small one would take the only room that holds it.
        for at in sorted(range(len(some)), key=lambda at: _smallest_room(some[at], 0)):
            if not (able := [room for room, one in enumerate(left) if covers(one, some[at])]):
                return False
            room = found[at] = max(able, key=lambda room: preference(rooms[room], counts[room]))
            left[room], counts[room] = without(left[room], some[at]), counts[room] + together
        free[:], workers[:] = left, counts
        chosen.extend(found[at] for at in range(len(some)) for _ in range(together))
        return True

    for start in range(0, len(asks), step):
        some = asks[start : start + step]
        runs = (shards, 1) if shards > 1 and len(some) % shards == 0 else (1,)
        if not any(fit(some, *way) for way in itertools.product(runs, (prefer, _smallest_room))):
            break
    return chosen


def neighbourly(asks: Sequence[Amounts], nodes: Sequence[str], shards: int = 1) -> list[int]:
    """A place for each worker. Equal places are swapped so that neighbours share a node.

    The places that a node has beyond whole runs of `shards` come last, so they split no other run.
    """
    order, counts = {node: rank for rank, node in enumerate(dict.fromkeys(nodes))}, Counter(nodes)
    seen: Counter[str] = Counter()
    keys = []
    for node in nodes:
        keys.append((seen[node] >= counts[node] // shards * shards, order[node]))
        seen[node] += 1
    equals: dict[Any, list[int]] = defaultdict(list)
    for index in sorted(range(len(asks)), key=keys.__getitem__):
        equals[frozenset(asks[index].items())].append(index)
    return [equals[frozenset(asked.items())].pop(0) for asked in asks]
