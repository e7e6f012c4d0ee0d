"""A count of the kernels that this process compiles, which a worker reports while it is busy."""

from collections.abc import Iterator
from contextlib import contextmanager


class Compilations:
    """Only progress bars read it, so threads need not agree on it."""

    def __init__(self) -> None:
        self.begun = 0
        self._under_way: list[None] = []

    @property
    def is_under_way(self) -> bool:
        return bool(self._under_way)

    @contextmanager
    def one(self) -> Iterator[None]:
        self.begun += 1
        self._under_way.append(None)
        try:
            yield
        finally:
            self._under_way.pop()


COMPILATIONS = Compilations()
