"""Short notes between two workers whose arrays travel some other way."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from distrt.errors import WorkerLostError
from distrt.workers.transport.tcp import read_exactly
from distrt.workers.watch import POLL_SECONDS, Watch

Note: TypeAlias = dict[str, Any]

_NOTE_BYTES = 1024


def tell(connection: socket.socket, **fields: object) -> None:
    data = json.dumps(fields).encode()
    assert len(data) <= _NOTE_BYTES
    connection.sendall(data.ljust(_NOTE_BYTES))


def hear(connection: socket.socket) -> Note:
    data = bytearray(_NOTE_BYTES)
    read_exactly(connection, memoryview(data))
    note: Note = json.loads(data)
    return note


def swap(connection: socket.socket, **fields: object) -> Note:
    tell(connection, **fields)
    return hear(connection)


class Notes:
    """A thread keeps reading, so the peer never waits to write, and its death is seen at once."""

    def __init__(self, peer: int, watch: Watch, connection: socket.socket) -> None:
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peer, self._watch, self._connection = peer, watch, connection
        self._inbox: SimpleQueue[Note] = SimpleQueue()
        self.cut = threading.Event()
        threading.Thread(target=self._keep_reading, name=f"distrt link {peer}", daemon=True).start()

    def tell(self, **fields: object) -> None:
        try:
            tell(self._connection, **fields)
        except OSError:
            raise self.lost() from None

    def arrived(self) -> Iterator[Note]:
        while not self._inbox.empty():
            yield self._inbox.get()

    def wait(self) -> Note:
        while True:
            self._watch.check()
            if self.cut.is_set() and self._inbox.empty():
                raise self.lost()
            with contextlib.suppress(Empty):
                return self._inbox.get(timeout=POLL_SECONDS)

    def lost(self) -> WorkerLostError:
        return WorkerLostError(f"the link to worker {self._peer} was cut")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _keep_reading(self) -> None:
        with self._connection, contextlib.suppress(OSError):
            try:
                while True:
                    self._inbox.put(hear(self._connection))
            finally:
                self.cut.set()
