import os
import socket
from functools import partial

import numpy as np
import pytest

from distrt.errors import ClusterError
from distrt.kernels.cpu.backend import CpuBackend
from distrt.workers.transport import shm
from distrt.workers.transport.inprocess import connect_threads
from distrt.workers.transport.mesh import Doorway
from distrt.workers.watch import Watch
from support.links import End, LinkContract, together

SECRET = b"s" * 32


def doorways(*nodes):
    return [Doorway(node, "127.0.0.1", len(set(nodes)) > 1) for node in nodes]


def connect(doors, watches):
    addresses = [door.address for door in doors]
    calls = zip(doors, watches, strict=True)
    return together(
        *(partial(d.connect, i, addresses, SECRET, w, 20) for i, (d, w) in enumerate(calls))
    )


def ends_of(links, watches):
    return [End(links[i][1 - i], watches[i], CpuBackend()) for i in range(2)]


class TestHostLinks(LinkContract):
    @pytest.fixture(params=["queue", "shared memory", "tcp"])
    def ends(self, request):
        watches = [Watch(), Watch()]
        if request.param == "shared memory" and not shm.is_available():
            pytest.skip("this system has no memfd")
        if request.param == "queue":
            links = connect_threads(watches)
        else:
            links = connect(doorways("a", "b" if request.param == "tcp" else "a"), watches)
        ends = ends_of(links, watches)
        assert [end.link.name for end in ends] == [request.param] * 2
        yield ends
        for end in ends:
            end.link.close()


def test_one_node_without_memfd_uses_tcp(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    links = connect(doorways("a", "a"), [Watch(), Watch()])
    assert links[0][1].name == "tcp"
    links[0][1].close()
    links[1][0].close()


def test_strangers_neither_enter_nor_disturb():
    doors, watches = doorways("a", "b"), [Watch(), Watch()]
    address = doors[0].address.remote
    with socket.create_connection(address) as silent, socket.create_connection(address) as noisy:
        noisy.sendall(b"\x01\x00\x00\x00" + bytes(4096))
        socket.create_connection(address).close()
        first, second = ends_of(connect(doors, watches), watches)
        silent.sendall(b"late")
    second.send((0, 0), np.arange(3))
    assert first.receive((0, 0), np.arange(3))[0].tolist() == [0, 1, 2]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    first.link.close()
    second.link.close()


def test_a_wrong_secret_is_refused_at_both_ends():
    doors = doorways("a", "b")
    addresses = [door.address for door in doors]

    def attempt(index, secret, message):
        with pytest.raises(ClusterError, match=message):
            doors[index].connect(index, addresses, secret, Watch(), 1)

    together(
        partial(attempt, 0, SECRET, r"workers \[1\] did not connect"),
        partial(attempt, 1, b"other", "cannot reach worker 0"),
    )
