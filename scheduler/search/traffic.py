"""Estimate what links and collectives add to a call, for one arrangement of the workers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from distrt.executable import Exchange, Means, Span
from distrt.opset.collectives import Across
from distrt.schedule import Phase
from distrt.scheduler.choice import Target
from distrt.scheduler.cost import Device
from distrt.scheduler.groups import NCCL_GROUP_BYTES, NCCL_LINK_BYTES, GroupCosts, group_costs
from distrt.scheduler.mesh import Mesh
from distrt.scheduler.simulate import Due, simulate_collectives


class Station(NamedTuple):
    """All that the time of a stage's own operations depends on."""

    device: Device
    groups: tuple[tuple[Across, GroupCosts], ...]


class Holders(NamedTuple):
    """The workers that have the same portion of a weight, in every replica."""

    positions: tuple[int, ...]
    on_all_shards: bool = False


class Traffic:
    """Its methods take positions along the pipeline, and answer for the slowest worker there."""

    def __init__(self, target: Target, mesh: Mesh) -> None:
        self.costs, self.mesh, self._target = target.costs, mesh, target
        self.devices = [self._smallest(mesh.at(position)) for position in range(mesh.depth)]
        self._links: dict[tuple[int, int], float] = {}
        self._groups: dict[Holders, GroupCosts] = {}
        self._in_pass: dict[tuple[int, Across], GroupCosts] = {}

    def link(self, position: int, peer: int) -> float:
        if (position, peer) not in self._links:
            network, device = self._target.network, self._device(position)
            routes = {network.route(line[position], line[peer]) for line in self.mesh.lines()}
            self._links[position, peer] = min(self.costs.link(device, route) for route in routes)
        return self._links[position, peer]

    def station(self, position: int, meets_across: Set[Across]) -> Station:
        groups = ((across, self._meeting(position, across)) for across in sorted(meets_across))
        return Station(self._device(position), tuple(groups))

    def nccl_bytes(self, position: int) -> int:
        """For its neighbours, its shards, its replicas, and the weights that all of those have."""
        network, mesh = self._target.network, self.mesh
        if not network.rendezvous:
            return 0
        line = mesh.line()
        peers = (line[peer] for peer in (position - 1, position + 1) if 0 <= peer < mesh.depth)
        links = sum(network.route(line[position], peer).rendezvous for peer in peers)
        groups = []
        if mesh.replicas > 1:
            groups.append(self._group(Holders((position,))))
        if mesh.shards > 1:
            groups.append(self._meeting(position, Across.SHARDS))
        if mesh.replicas > 1 and mesh.shards > 1:
            groups.append(self._group(Holders((position,), on_all_shards=True)))
        with_nccl = sum(group.means is Means.NCCL for group in groups)
        return links * NCCL_LINK_BYTES + with_nccl * NCCL_GROUP_BYTES

    def ends(
        self, spans: Sequence[Span], gradients: Sequence[float], shared: Mapping[Holders, int]
    ) -> dict[int, float]:
        """When each position has the sums of its `gradients`, in bytes.

        Some are `shared` within a replica too.
        """
        last = {span.worker: span for span in spans}
        ends = {position: span.end for position, span in last.items()}
        dues, own = [], list(gradients)
        for holders, nbytes in shared.items():
            seconds = self._group(holders).seconds(Exchange.ALL_REDUCE, nbytes)
            dues.append(
                Due(holders.positions, max(map(ends.__getitem__, holders.positions)), seconds)
            )
            for position in holders.positions:
                own[position] -= nbytes
        if self.mesh.replicas > 1:
            dues += (due for at, span in last.items() for due in self._sums(span, own[at]))
        for index, _, end in simulate_collectives(dues):
            ends.update(dict.fromkeys(dues[index].group, end))
        return ends

    def _sums(self, last: Span, nbytes: float) -> Iterator[Due]:
        """All buckets but one can start in the `last` pass, unless that needs the links."""
        group, costs = (last.worker,), self._group(Holders((last.worker,)))
        phase, stage, _ = last.action
        needs_links = phase is Phase.BACKWARD and (stage > 0 or self.mesh.shards > 1)
        late = min(nbytes, costs.bucket_bytes) if costs.overlaps and not needs_links else nbytes
        for ready, some in ((last.start, nbytes - late), (last.end, late)):
            if some > 0:
                yield Due(group, ready, costs.seconds(Exchange.ALL_REDUCE, some))

    def _device(self, position: int) -> Device:
        return self._target.devices[self.mesh.line()[position]]

    def _smallest(self, workers: Sequence[int]) -> Device:
        devices = [self._target.devices[worker] for worker in workers]
        return replace(devices[0], memory=min(device.memory for device in devices))

    def _group(self, holders: Holders) -> GroupCosts:
        if holders not in self._groups:
            mesh = self.mesh
            shards = range(mesh.shards if holders.on_all_shards else 1)
            lines = (mesh.line(r, s) for r in range(mesh.replicas) for s in shards)
            group = sorted(line[position] for line in lines for position in holders.positions)
            self._groups[holders] = group_costs(group, self._target)
        return self._groups[holders]

    def _meeting(self, position: int, across: Across) -> GroupCosts:
        if (position, across) not in self._in_pass:
            groups = {self.mesh.group(worker, across) for worker in self.mesh.at(position)}
            self._in_pass[position, across] = self._slowest(sorted(groups)).in_pass()
        return self._in_pass[position, across]

    def _slowest(self, groups: Iterable[Sequence[int]]) -> GroupCosts:
        costs = (group_costs(group, self._target) for group in groups)
        return max(costs, key=lambda one: one.seconds_per_byte)
