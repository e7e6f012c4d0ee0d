"""Links between GPUs, by NCCL's sends and receives on a stream of their own.

NCCL has no tags, and a transfer holds its stream until the peer's matching one runs. Plans
therefore give all workers one order, which events keep on the device too, and a watchdog aborts
whatever can no longer be matched.
Each pair has its own communicator, so that it can be formed again without the other workers.
"""

from __future__ import annotations

import collections
import importlib
import os
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

from distrt.errors import ClusterError
from distrt.ir.types import Array
from distrt.kernels.cuda.backend import CudaBackend
from distrt.kernels.cuda.device import Gpu
from distrt.kernels.cuda.transfers import densely, gather, scatter
from distrt.workers.transport.link import Tag
from distrt.workers.transport.notes import Notes
from distrt.workers.watch import POLL_SECONDS, Watch

PIECE_BYTES = 2**24
_PIECES_IN_FLIGHT = 2  # in each direction
_CALL_SECONDS = 1.0  # a call to NCCL that lasts longer is stuck behind a transfer


def load_nccl() -> Any:
    """CuPy's bindings, whose `available` says whether NVIDIA's library is there too."""
    with warnings.catch_warnings(action="ignore"):  # the plan says that it is missing
        return importlib.import_module("cupy.cuda.nccl")


def use_interface_of(host: str) -> None:
    """Left alone, NCCL listens on an interface of its own choice, and never on loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == host for one in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # "=" asks for the exact name


def new_identity() -> str:
    """What both ranks need to find each other, or "" if NCCL has no network to do that on."""
    nccl = load_nccl()
    try:
        identity: bytes = nccl.get_unique_id()
    except nccl.NcclError:
        return ""
    return identity.hex()


class Communicator:
    """Two ranks. It forms on another thread, since that cannot be interrupted."""

    def __init__(self, gpu: Gpu, rank: int, identity: str) -> None:
        gpu.activate()
        self._gpu, self._rank, self._nccl = gpu, rank, load_nccl()
        self._handle: Any = None
        self._lock = threading.Lock()
        self.stream = gpu.cupy.cuda.Stream(non_blocking=True)
        self.transfers = 0
        self.failure: str | None = None
        self._forming = threading.Thread(target=self._form, args=[identity], daemon=True)
        self._forming.start()

    def is_forming(self) -> bool:
        """Waits for up to `POLL_SECONDS`."""
        self._forming.join(POLL_SECONDS)
        return self._forming.is_alive() and not self.failure

    def queue(self, method: str, address: int, nbytes: int) -> None:
        """`method` is "send" or "recv". After a failure this does nothing."""
        arguments = address, nbytes, self._nccl.NCCL_UINT8, 1 - self._rank, self.stream.ptr
        self.transfers += 1
        self._use(lambda handle: getattr(handle, method)(*arguments))

    def look_for_errors(self) -> None:
        if not self._lock.locked():
            self._use(lambda handle: handle.check_async_error())

    def abort(self, reason: str) -> None:
        """End the transfers that are queued, leaving anything in their buffers."""
        self.failure = self.failure or reason
        is_locked = self._lock.acquire(timeout=_CALL_SECONDS)
        handle, self._handle = self._handle, None
        if is_locked:
            self._lock.release()
        if handle is not None:
            handle.abort()  # which frees the waiting kernels first, then selects the device

    def _use(self, call: Callable[[Any], object]) -> None:
        try:
            with self._lock:
                if self._handle is not None:
                    call(self._handle)
        except self._nccl.NcclError as error:
            self.abort(str(error))

    def _form(self, identity: str) -> None:
        if not identity:
            return self.abort("it found no network interface")
        try:
            buffer = self._gpu.reserve(1)
            self._handle = self._nccl.NcclCommunicator(2, bytes.fromhex(identity), self._rank)
            if self.failure:
                return self.abort(self.failure)
            # The first transfer in each direction blocks the host while NCCL connects.
            for method in ("recv", "send") if self._rank else ("send", "recv"):
                self.queue(method, buffer.ptr, 1)
            self.stream.synchronize()
        except Exception as error:
            self.abort(str(error))


class _Buffer:
    """The link's and the computing stream take turns at it, in the order that `event` keeps."""

    def __init__(self, gpu: Gpu) -> None:
        self.memory = gpu.reserve(PIECE_BYTES)
        self.event = gpu.cupy.cuda.Event(disable_timing=True)


class NcclLink:
    """The hosts meet once in an attempt, to agree that nothing is left of the last one."""

    name = "NCCL"
    rendezvous = True
    sends_in_background = False
    shared_bytes = 0

    def __init__(
        self,
        index: int,
        peer: int,
        watch: Watch,
        backend: CudaBackend,
        connection: socket.socket,
        communicator: Communicator,
    ) -> None:
        self._rank, self._peer, self._watch, self._gpu = int(index > peer), peer, watch, backend.gpu
        self._notes, self._communicator = Notes(peer, watch, connection), communicator
        self._buffers = {method: collections.deque[_Buffer]() for method in ("send", "recv")}
        self._last_transfer = backend.last_transfer
        self._attempt = -1
        self._is_busy = False  # whether transfers may be unfinished
        self._judging = threading.Lock()
        backend.background.add(self)
        threading.Thread(target=self._guard, name=f"distrt watchdog {peer}", daemon=True).start()

    def reserve(self, nbytes: int) -> None:
        """Messages go in pieces, through buffers of one size."""

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        compute, arrays = self._gpu.compute, densely(self._gpu, arrays)
        for buffer, piece in self._pieces("send", tag, arrays):
            compute.wait_event(buffer.event)
            gather(self._gpu, arrays, buffer.memory.ptr, piece)
            self._transfer("send", buffer, len(piece))

    def receive(self, tag: Tag, into: Sequence[Array]) -> None:
        compute = self._gpu.compute
        for buffer, piece in self._pieces("recv", tag, into):
            self._transfer("recv", buffer, len(piece))
            compute.wait_event(buffer.event)
            scatter(self._gpu, into, buffer.memory.ptr, piece)
        self._require_working()

    def finish(self) -> None:
        """An aborted transfer looks like a finished one to the device, but not to this."""
        if self._is_busy:
            self._communicator.stream.synchronize()
            with self._judging:
                self._is_busy = False
            self._require_working()

    def close(self) -> None:
        self._notes.close()  # which makes the watchdog abort

    def _pieces(
        self, method: str, tag: Tag, arrays: Sequence[Array]
    ) -> Iterator[tuple[_Buffer, range]]:
        if tag.attempt != self._attempt:
            self._meet(tag.attempt)
        self._is_busy = True
        self._require_working()
        self._gpu.activate()
        buffers, whole = self._buffers[method], range(sum(array.nbytes for array in arrays))
        for start in whole[::PIECE_BYTES]:
            if len(buffers) < _PIECES_IN_FLIGHT:
                buffers.appendleft(_Buffer(self._gpu))
            buffers.rotate(-1)
            yield buffers[-1], whole[start : start + PIECE_BYTES]

    def _transfer(self, method: str, buffer: _Buffer, nbytes: int) -> None:
        """It starts after all that was queued before it, since it spins on the card as it waits."""
        stream = self._communicator.stream
        self._gpu.compute.record(buffer.event)
        stream.wait_event(buffer.event)
        stream.wait_event(self._last_transfer)
        self._communicator.queue(method, buffer.memory.ptr, nbytes)
        stream.record(buffer.event)
        stream.record(self._last_transfer)

    def _meet(self, attempt: int) -> None:
        with self._judging:
            if self._is_busy:
                self._communicator.abort("its last attempt did not finish")
            self._is_busy = False
        # A small send can finish without its receive, so only equal counts show a clean state.
        ours = None if self._communicator.failure else self._communicator.transfers
        theirs = self._swap(attempt, 0, transfers=ours)["transfers"]
        if ours is None or ours != theirs:
            self._communicator.abort("the peer is out of step")
            identity = "" if self._rank else new_identity()
            identity = self._swap(attempt, 1, identity=identity)["identity"] or identity
            self._form(identity)
        self._attempt = attempt

    def _swap(self, attempt: int, turn: int, **fields: object) -> dict[str, Any]:
        self._notes.tell(at=[attempt, turn], **fields)
        while (note := self._notes.wait())["at"] != [attempt, turn]:
            pass  # it was left by an attempt that was aborted
        return note

    def _form(self, identity: str) -> None:
        self._communicator = communicator = Communicator(self._gpu, self._rank, identity)
        while communicator.is_forming():
            if self._notes.cut.is_set() or self._watch.is_aborted(self._watch.attempt):
                communicator.abort("it was given up while it formed")

    def _require_working(self) -> None:
        if failure := self._communicator.failure:
            self._watch.check()
            if self._notes.cut.is_set():
                raise self._notes.lost()
            raise ClusterError(f"the NCCL link to worker {self._peer} failed: {failure}")

    def _guard(self) -> None:
        while not self._notes.cut.wait(POLL_SECONDS):
            with self._judging:
                if self._is_busy and self._watch.is_aborted(self._attempt):
                    self._communicator.abort("the attempt was aborted")
                elif self._is_busy:
                    self._communicator.look_for_errors()
        self._communicator.abort("the peer is gone")
