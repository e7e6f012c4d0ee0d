"""Links between nodes: raw buffers, moved by two threads while the worker computes."""

import contextlib
import socket
import struct
import threading
from queue import SimpleQueue

import numpy as np

from distrt.workers.transport.inprocess import QueueLink
from distrt.workers.transport.link import Tag
from distrt.workers.watch import Watch

_HEADER = struct.Struct("<qqq")  # attempt, message, bytes


def read_exactly(connection: socket.socket, target: memoryview) -> None:
    while target:
        count = connection.recv_into(target, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError
        target = target[count:]


class TcpLink(QueueLink):
    """`connection` has proved the pipeline's secret already."""

    name = "tcp"
    sends_in_background = True

    def __init__(self, peer: int, watch: Watch, connection: socket.socket) -> None:
        super().__init__(peer, watch, SimpleQueue(), SimpleQueue())
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        for loop in (self._keep_sending, self._keep_receiving):
            threading.Thread(target=loop, name=f"distrt link {peer}", daemon=True).start()

    def _keep_sending(self) -> None:
        with self._connection, contextlib.suppress(OSError):  # the other thread reports it
            while (letter := self._outbox.get()) is not None:
                tag, data = letter
                self._connection.sendall(_HEADER.pack(*tag, data.size))
                self._connection.sendall(data)
            self._connection.shutdown(socket.SHUT_RDWR)

    def _keep_receiving(self) -> None:
        header = memoryview(bytearray(_HEADER.size))
        try:
            with contextlib.suppress(OSError):
                while True:
                    read_exactly(self._connection, header)
                    attempt, message, size = _HEADER.unpack(header)
                    data = np.empty(size, np.uint8)
                    read_exactly(self._connection, data.data)
                    self._inbox.put((Tag(attempt, message), data))
        finally:
            self._inbox.put(None)
