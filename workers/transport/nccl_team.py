"""What NCCL's links and groups share: one stream on each worker, and agreeing on a communicator.

NCCL has no tags, and a transfer is a kernel that spins until its peers' matching ones run. Plans
therefore give all workers one order, and the one stream keeps it on the device.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distrt.errors import ClusterError, WorkerLostError
from distrt.kernels.cuda.backend import CudaBackend
from distrt.workers.transport.nccl import Communicator, Transfer, new_identity
from distrt.workers.transport.notes import Note, Notes
from distrt.workers.watch import POLL_SECONDS, Watch

PIECE_BYTES = 2**24
_PADDING_BYTES = 2**16  # evens out the shares of a collective
_PIECES_IN_FLIGHT = 2
# Past some depth CUDA blocks a launch. The host must not wait inside NCCL, where no abort reaches.
_MOST_QUEUED = 32


class Traffic:
    """All of one worker's transfers by NCCL, and the buffers that they go through."""

    def __init__(self, index: int, backend: CudaBackend, watch: Watch) -> None:
        self.index, self.gpu, self.watch = index, backend.gpu, watch
        self.gpu.activate()
        self.stream = self.gpu.cupy.cuda.Stream(non_blocking=True)
        self.teams: list[Team] = []
        self.attempt = -1
        self._queued = collections.deque[tuple[Any, int]]()  # each transfer's end, and a peer in it
        self._pieces = collections.deque[tuple[Any, Any]]()
        backend.background.add(self)

    @functools.cached_property
    def byte(self) -> Any:
        return self.gpu.reserve(1)

    @functools.cached_property
    def bucket(self) -> Any:
        """Memory for a collective's arrays. Only the stream touches it."""
        return self.gpu.reserve(PIECE_BYTES + _PADDING_BYTES)

    def next_piece(self) -> tuple[int, Any]:
        """Where a link puts a piece of a message, and an event for the last transfer from there."""
        if len(self._pieces) < _PIECES_IN_FLIGHT:
            self._pieces.appendleft((self.gpu.reserve(PIECE_BYTES), self.new_event()))
        self._pieces.rotate(-1)
        memory, event = self._pieces[-1]
        return memory.ptr, event

    def new_event(self) -> Any:
        return self.gpu.cupy.cuda.Event(disable_timing=True)

    def follow_computing(self) -> None:
        """A transfer that started sooner would spin, on cores that the computing needs."""
        self.stream.wait_event(self.gpu.compute.record(self.new_event()))

    def queue(self, communicator: Communicator, transfer: Transfer, peer: int) -> None:
        if len(self._queued) == _MOST_QUEUED:
            self._await_oldest()
        communicator.queue(transfer)
        self._queued.append((self.stream.record(self.new_event()), peer))

    def begin(self, attempt: int) -> None:
        if attempt != self.attempt:
            for team in self._busy():
                team.communicator.fail("its last attempt did not finish")
                team.communicator.rest()
            self.attempt = attempt

    def finish(self) -> None:
        """An aborted transfer looks like a finished one to the device, but not to this."""
        if busy := self._busy():
            while self._queued:
                self._await_oldest()
            self.stream.synchronize()
            for team in busy:
                team.communicator.rest()
            self._raise_failure(busy)

    def require_working(self) -> None:
        self._raise_failure(self._busy())

    def trouble(self) -> str | None:
        """Why transfers may never end. One that fails has spoiled all that are queued behind it."""
        if self.watch.is_aborted(self.attempt):
            return "the attempt was aborted"
        return "another one failed" if any(t.communicator.failure for t in self._busy()) else None

    def _await_oldest(self) -> None:
        (ended, peer), shown = self._queued.popleft(), self.watch.waiting_for
        if not ended.done:
            self.watch.waiting_for = peer
            ended.synchronize()
            self.watch.waiting_for = shown

    def _busy(self) -> list[Team]:
        return [team for team in self.teams if team.communicator.is_busy]

    def _raise_failure(self, teams: Sequence[Team]) -> None:
        if failed := [team for team in teams if team.communicator.failure]:
            self.watch.check()
            for notes in (notes for team in failed for notes in team.notes.values()):
                if notes.cut.wait(POLL_SECONDS):  # NCCL may see a death first
                    raise notes.lost()
            reasons = (f"the NCCL {t.title} failed: {t.communicator.failure}" for t in failed)
            has_worked = any(team.communicator.transfers for team in failed)
            # New workers try NCCL again, and take another link if it stays broken.
            raise (WorkerLostError if has_worked else ClusterError)("; ".join(reasons))


class Team:
    """The workers of one communicator, which forms on first use and again after a failure.

    Their hosts meet once in an attempt, to agree that nothing is left of the last one.
    """

    def __init__(
        self,
        title: str,
        traffic: Traffic,
        members: Sequence[int],
        notes: Mapping[int, Notes],
        rehearsal: Callable[[], Sequence[Transfer]],
    ) -> None:
        self.title, self.notes, self.rank = title, notes, members.index(traffic.index)
        self._traffic, self._rehearsal, self._attempt = traffic, rehearsal, -1
        self._before = members[self.rank - 1]
        self.communicator = self._new_communicator()
        self.communicator.fail("it has not formed")
        traffic.teams.append(self)

    def enter(self, attempt: int) -> None:
        """Get ready for transfers."""
        self._traffic.gpu.activate()
        self._traffic.begin(attempt)
        if attempt != self._attempt:
            self._meet(attempt)
        self.communicator.is_busy = True
        self._traffic.require_working()

    def queue(self, *transfer: Any) -> None:
        self._traffic.queue(self.communicator, transfer, self._before)

    def disband(self) -> None:
        """Give NCCL's memory back, once every member has finished its transfers and called this."""
        self._swap(self._attempt, 2)
        self.communicator.fail("it is not in use")

    def _meet(self, attempt: int) -> None:
        # A small send can finish without its receive, so only equal counts show a clean state.
        ours = None if self.communicator.failure else self.communicator.transfers
        theirs = {note["transfers"] for note in self._swap(attempt, 0, transfers=ours)}
        if ours is None or theirs != {ours}:
            self._form(attempt)
        self._attempt = attempt

    def _form(self, attempt: int) -> None:
        traffic = self._traffic
        self.communicator.fail("a peer is out of step")
        # Forming waits for the device. Its time limit starts once every member's is idle.
        traffic.follow_computing()
        traffic.stream.synchronize()
        rehearsal, identity = self._rehearsal(), "" if self.rank else new_identity()
        identity += "".join(note["identity"] for note in self._swap(attempt, 1, identity=identity))
        self.communicator = self._new_communicator()
        self.communicator.form(len(self.notes) + 1, self.rank, identity, rehearsal)

    def _swap(self, attempt: int, turn: int, **fields: object) -> list[Note]:
        at, heard = [attempt, turn], []
        for notes in self.notes.values():
            notes.tell(at=at, **fields)
        for notes in self.notes.values():
            while (note := notes.wait())["at"] != at:
                pass  # it was left by an attempt that was aborted
            heard.append(note)
        return heard

    def _new_communicator(self) -> Communicator:
        return Communicator(self._traffic.gpu, self._traffic.stream, self._trouble)

    def _trouble(self) -> str | None:
        if any(notes.cut.is_set() for notes in self.notes.values()):
            return "a peer is gone"
        return self._traffic.trouble() if self.communicator.is_busy else None
