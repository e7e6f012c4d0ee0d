"""What it takes to rebuild lost workers: a copy of their state, and all that changed it since."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from distrt.ops.storage import Record

MOST_BYTES, MOST_STEPS = 1 << 28, 200  # kept for replay, before a new copy is taken
_ENTRY_BYTES = 512

Change: TypeAlias = Callable[[], object]


class Journal:
    def __init__(self, records: Mapping[str, Record]) -> None:
        self.records = records
        self.changes: list[Change] = []
        self._bytes = self._steps = 0

    def add(self, change: Change, nbytes: int, is_step: bool) -> None:
        self.changes.append(change)
        self._bytes += _ENTRY_BYTES + nbytes
        self._steps += is_step

    @property
    def is_full(self) -> bool:
        return self._bytes > MOST_BYTES or self._steps >= MOST_STEPS
