"""Make the copies of a parameter agree: tied weights, replicas and running statistics."""

from collections.abc import Mapping, Sequence
from functools import partial

from distrt.executable import Collective
from distrt.ir.types import Array
from distrt.kernels.backend import Backend, Call, aligned, empty_like
from distrt.workers.scope import GRADIENT, VALUE, Scope
from distrt.workers.transport.link import Link, Tag
from distrt.workers.watch import Watch


class Exchange:
    """One job's. The first holder adds in a fixed order and sends the sum back, so that the copies
    agree bit for bit.
    """

    def __init__(
        self, index: int, scope: Scope, backend: Backend, links: Mapping[int, Link], watch: Watch
    ) -> None:
        self._index, self._scope, self._backend = index, scope, backend
        self._links, self._watch = links, watch
        self._sent: set[Collective] = set()

    def early_sends(self, groups: Sequence[Sequence[Collective]]) -> dict[str, Call]:
        """By parameter, what to call once its gradient is whole, so that it travels while the rest
        of the backward pass runs. Only a link with a thread of its own gains by that.
        """
        return {
            tie.name: partial(self._send_term, tie)
            for group in groups
            for tie in group
            if self._links[tie.holders[0]].sends_in_background
        }

    def all_reduce(self, ties: Sequence[Collective]) -> None:
        """All terms are sent before any is awaited, so that workers add at the same time."""
        arrays = {tie: self._array(tie) for tie in ties}
        for peer in {peer for tie in ties for peer in tie.holders}:
            shared = (array for tie, array in arrays.items() if peer in tie.holders)
            self._links[peer].reserve(sum(aligned(array.nbytes) for array in shared))
        for tie in ties:
            self._send_term(tie)
        for tie, array in arrays.items():
            if tie.holders[0] == self._index:
                for other in tie.holders[1:] if tie.is_gradient else ():
                    self._receive(other, tie, term := empty_like(self._backend, array))
                    self._backend.xp.add(array, term, out=array)
                for other in tie.holders[1:]:
                    self._send(other, tie)
        for tie, array in arrays.items():
            if tie.holders[0] != self._index:
                self._receive(tie.holders[0], tie, array)

    def _array(self, tie: Collective) -> Array:
        return self._scope.array(tie.name, GRADIENT if tie.is_gradient else VALUE)

    def _send_term(self, tie: Collective) -> None:
        if tie.is_gradient and tie.holders[0] != self._index and tie not in self._sent:
            self._sent.add(tie)
            self._send(tie.holders[0], tie)

    def _send(self, peer: int, tie: Collective) -> None:
        self._watch.advance(f"the exchange of {tie.name}", peer)
        self._links[peer].send(Tag(self._watch.attempt, tie.message), [self._array(tie)])

    def _receive(self, peer: int, tie: Collective, into: Array) -> None:
        self._watch.advance(f"the exchange of {tie.name}", peer)
        self._links[peer].receive(Tag(self._watch.attempt, tie.message), [into])
