"""Make the copies of a tensor agree: tied weights, replicas and running statistics."""

from collections.abc import Mapping, Sequence

from distrt.buffers import Role
from distrt.executable import Collective
from distrt.ir.strides import View
from distrt.ir.types import Array, TensorType
from distrt.workers.binding import Memory
from distrt.workers.transport.link import Link, Tag
from distrt.workers.watch import Watch


class Collectives:
    """The first holder adds in a fixed order and sends the sum back, so that the copies agree bit
    for bit. All terms are sent before any is awaited, so that workers add at the same time.
    """

    def __init__(self, index: int, memory: Memory, links: Mapping[int, Link], watch: Watch) -> None:
        self._index, self._memory, self._links, self._watch = index, memory, links, watch
        self._arrays: dict[tuple[int, Role], Array] = {}

    def contribute(self, collectives: Sequence[Collective]) -> None:
        for one in collectives:
            self._send(one.holders[0], one, self._array(one, Role.GRADIENT))

    def all_reduce(self, collectives: Sequence[Collective]) -> None:
        for one in collectives:
            if one.holders[0] == self._index:
                total = self._array(one, Role.GRADIENT)
                term = self._memory.workspace.array(0, TensorType.of(total))
                for other in one.holders[1:]:
                    self._receive(other, one, term)
                    self._memory.backend.xp.add(total, term, out=total)
                for other in one.holders[1:]:
                    self._send(other, one, total)
        self._receive_results(collectives, Role.GRADIENT)

    def broadcast(self, collectives: Sequence[Collective]) -> None:
        for one in collectives:
            for other in one.holders[1:] if one.holders[0] == self._index else ():
                self._send(other, one, self._array(one, Role.NEXT))
        self._receive_results(collectives, Role.NEXT)

    def _receive_results(self, collectives: Sequence[Collective], role: Role) -> None:
        for one in collectives:
            if one.holders[0] != self._index:
                self._receive(one.holders[0], one, self._array(one, role))

    def _array(self, collective: Collective, role: Role) -> Array:
        if (key := (collective.message, role)) not in self._arrays:
            view = View.dense((len(collective.elements),), collective.elements.start)
            self._arrays[key] = self._memory.scope.array(collective.name, role, view)
        return self._arrays[key]

    def _send(self, peer: int, collective: Collective, array: Array) -> None:
        self._watch.advance(f"the exchange of {collective.name}", peer)
        self._links[peer].send(Tag(self._watch.attempt, collective.message), [array])

    def _receive(self, peer: int, collective: Collective, into: Array) -> None:
        self._watch.advance(f"the exchange of {collective.name}", peer)
        self._links[peer].receive(Tag(self._watch.attempt, collective.message), [into])
