"""The contract of a group of workers that run collectives together."""

from collections.abc import Sequence
from typing import Protocol

from distrt.ir.types import Array
from distrt.workers.transport.link import Tag


class Group(Protocol):
    """One member's end. All workers take the collectives of all their groups in one order.

    The arrays of a call are flat, dense and of one type, and count as one array laid end to end.
    Member `i` of `n` owns the elements `even_shares(size, n)[i]` of it. A call may return early:
    its arrays must then be left alone until `wait`. Every wait ends in an error if the attempt is
    aborted or a member dies.
    """

    def all_reduce(self, tag: Tag, arrays: Sequence[Array]) -> None:
        """Every member gets the sum, with the same bits."""

    def reduce_scatter(self, tag: Tag, arrays: Sequence[Array]) -> None:
        """Every member gets the sum of its own share. The other elements may hold anything."""

    def all_gather(self, tag: Tag, arrays: Sequence[Array]) -> None:
        """Every member gets each share from its owner."""

    def broadcast(self, tag: Tag, arrays: Sequence[Array], root: int = 0) -> None:
        """Every member gets the arrays of member `root`."""

    def wait(self) -> None:
        """What is computed after this sees the results of all calls so far."""
