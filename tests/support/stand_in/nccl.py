"""NCCL's point-to-point calls over local sockets, at their least forgiving.

Transfers have no tags, each holds its stream until the peer's matching one runs, and a dead peer
leaves the stream stuck until the communicator is aborted.
"""

import contextlib
import os
import socket
import struct
import threading
import time

from support.stand_in import machine

available = True
NCCL_UINT8 = 1
_PATIENCE = 30  # seconds for all ranks to arrive


class NcclError(RuntimeError):
    pass


def get_unique_id():
    return os.urandom(128)


def _dial(address):
    deadline = time.monotonic() + _PATIENCE
    while True:
        line = socket.socket(socket.AF_UNIX)
        if not line.connect_ex(address):
            return line
        line.close()
        if time.monotonic() > deadline:
            raise NcclError("NCCL_ERROR_SYSTEM_ERROR: a rank never arrived")
        time.sleep(0.005)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        bus = machine.deviceGetPCIBusId(machine.getDevice())
        card = f"{os.getenv('NCCL_HOSTID', ''):>16} {bus}".encode()
        self._aborted, self._error = threading.Event(), None
        self._outgoing, self._incoming, cards = {}, {}, {card}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{commId[:16].hex()}-{rank}")
            listener.listen()
            listener.settimeout(_PATIENCE)
            for peer in set(range(ndev)) - {rank}:
                self._outgoing[peer] = _dial(f"\0{commId[:16].hex()}-{peer}")
                self._outgoing[peer].sendall(bytes([rank]) + card)
            for _ in range(ndev - 1):
                line, _ = listener.accept()
                greeting = line.recv(1 + len(card), socket.MSG_WAITALL)
                self._incoming[greeting[0]] = line
                cards.add(greeting[1:])
        if len(cards) < ndev:
            self.abort()
            raise NcclError("NCCL_ERROR_INVALID_USAGE: two ranks are on one GPU")

    def send(self, sendbuf, count, datatype, peer, stream):
        def transfer():
            line = self._outgoing[peer]
            (wanted,) = struct.unpack("q", line.recv(8, socket.MSG_WAITALL))
            if wanted != count:
                self._error = NcclError("NCCL_ERROR_INVALID_USAGE: the sizes differ")
                raise EOFError
            line.sendall(machine.bytes_at(sendbuf, count))

        self._queue(transfer, sendbuf, datatype, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        def transfer():
            line = self._incoming[peer]
            line.sendall(struct.pack("q", count))
            if line.recv_into(machine.bytes_at(recvbuf, count), 0, socket.MSG_WAITALL) < count:
                raise EOFError

        self._queue(transfer, recvbuf, datatype, stream)

    def _queue(self, transfer, address, datatype, stream):
        assert datatype == NCCL_UINT8
        if self._aborted.is_set():
            raise NcclError("NCCL_ERROR_INVALID_ARGUMENT: the communicator is gone")

        def work():
            try:
                transfer()
            except (OSError, EOFError, struct.error):
                self._aborted.wait()

        stream = machine.stream_at(stream)
        stream._queue(work, [address])
        threading.Thread(target=stream._run, args=[stream._queued], daemon=True).start()

    def check_async_error(self):
        if self._error:
            raise self._error

    def abort(self):
        self._aborted.set()
        for line in (*self._outgoing.values(), *self._incoming.values()):
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            line.close()
