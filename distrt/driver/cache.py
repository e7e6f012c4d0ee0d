"""A bounded cache that says what it drops."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Cache(Generic[Item]):
    def __init__(self, size: int, dropped: Callable[[Item], object] = lambda item: None) -> None:
        self._size, self._dropped = size, dropped
        self._items: dict[Hashable, Item] = {}  # the one used longest ago comes first

    def find(self, key: Hashable) -> Item | None:
        item = self._items.pop(key, None)
        if item is not None:
            self._items[key] = item
        return item

    def values(self) -> list[Item]:
        return list(self._items.values())

    def put(self, key: Hashable, item: Item) -> Item:
        self._items[key] = item
        while len(self._items) > self._size:
            self._dropped(self._items.pop(next(iter(self._items))))
        return item
