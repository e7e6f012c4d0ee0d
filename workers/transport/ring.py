"""Collectives as a ring over the links. Each member passes shares on to the next.

A share is summed in the ring's order, from the member after its owner, and then copied. All
members thus get the same bits, and none sends as much as twice the arrays' bytes. Two members
swap small arrays whole, and both add them in one order.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from distrt.chunks import even_shares
from distrt.executable import Exchange
from distrt.ir.types import Array, TensorType
from distrt.kernels.backend import Backend, Workspace
from distrt.settings import MAX_STAGES
from distrt.workers.transport.link import HostLink, Link, Merge, Tag

_MOST_TURNS = 2 * MAX_STAGES


class Ring:
    """A `Group` whose calls return when they are done."""

    def __init__(
        self,
        index: int,
        members: Sequence[int],
        links: Mapping[int, Link],
        backend: Backend,
        workspace: Workspace,
    ) -> None:
        self._rank, self._size = members.index(index), len(members)
        self._inward = links[members[self._rank - 1]]
        self._outward = links[members[(self._rank + 1) % self._size]]
        self._add, self._workspace = backend.xp.add, workspace
        self._receives_first = self._outward.rendezvous and self._rank % 2  # or all might wait

    def all_reduce(self, tag: Tag, arrays: Sequence[Array]) -> None:
        if not (nbytes := sum([array.nbytes for array in arrays])):
            return
        if Exchange.ALL_REDUCE.is_swap(self._size, nbytes):
            return self._swap(_turn(tag, 0), arrays)
        self.reduce_scatter(tag, arrays)
        self.all_gather(tag, arrays)

    def reduce_scatter(self, tag: Tag, arrays: Sequence[Array]) -> None:
        receive = partial(self._receive_and_add, merge=self._add_after)
        self._go_round(_turn(tag, 0), arrays, self._rank - 1, receive)

    def all_gather(self, tag: Tag, arrays: Sequence[Array]) -> None:
        self._go_round(_turn(tag, self._size), arrays, self._rank, self._inward.receive)

    def broadcast(self, tag: Tag, arrays: Sequence[Array], root: int = 0) -> None:
        place = (self._rank - root) % self._size
        if place > 0:
            self._inward.receive(_turn(tag, 0), arrays)
        if place < self._size - 1:
            self._outward.send(_turn(tag, 0), arrays)

    def wait(self) -> None:
        """Nothing is left to wait for."""

    def _swap(self, tag: Tag, arrays: Sequence[Array]) -> None:
        """Even the order of two terms counts, since a sum of two NaNs is one of them."""
        merge = self._add_before if self._rank else self._add_after
        if not self._receives_first:
            self._outward.send(tag, arrays)
            return self._receive_and_add(tag, arrays, merge)
        terms = self._received(tag, arrays)
        self._outward.send(tag, arrays)
        for total, term in zip(arrays, terms, strict=True):
            merge(total, term)

    def _go_round(
        self,
        tag: Tag,
        arrays: Sequence[Array],
        first: int,
        receive: Callable[[Tag, Sequence[Array]], None],
    ) -> None:
        """Send the share `first`, and from then on each share that has just come."""
        shares = list(_shares(arrays, self._size))
        for turn in range(self._size - 1):
            moves = [
                (self._outward.send, shares[(first - turn) % self._size]),
                (receive, shares[(first - turn - 1) % self._size]),
            ]
            if self._receives_first:
                moves.reverse()
            for move, share in moves:
                if share:
                    move(Tag(tag.attempt, tag.message + turn), share)

    def _receive_and_add(self, tag: Tag, share: Sequence[Array], merge: Merge) -> None:
        if isinstance(self._inward, HostLink):
            return self._inward.receive(tag, share, merge)
        for total, term in zip(share, self._received(tag, share), strict=True):
            merge(total, term)

    def _received(self, tag: Tag, share: Sequence[Array]) -> list[Array]:
        """The terms for these arrays, on a GPU."""
        bounds = [0, *itertools.accumulate(array.size for array in share)]
        room = self._workspace.array(0, TensorType((bounds[-1],), share[0].dtype))
        terms = [room[start:stop] for start, stop in itertools.pairwise(bounds)]
        self._inward.receive(tag, terms)
        return terms

    def _add_after(self, total: Array, term: Array) -> None:
        self._add(total, term, out=total)

    def _add_before(self, total: Array, term: Array) -> None:
        self._add(term, total, out=total)


def _turn(tag: Tag, turn: int) -> Tag:
    """Each turn of each call has a message of its own."""
    return Tag(tag.attempt, tag.message * _MOST_TURNS + turn)


def _shares(arrays: Sequence[Array], count: int) -> Iterator[list[Array]]:
    """The stretches of the arrays that each member owns."""
    starts = [0, *itertools.accumulate(array.size for array in arrays)]
    for share in even_shares(starts[-1], count):
        yield [
            array[max(0, share.start - start) : share.stop - start]
            for array, start in zip(arrays, starts, strict=False)
            if max(start, share.start) < min(start + array.size, share.stop)
        ]
