"""Tagged messages over one TCP connection, with or without TLS."""

import contextlib
import socket
import struct
import threading
from collections.abc import Sequence
from queue import SimpleQueue

import numpy as np

from distrt.ir.types import Array
from distrt.workers.transport.link import Tag
from distrt.workers.transport.tls import TlsSocket

_HEADER = struct.Struct("<qqq")  # attempt, message, bytes
_JOINED_BYTES = 1 << 14  # copying this much costs less than handling its parts
_MOST_PARTS = 1024  # in one system call
_IDLE_SECONDS = 60  # firewalls forget a connection that stays silent for minutes


class Stream:
    """`send` never waits for the peer. One thread may send while another reads."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
        self.connection = connection
        self._backlog = SimpleQueue[Array | None]()
        self._queued = self._written = 0  # pieces of the backlog, each counted by one thread
        self._header = memoryview(bytearray(_HEADER.size))
        self._message: tuple[Tag, Array] | None = None  # whose header has been read
        self._unread, self._is_broken = self._header, False

    def send(self, tag: Tag, parts: Sequence[memoryview]) -> None:
        """A failure shows in `read`."""
        size = sum(map(len, parts))
        parts = [memoryview(_HEADER.pack(*tag, size)), *parts]
        if size < _JOINED_BYTES:
            parts = [memoryview(b"".join(parts))]
        try:
            if not isinstance(self.connection, TlsSocket):
                return self._write(parts)
            for chunk in self.connection.sealed(parts):
                self._write([memoryview(chunk)])
        except BaseException as error:
            cut(self.connection)  # or half a message would run into the next
            if not isinstance(error, OSError):
                raise

    def read(self, waits: bool) -> tuple[Tag, Array] | None:
        """The next message. Once this has given None, `poll` tells when there is more."""
        if self._is_broken:
            raise ConnectionResetError
        try:
            return self._read(socket.MSG_WAITALL if waits else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except BaseException:
            self._is_broken = True  # a signal may have come between a read and its count
            cut(self.connection)
            raise

    def close(self) -> None:
        """What has been sent still goes out, unless the connection is cut."""
        self._backlog.put(None)
        if self._written == self._queued:
            self._end()

    def _read(self, flags: int) -> tuple[Tag, Array]:
        while True:
            while self._unread:
                self._unread = self._unread[self._read_into(self._unread, flags) :]
            if message := self._message:
                self._message, self._unread = None, self._header
                return message
            attempt, number, size = _HEADER.unpack(self._header)
            data = np.empty(size, np.uint8)
            self._message, self._unread = (Tag(attempt, number), data), data.data

    def _read_into(self, target: memoryview, flags: int) -> int:
        if isinstance(self.connection, TlsSocket):
            count = self.connection.read_ahead_into(target, flags)
        else:
            count = self.connection.recv_into(target, 0, flags)
        if not count:
            raise ConnectionResetError
        return count

    def _write(self, parts: Sequence[memoryview]) -> None:
        """Only what the kernel has no room for is copied, and left to a thread."""
        sent, rest = 0, []
        if self._written == self._queued:
            with contextlib.suppress(BlockingIOError):
                some = parts[:_MOST_PARTS]
                sent = socket.socket.sendmsg(self.connection, some, (), socket.MSG_DONTWAIT)
        for part in parts:
            if sent < len(part):
                rest.append(part[max(sent, 0) :])
            sent -= len(part)
        if rest:
            if not self._queued:
                threading.Thread(target=self._keep_writing, name="distrt link", daemon=True).start()
            self._queued += 1
            self._backlog.put(np.concatenate(rest))  # on huge pages, and without the GIL

    def _keep_writing(self) -> None:
        while (data := self._backlog.get()) is not None:
            with contextlib.suppress(OSError):
                socket.socket.sendall(self.connection, data)
            del data  # it may be large, and the next may be long in coming
            self._written += 1
        self._end()

    def _end(self) -> None:
        cut(self.connection)
        self.connection.close()


def cut(connection: socket.socket) -> None:
    """Wakes the threads that would wait on for a peer that is stuck, or whose node is gone."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
