"""Links between GPUs, by NCCL's sends and receives.

Each pair has its own communicator, so that it can be formed again without the other workers.
"""

import functools
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from distrt.ir.types import Array
from distrt.kernels.cuda.transfers import densely, gather, scatter
from distrt.workers.transport import nccl_team
from distrt.workers.transport.link import Tag
from distrt.workers.transport.nccl import Transfer, load_nccl
from distrt.workers.transport.nccl_team import Team, Traffic
from distrt.workers.transport.notes import Notes


def rehearsal(traffic: Traffic, rank: int) -> list[Transfer]:
    """A byte each way connects all of a pair's channels."""
    methods = ("recv", "send") if rank else ("send", "recv")
    return [(method, traffic.byte.ptr, 1, load_nccl().NCCL_UINT8, 1 - rank) for method in methods]


class NcclLink:
    name = "NCCL"
    rendezvous = True
    sends_in_background = False
    shared_bytes = 0

    def __init__(self, peer: int, traffic: Traffic, connection: socket.socket) -> None:
        self.traffic, self.notes = traffic, Notes(peer, traffic.watch, connection)
        self._gpu, self._bytes = traffic.gpu, load_nccl().NCCL_UINT8
        members = sorted([traffic.index, peer])
        first = functools.partial(rehearsal, traffic, members.index(traffic.index))
        self.team = Team(f"link to worker {peer}", traffic, members, {peer: self.notes}, first)

    def reserve(self, nbytes: int) -> None:
        """Messages go in pieces, through buffers of one size."""

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        arrays = densely(self._gpu, arrays)
        for piece, address, last_use in self._pieces(tag, arrays):
            self._gpu.compute.wait_event(last_use)
            gather(self._gpu, arrays, address, piece)
            self._transfer("send", address, len(piece), last_use)

    def receive(self, tag: Tag, into: Sequence[Array]) -> None:
        for piece, address, last_use in self._pieces(tag, into):
            self._transfer("recv", address, len(piece), last_use)
            self._gpu.compute.wait_event(last_use)
            scatter(self._gpu, into, address, piece)
        self.traffic.require_working()

    def close(self) -> None:
        self.notes.close()  # which makes the watchdogs abort

    def _pieces(self, tag: Tag, arrays: Sequence[Array]) -> Iterator[tuple[range, int, Any]]:
        self.team.enter(tag.attempt)
        whole, step = range(sum(array.nbytes for array in arrays)), nccl_team.PIECE_BYTES
        for start in whole[::step]:
            yield whole[start : start + step], *self.traffic.next_piece()

    def _transfer(self, method: str, address: int, nbytes: int, done: Any) -> None:
        self.traffic.follow_computing()
        self.team.queue(method, address, nbytes, self._bytes, 1 - self.team.rank)
        self.traffic.stream.record(done)
