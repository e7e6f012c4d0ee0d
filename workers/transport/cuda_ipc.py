"""Links between processes that share a card. The data never leaves it, and neither host waits.

A message lies in a slot of the sender's memory, which the receiver maps. Each slot has one event
that both ends wait for before they touch it and record afterwards, which orders their streams.
"""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distrt.errors import ClusterError
from distrt.ir.types import Array
from distrt.kernels.cuda.device import Gpu
from distrt.kernels.cuda.transfers import capacity_for, densely, gather, scatter
from distrt.workers.transport.link import Tag
from distrt.workers.transport.notes import Note, Notes
from distrt.workers.watch import Watch

_SMALLEST_SLOT = 2**21  # CUDA shares whole blocks of this size


@contextmanager
def _turn(gpu: Gpu, event: int) -> Iterator[None]:
    gpu.activate()
    gpu.runtime.streamWaitEvent(gpu.compute.ptr, event)
    yield
    gpu.runtime.eventRecord(event, gpu.compute.ptr)


class OwnSlot:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self._gpu, self.size = gpu, max(_SMALLEST_SLOT, capacity_for(nbytes))
        self._memory = gpu.reserve(self.size)
        self._event = gpu.cupy.cuda.Event(disable_timing=True, interprocess=True)
        self.handles: list[str] = [
            gpu.runtime.ipcGetMemHandle(self._memory.ptr).hex(),
            gpu.runtime.ipcGetEventHandle(self._event.ptr).hex(),
        ]

    def write(self, arrays: Sequence[Array]) -> None:
        with _turn(self._gpu, self._event.ptr):
            gather(self._gpu, densely(self._gpu, arrays), self._memory.ptr, range(self.size))


class PeerSlot:
    def __init__(self, gpu: Gpu, handles: Sequence[str]) -> None:
        gpu.activate()
        memory, event = map(bytes.fromhex, handles)
        self._gpu = gpu
        self._address: int = gpu.runtime.ipcOpenMemHandle(memory)
        self._event: int = gpu.runtime.ipcOpenEventHandle(event)

    def read(self, into: Sequence[Array]) -> None:
        with _turn(self._gpu, self._event):
            scatter(self._gpu, into, self._address, range(_size(into)))

    def close(self) -> None:
        self._gpu.activate()
        self._gpu.compute.synchronize()
        self._gpu.runtime.eventDestroy(self._event)
        self._gpu.runtime.ipcCloseMemHandle(self._address)


class CudaIpcLink:
    """There are as many slots as messages have ever been in flight together."""

    name = "CUDA IPC"
    rendezvous = sends_in_background = False
    shared_bytes = 0

    def __init__(self, peer: int, watch: Watch, gpu: Gpu, connection: socket.socket) -> None:
        self._peer, self._gpu, self._notes = peer, gpu, Notes(peer, watch, connection)
        self._ours: list[OwnSlot] = []
        self._free: set[int] = set()
        self._theirs: dict[int, PeerSlot] = {}
        self._arrived: dict[Tag, Note] = {}

    def reserve(self, nbytes: int) -> None:
        """Slots are made by the first step that needs them."""

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        for note in self._notes.arrived():
            self._file(note)
        size = _size(arrays)
        fitting = [number for number in self._free if self._ours[number].size >= size]
        number = min(fitting, key=lambda one: self._ours[one].size, default=len(self._ours))
        if not fitting:
            self._ours.append(OwnSlot(self._gpu, size))
        self._ours[number].write(arrays)
        self._free.discard(number)
        self._notes.tell(tag=tag, slot=number, size=size, handles=self._ours[number].handles)

    def receive(self, tag: Tag, into: Sequence[Array]) -> None:
        while tag not in self._arrived:
            self._file(self._notes.wait())
        note = self._arrived.pop(tag)
        if note["size"] != _size(into):
            raise ClusterError(
                f"expected {_size(into)} bytes from worker {self._peer}, got {note['size']}"
            )
        if note["slot"] not in self._theirs:
            self._theirs[note["slot"]] = PeerSlot(self._gpu, note["handles"])
        self._theirs[note["slot"]].read(into)
        self._notes.tell(free=note["slot"])
        for stale in [other for other in self._arrived if other.attempt < tag.attempt]:
            self._notes.tell(free=self._arrived.pop(stale)["slot"])

    def close(self) -> None:
        while self._theirs:
            self._theirs.popitem()[1].close()
        self._notes.close()

    def _file(self, note: Note) -> None:
        if "free" in note:
            self._free.add(note["free"])
        else:
            self._arrived[Tag(*note["tag"])] = note


def _size(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)
