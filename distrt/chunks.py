"""Group things by size, so that none of the groups needs much memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def chunks(
    items: Iterable[Item], size: Callable[[Item], int], limit: float
) -> Iterator[list[Item]]:
    """In order. A group is over `limit` only if it is a single item."""
    chunk: list[Item] = []
    total = 0
    for item in items:
        if chunk and total + size(item) > limit:
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += size(item)
    if chunk:
        yield chunk


def even_shares(size: int, count: int) -> list[range]:
    """As NCCL divides: all have one length, but for those that reach the end."""
    step, whole = -(-size // count), range(size)
    return [whole[index * step : (index + 1) * step] for index in range(count)]
