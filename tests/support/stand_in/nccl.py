"""NCCL over local sockets, at its least forgiving. A device's number stands for a process.

Transfers have no tags, each holds its stream until the peers' matching ones run, and a dead peer
leaves the stream stuck until the communicator is aborted. Only between hosts is there an error too.
The host blocks inside a call that takes a new route, until the peers make theirs. An abort waits
for every transfer on the device. What NCCL forbids, or may hang on, is a `RaceError`.
"""

import contextlib
import os
import socket
import struct
import threading
import time

import numpy as np

from distrt.ir.types import BFLOAT16
from support.stand_in import machine
from support.stand_in.machine import STATE

available = True
NCCL_SUM = 0
NCCL_UINT8, NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = 1, 6, 7, 8, 9
NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = 2, 3, 4, 5
_DTYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", BFLOAT16]
_PATIENCE = 30  # seconds that the host stays inside a call
_QUEUE_DEPTH = 64  # transfers
_SMALL_BYTES = 2**16  # a smaller collective may take another algorithm
_HEADER = struct.Struct("16sqq")


class NcclError(RuntimeError):
    pass


def _forbid(is_broken, rule):
    if is_broken:
        STATE.faults.append(rule)  # since the thread may be one whose errors nobody sees
        raise machine.RaceError(rule)


def _listen():
    is_chosen = os.getenv("NCCL_SOCKET_IFNAME") == "=lo"
    _forbid(not is_chosen, "NCCL would listen on an interface that the tests' cluster does not use")


def get_unique_id():
    _listen()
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


def _read(line, size):
    data = line.recv(size, socket.MSG_WAITALL)
    if len(data) < size:
        raise EOFError
    return data


def _array(address, count, datatype):
    dtype = np.dtype(_DTYPES[datatype])
    return machine.bytes_at(address, count * dtype.itemsize).view(dtype)


def _total(terms):
    with np.errstate(all="ignore"):
        return sum(terms[1:], terms[0])


def _require_apart_or_in_place(part, whole, rank):
    is_in_place = part.ctypes.data == whole.ctypes.data + rank * part.nbytes
    _forbid(np.shares_memory(part, whole) and not is_in_place, "the buffers overlap out of place")


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        _listen()
        self._rank, self._size, self._device = rank, ndev, machine.getDevice()
        self._queued = STATE.transfers.setdefault(self._device, [])  # of all its communicators
        self._aborted, self._error, self._inside = threading.Event(), None, threading.Lock()
        self._peers, self._routes = [peer for peer in range(ndev) if peer != rank], set()
        # Of a pair's two lines, the hosts talk on the one that the lower rank dialled.
        self._hosts, self._devices = {}, {}
        card = f"{os.getenv('NCCL_HOSTID', 'host'):>16} {machine.deviceGetPCIBusId(self._device)}"
        cards, dialled = {card.encode()}, {}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{commId[:16].hex()}-{rank}")
            listener.listen()
            listener.settimeout(_PATIENCE)
            for peer in self._peers:
                dialled[peer] = _dial(f"\0{commId[:16].hex()}-{peer}")
                dialled[peer].sendall(bytes([rank]) + card.encode())
            for _ in self._peers:
                line, _ = listener.accept()
                peer, *theirs = _read(line, 1 + len(card))
                lines = (dialled[peer], line) if rank < peer else (line, dialled[peer])
                self._hosts[peer], self._devices[peer] = lines
                cards.add(bytes(theirs))
        self._spans_hosts = len({one.split()[0] for one in cards}) > 1
        if len(cards) < ndev:
            self.abort()
            raise NcclError("NCCL_ERROR_INVALID_USAGE: two ranks are on one GPU")
        STATE.communicators.append(self)

    def send(self, sendbuf, count, datatype, peer, stream):
        def transfer():
            self._match(f"from {self._rank}", count, datatype, [peer])
            self._devices[peer].sendall(_array(sendbuf, count, datatype).view(np.uint8))

        self._queue(transfer, ("to", peer), [peer], sendbuf, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        def transfer():
            self._match(f"from {peer}", count, datatype, [peer])
            target = _array(recvbuf, count, datatype)
            target[:] = np.frombuffer(_read(self._devices[peer], target.nbytes), target.dtype)

        self._queue(transfer, ("from", peer), [peer], recvbuf, stream)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == NCCL_SUM
        source, target = _array(sendbuf, count, datatype), _array(recvbuf, count, datatype)
        route = "tree" if source.nbytes < _SMALL_BYTES else "switch"
        self._collective("allReduce", route, source, target, _total, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        def share(terms):
            return _total(terms).reshape(self._size, recvcount)[self._rank]

        assert op == NCCL_SUM
        source = _array(sendbuf, recvcount * self._size, datatype)
        target = _array(recvbuf, recvcount, datatype)
        _require_apart_or_in_place(target, source, self._rank)
        route = "pairs" if source.nbytes < _SMALL_BYTES else "ring"
        self._collective("reduceScatter", route, source, target, share, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        source = _array(sendbuf, count, datatype)
        target = _array(recvbuf, count * self._size, datatype)
        _require_apart_or_in_place(source, target, self._rank)
        route = "pairs" if target.nbytes < _SMALL_BYTES else "ring"
        self._collective("allGather", route, source, target, np.concatenate, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        source, target = _array(sendbuff, count, datatype), _array(recvbuff, count, datatype)
        self._collective("broadcast", "ring", source, target, lambda terms: terms[root], stream)

    def check_async_error(self):
        with self._entered():
            if self._error:
                raise self._error

    def abort(self):
        with self._entered():
            self._aborted.set()
        for line in (*self._hosts.values(), *self._devices.values()):
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
        for _, ended in list(self._queued):
            ended.wait()
        for line in (*self._hosts.values(), *self._devices.values()):
            line.close()

    @contextlib.contextmanager
    def _entered(self):
        _forbid(self._aborted.is_set(), "a communicator was used after its abort")
        _forbid(not self._inside.acquire(blocking=False), "another thread is inside NCCL")
        try:
            yield
        finally:
            self._inside.release()

    def _collective(self, name, route, source, target, combine, stream):
        def transfer():
            self._match(name, source.nbytes, source.dtype.num, self._peers)
            terms = [source] * self._size
            for peer in self._peers:
                line, ours = self._devices[peer], source.view(np.uint8)
                if self._rank < peer:
                    line.sendall(ours)
                terms[peer] = np.frombuffer(_read(line, source.nbytes), source.dtype)
                if self._rank > peer:
                    line.sendall(ours)
            target[:] = combine(terms)

        self._queue(transfer, route, self._peers, source.ctypes.data, stream)

    def _match(self, name, count, datatype, peers):
        ours = _HEADER.pack(name.encode(), count, datatype)
        for peer in peers:
            self._devices[peer].sendall(ours)
        for peer in peers:
            theirs = _read(self._devices[peer], _HEADER.size)
            if theirs != ours:
                if theirs[:16] == ours[:16] and name == f"from {self._rank}":  # others only hang
                    self._error = NcclError("NCCL_ERROR_INVALID_USAGE: the sizes differ")
                raise EOFError

    def _connect(self, route, peers):
        try:
            for peer in peers:
                self._hosts[peer].settimeout(_PATIENCE)
                self._hosts[peer].sendall(b".")
            for peer in peers:
                _read(self._hosts[peer], 1)
        except (OSError, EOFError):
            time.sleep(_PATIENCE)
            raise NcclError("NCCL_ERROR_SYSTEM_ERROR: a rank never connected") from None
        self._routes.add(route)

    def _queue(self, transfer, route, peers, address, stream):
        def work():
            try:
                if not self._aborted.is_set():
                    transfer()
            except (OSError, EOFError):
                if self._spans_hosts:
                    self._error = self._error or NcclError("NCCL_ERROR_REMOTE_ERROR")
                self._aborted.wait()
            finally:
                self._queued.remove(entry)
                ended.set()

        entry = stream, ended = machine.stream_at(stream), threading.Event()
        with self._entered():
            machine.require_current(self._device)
            earlier = list(self._queued)
            _forbid(any(on is not stream for on, _ in earlier), "two transfers have no order")
            is_early = stream._seen < STATE.computed.get(self._device, 0)
            _forbid(is_early, "a transfer would spin beside the computing that comes before it")
            if route not in self._routes:
                self._connect(route, peers)
            _forbid(len(earlier) >= _QUEUE_DEPTH, "a full queue would hold the host inside NCCL")
            self._queued.append(entry)
            stream._queue(work, [address])
        threading.Thread(target=stream._run, args=[stream._queued], daemon=True).start()
