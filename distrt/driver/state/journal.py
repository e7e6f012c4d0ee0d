"""What it takes to rebuild lost workers: a copy of their state, and all that changed it since."""

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from distrt.tracing.storage import Record

MOST_BYTES, MOST_STEPS = 1 << 28, 200  # kept for replay, before a new copy is taken
_ENTRY_BYTES = 512

Change: TypeAlias = Callable[[], object]


class Kind(enum.Enum):
    FORWARD = enum.auto()  # that wrote running statistics
    BACKWARD = enum.auto()
    UPDATE = enum.auto()
    EDIT = enum.auto()  # of one parameter's value or gradient


class Entry(NamedTuple):
    change: Change
    kind: Kind


class Journal:
    def __init__(self, records: Mapping[str, Record]) -> None:
        self.records = records
        self.entries: list[Entry] = []
        self._bytes = self._steps = 0
        # Giving a large model new weights must not copy all of it over and over.
        self._most_bytes = max(MOST_BYTES, sum(one.value.nbytes for one in records.values()))

    def add(self, change: Change, kind: Kind, nbytes: int) -> None:
        self.entries.append(Entry(change, kind))
        self._bytes += _ENTRY_BYTES + nbytes
        self._steps += kind is Kind.BACKWARD

    def drop_unfinished_step(self) -> None:
        """Forget the passes since the last update."""
        edits = []
        while self.entries and self.entries[-1].kind is not Kind.UPDATE:
            if (entry := self.entries.pop()).kind is Kind.EDIT:
                edits.append(entry)
        self.entries += reversed(edits)

    @property
    def is_full(self) -> bool:
        return self._bytes > self._most_bytes or self._steps >= MOST_STEPS
