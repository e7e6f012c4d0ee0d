"""Links within a node: data in shared memory, and short notices over a Unix socket.

The memory is a memfd, which has no name, so nothing is left behind however a worker ends. The
socket is what wakes a waiting worker when its peer dies.
"""

import bisect
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from functools import partial

from distrt.ir.types import Array
from distrt.kernels.backend import ALIGNMENT, aligned
from distrt.workers.transport.link import HostLink, Message, Tag, message_bytes, pack
from distrt.workers.watch import POLL_SECONDS, Watch

_NOTICE = struct.Struct("<Bqqqqq")  # kind, attempt, message, position, bytes, a released position
_DESCRIPTOR = struct.Struct("i")
_EXTRA_BYTES = socket.CMSG_LEN(_DESCRIPTOR.size)
_SMALL_BYTES = 1 << 15  # the release of a message this small waits for the next notice
_SEGMENT, _DATA, _RELEASE = range(3)
_SPIN_SECONDS = 3e-4  # waking from sleep takes longer than a small stage does


def is_available() -> bool:
    return hasattr(os, "memfd_create")


def _map(descriptor: int, size: int) -> memoryview:
    try:
        return memoryview(mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    finally:
        os.close(descriptor)


class ShmLink(HostLink):
    """Each end writes to a segment of its own, and moves to a larger one when that is full.

    Positions count on from one segment to the next, so that a late release is recognised.
    """

    name = "shared memory"

    def __init__(self, peer: int, watch: Watch, connection: socket.socket) -> None:
        super().__init__(peer, watch)
        connection.setblocking(False)
        self._connection = connection
        self._incoming = select.poll()
        self._incoming.register(connection, select.POLLIN)
        self._ours = self._theirs = memoryview(bytearray())
        self._our_base = self._their_base = 0
        self._in_use: list[tuple[int, int]] = []  # sorted starts and ends within `_ours`
        self._released = -1  # a position that the peer has not been told of

    @property
    def shared_bytes(self) -> int:
        return len(self._ours)

    def reserve(self, nbytes: int) -> None:
        if nbytes <= len(self._ours):
            return
        descriptor = os.memfd_create("distrt")
        os.ftruncate(descriptor, nbytes)
        base, ours = self._our_base + len(self._ours), _map(os.dup(descriptor), nbytes)
        try:
            self._notify(_SEGMENT, Tag(0, 0), base, nbytes, descriptor)
        finally:
            os.close(descriptor)
        self._our_base, self._ours, self._in_use = base, ours, []

    def send(self, tag: Tag, arrays: Sequence[Array]) -> None:
        size = message_bytes(arrays)
        start = self._claim(size)
        pack(arrays, self._ours[start : start + size])
        self._announce(tag, start, size)

    def close(self) -> None:
        self._connection.close()

    def _claim(self, size: int) -> int:
        """Where in `_ours` to write a message."""
        room = aligned(size) or ALIGNMENT
        if (start := self._gap(room)) is None:
            self._drain()
            if (start := self._gap(room)) is None:
                self.reserve(max(2 * len(self._ours), room))
                start = 0
        bisect.insort(self._in_use, (start, start + room))
        return start

    def _announce(self, tag: Tag, start: int, size: int) -> None:
        self._notify(_DATA, tag, self._our_base + start, size)

    def _gap(self, room: int) -> int | None:
        start = 0
        for block_start, block_end in self._in_use:
            if block_start - start >= room:
                break
            start = block_end
        return start if start + room <= len(self._ours) else None

    def _release(self, position: int, size: int) -> None:
        if self._released >= 0:
            self._notify(_RELEASE, Tag(0, 0), 0, 0)
        self._released = position
        if size > _SMALL_BYTES:
            self._notify(_RELEASE, Tag(0, 0), 0, 0)

    def _wait(self) -> None:
        deadline = time.perf_counter() + _SPIN_SECONDS
        while not self._incoming.poll(0):
            if time.perf_counter() > deadline:
                self._incoming.poll(POLL_SECONDS * 1e3)
                break
            os.sched_yield()
        self._read_notice()

    def _drain(self) -> None:
        while self._incoming.poll(0):
            self._read_notice()

    def _read_notice(self) -> None:
        try:
            notice, extras, _, _ = self._connection.recvmsg(_NOTICE.size, _EXTRA_BYTES)
        except BlockingIOError:
            return
        except OSError:
            raise self._lost() from None
        if not notice:
            raise self._lost()
        kind, attempt, message, position, size, released = _NOTICE.unpack(notice)
        if kind == _SEGMENT:
            self._their_base, self._theirs = (
                position,
                _map(_DESCRIPTOR.unpack(extras[0][2])[0], size),
            )
        elif kind == _DATA:
            start, release = position - self._their_base, partial(self._release, position, size)
            self._arrived[Tag(attempt, message)] = Message(
                self._theirs[start : start + size], release
            )
        if released >= self._our_base:
            del self._in_use[bisect.bisect(self._in_use, (released - self._our_base, 0))]

    def _notify(self, kind: int, tag: Tag, position: int, size: int, *descriptors: int) -> None:
        notice, self._released = _NOTICE.pack(kind, *tag, position, size, self._released), -1
        while True:
            try:
                if descriptors:
                    socket.send_fds(self._connection, [notice], descriptors)
                else:
                    self._connection.send(notice)
                return
            except BlockingIOError:
                if kind == _RELEASE:
                    return  # the peer may be idle; at worst it moves to a new segment sooner
                self._watch.check()
                self._drain()  # the peer may be stuck on a notice of its own
                poller = select.poll()
                poller.register(self._connection, select.POLLIN | select.POLLOUT)
                poller.poll(POLL_SECONDS * 1e3)
            except OSError:
                raise self._lost() from None
