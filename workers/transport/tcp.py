"""Links between nodes: raw buffers, which travel while the worker computes."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue

import numpy as np

from distrt.ir.types import Array
from distrt.kernels.backend import ALIGNMENT, aligned
from distrt.workers.transport.inprocess import Mailbox, take_letter
from distrt.workers.transport.link import NOWHERE, SPIN_SECONDS, HostLink, Tag
from distrt.workers.transport.stream import Stream
from distrt.workers.transport.tls import TlsSocket
from distrt.workers.watch import POLL_SECONDS, Watch

_BUFFERED_BYTES = 1 << 16  # that any kernel takes in before the receiver reads
_PADDING = memoryview(bytes(ALIGNMENT))


def read_exactly(connection: socket.socket, target: memoryview) -> None:
    while target:
        count = connection.recv_into(target, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError
        target = target[count:]


class TcpLink(HostLink):
    """`connection` has proved the pipeline's secret already.

    The worker reads messages itself, which saves waking a thread, for as long as they are small
    enough to wait in the kernel. From the first larger one on, a thread reads ahead of it.
    """

    sends_in_background = True

    def __init__(self, peer: int, watch: Watch, connection: socket.socket) -> None:
        super().__init__(peer, watch)
        self.name = "tcp with TLS" if isinstance(connection, TlsSocket) else "tcp"
        self._stream, self._incoming = Stream(connection), select.poll()
        self._incoming.register(connection, select.POLLIN)
        self._inbox: Mailbox | None = None  # of that thread

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        parts = []
        for array in arrays:
            parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            parts.append(_PADDING[: aligned(array.nbytes) - array.nbytes])
        self._stream.send(tag, parts)

    def close(self) -> None:
        self._stream.close()

    def _wait(self) -> None:
        try:
            letter = take_letter(self._inbox) if self._inbox else self._read_soon()
        except OSError:
            raise self._lost() from None
        if letter:
            self._arrived[letter[0]] = letter[1], NOWHERE
            if not self._inbox and len(letter[1]) > _BUFFERED_BYTES:
                self._inbox = SimpleQueue()
                name = f"distrt link {self._peer}"
                threading.Thread(target=self._keep_reading, name=name, daemon=True).start()

    def _read_soon(self) -> tuple[Tag, Array] | None:
        if letter := self._stream.read(waits=False):
            return letter
        deadline = time.perf_counter() + SPIN_SECONDS
        while not self._incoming.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
        self._incoming.poll(POLL_SECONDS * 1e3)
        return self._stream.read(waits=False)

    def _keep_reading(self) -> None:
        assert self._inbox
        try:
            with contextlib.suppress(OSError):
                while True:
                    self._inbox.put(self._stream.read(waits=True))
        finally:
            self._inbox.put(None)
