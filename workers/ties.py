"""Make the copies of a parameter agree: tied weights, replicas and running statistics."""

from collections.abc import Mapping, Sequence

from distrt.ir.types import Array
from distrt.kernels.backend import Backend, aligned, empty_like
from distrt.plan import Tie
from distrt.workers.scope import GRADIENT, VALUE, Scope
from distrt.workers.transport.link import Link, Tag
from distrt.workers.watch import Watch


def equalise(
    ties: Sequence[Tie],
    index: int,
    scope: Scope,
    backend: Backend,
    links: Mapping[int, Link],
    watch: Watch,
) -> None:
    """The first holder adds in a fixed order and sends the sum back, so copies agree bit for bit.

    Within a group all terms are sent before any is awaited, so that workers add at the same time.
    """

    def transfer(is_send: bool, peer: int, tie: Tie, array: Array) -> None:
        watch.advance(f"the exchange of {tie.name}", peer)
        method = links[peer].send if is_send else links[peer].receive
        method(Tag(watch.attempt, tie.message), [array])

    arrays = {tie: scope.array(tie.name, GRADIENT if tie.is_gradient else VALUE) for tie in ties}
    for peer in {peer for tie in ties for peer in tie.holders}:
        links[peer].reserve(sum(aligned(a.nbytes) for t, a in arrays.items() if peer in t.holders))
    for tie, array in arrays.items():
        if tie.holders[0] != index and tie.is_gradient:
            transfer(True, tie.holders[0], tie, array)
    for tie, array in arrays.items():
        if tie.holders[0] == index:
            for other in tie.holders[1:] if tie.is_gradient else ():
                transfer(False, other, tie, term := empty_like(backend, array))
                backend.xp.add(array, term, out=array)
            for other in tie.holders[1:]:
                transfer(True, other, tie, array)
    for tie, array in arrays.items():
        if tie.holders[0] != index:
            transfer(False, tie.holders[0], tie, array)
