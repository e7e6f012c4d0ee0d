"""Estimate what links and collectives add to a call, for one arrangement of the workers."""

from collections.abc import Iterator, Mapping, Sequence

from distrt.executable import Exchange, Means, Span
from distrt.schedule import Phase
from distrt.scheduler.choice import Target
from distrt.scheduler.groups import NCCL_GROUP_BYTES, NCCL_LINK_BYTES, GroupCosts, group_costs
from distrt.scheduler.simulate import Due, simulate_collectives


class Traffic:
    """Its methods number the workers within a replica, and answer for the slowest replica."""

    def __init__(self, target: Target, workers: int, replicas: int) -> None:
        self.costs, self._target = target.costs, target
        self._workers, self._firsts = workers, range(0, workers * replicas, workers)
        self._links: dict[tuple[int, int], float] = {}
        self._groups: dict[tuple[int, ...], GroupCosts] = {}

    def link(self, worker: int, peer: int) -> float:
        if (worker, peer) not in self._links:
            network, device = self._target.network, self._target.devices[worker]
            routes = {network.route(first + worker, first + peer) for first in self._firsts}
            self._links[worker, peer] = min(self.costs.link(device, route) for route in routes)
        return self._links[worker, peer]

    def nccl_bytes(self, worker: int) -> int:
        """For its neighbours and its replicas."""
        network = self._target.network
        if not network.rendezvous:
            return 0
        peers = (peer for peer in (worker - 1, worker + 1) if 0 <= peer < self._workers)
        links = sum(network.route(worker, peer).rendezvous for peer in peers)
        has_group = len(self._firsts) > 1 and self._group((worker,)).means is Means.NCCL
        return links * NCCL_LINK_BYTES + has_group * NCCL_GROUP_BYTES

    def ends(
        self, spans: Sequence[Span], gradients: Sequence[float], tied: Mapping[tuple[int, ...], int]
    ) -> dict[int, float]:
        """When each worker has the sums of its `gradients`, in bytes, of which some are `tied`."""
        last = {span.worker: span for span in spans}
        ends = {worker: span.end for worker, span in last.items()}
        dues, own = [], list(gradients)
        for holders, nbytes in tied.items():
            seconds = self._group(holders).seconds(Exchange.ALL_REDUCE, nbytes)
            dues.append(Due(holders, max(ends[worker] for worker in holders), seconds))
            for worker in holders:
                own[worker] -= nbytes
        if len(self._firsts) > 1:
            dues += (due for w, span in last.items() for due in self._sums(span, own[w]))
        for index, _, end in simulate_collectives(dues):
            ends.update(dict.fromkeys(dues[index].group, end))
        return ends

    def _sums(self, last: Span, nbytes: float) -> Iterator[Due]:
        """All buckets but one can start in the `last` pass, unless a send must follow that."""
        group, costs = (last.worker,), self._group((last.worker,))
        ends_in_send = last.action.phase is Phase.BACKWARD and last.action.stage > 0
        late = min(nbytes, costs.bucket_bytes) if costs.overlaps and not ends_in_send else nbytes
        for ready, some in ((last.start, nbytes - late), (last.end, late)):
            if some > 0:
                yield Due(group, ready, costs.seconds(Exchange.ALL_REDUCE, some))

    def _group(self, holders: tuple[int, ...]) -> GroupCosts:
        if holders not in self._groups:
            group = [first + worker for first in self._firsts for worker in holders]
            self._groups[holders] = group_costs(group, self._target)
        return self._groups[holders]
