import dataclasses
import os
import select
from functools import partial

import numpy as np
import pytest

from distrt.errors import ClusterError, WorkerLostError
from distrt.workers.transport.channel import channel_over, wait_for_any
from distrt.workers.transport.link import Tag
from distrt.workers.transport.mesh import Listener
from distrt.workers.transport.notes import hear, tell
from distrt.workers.transport.tcp import TcpLink
from distrt.workers.watch import Watch
from support.certificates import Authority
from support.links import SECRET, connect, doorways, together


@pytest.fixture
def connections(tls):
    made = connect(doorways("a", "b"), [None, None], lambda peer, watch, connection: connection)
    with made[0][1] as first, made[1][0] as second:
        yield first, second


def door(monkeypatch, node, variables):
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return Listener(node, "127.0.0.1", True)


def complaints(doors, change=lambda address: address):
    """Of the worker that answers, and of the one that calls."""
    addresses = [change(one.address) for one in doors]

    def attempt(index):
        with pytest.raises(ClusterError) as caught:
            doors[index].connect(index, addresses, SECRET, Watch(), 20 if index else 0.5)
        return str(caught.value)

    return together(partial(attempt, 0), partial(attempt, 1))


@pytest.mark.parametrize(
    ("value", "is_on"), [("1", True), ("TRUE", True), ("0", False), ("yes", False), ("", False)]
)
def test_the_switch_is_read_as_ray_reads_it(tls, monkeypatch, value, is_on):
    listener = door(monkeypatch, "a", {"RAY_USE_TLS": value})
    listener.close()
    assert (listener.address.certificate is not None) == is_on


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("cause", ["has expired", "is not signed by the CA"])
def test_both_ends_name_what_is_wrong_with_a_certificate(
    tls, tmp_path, monkeypatch, culprit, cause
):
    bad = tls.issue(days=-1) if "expired" in cause else Authority(tmp_path).issue()
    variables = [tls.issue(), tls.issue()]
    variables[culprit] = bad | {"RAY_TLS_CA_CERT": tls.path}
    said = complaints([door(monkeypatch, *pair) for pair in zip("ab", variables, strict=True)])
    assert all(cause in one for one in said)
    assert "refused this end's certificate" in said[culprit]
    assert "the other end's certificate was refused" in said[1 - culprit]


@pytest.mark.parametrize("plain", [0, 1])
def test_one_end_without_tls_is_refused_by_both(tls, monkeypatch, plain):
    doors = [door(monkeypatch, "ab"[i], {"RAY_USE_TLS": str(int(i != plain))}) for i in range(2)]
    assert all(f"workers [{plain}] run without TLS" in one for one in complaints(doors))


def test_another_holder_of_a_valid_certificate_cannot_stand_in_for_a_worker(tls):
    said = complaints(doorways("a", "b"), partial(dataclasses.replace, certificate=bytes(32)))
    assert "another certificate than its node's" in said[1]


@pytest.mark.parametrize("name", ["RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"])
def test_a_file_that_is_not_named_or_missing_or_wrong_is_refused(tls, tmp_path, monkeypatch, name):
    for value, message in [
        ("", f"{name} is not"),
        (str(tmp_path / "gone"), f"{name}=.*gone for TLS: No such file"),
        (__file__, name),
    ]:
        with pytest.raises(ClusterError, match=message):
            door(monkeypatch, "a", {name: value})


def test_a_key_with_a_password_is_refused_and_none_is_asked_for(tls, monkeypatch):
    with pytest.raises(ClusterError, match="with no password"):
        door(monkeypatch, "a", tls.issue(password=b"word"))


def test_select_sees_exactly_the_notes_that_are_unread(connections):
    for sender, receiver in (connections, connections[::-1]):
        assert not select.select([receiver], [], [], 0.02)[0]
        for number in range(3):
            tell(sender, number=number)
        for number in range(3):
            assert select.select([receiver], [], [], 20)[0]
            assert hear(receiver) == {"number": number}
        assert not select.select([receiver], [], [], 0)[0]


def test_a_socket_has_no_way_round_the_encryption(connections):
    with pytest.raises(NotImplementedError):
        connections[0].send(b"secret")


def test_damaged_bytes_cut_the_link(connections):
    os.write(connections[0].fileno(), b"\x17\x03\x03\x00\x40" + bytes(64))
    with pytest.raises(WorkerLostError):
        TcpLink(0, Watch(), connections[1]).receive(Tag(0, 0), [np.zeros(1)])


def test_a_channel_holds_what_its_reader_is_not_ready_for(connections):
    sender, receiver = map(channel_over, connections)
    messages, taken = list(enumerate([1, bytes(range(256)) * 40_000, 2, 3])), []
    for message in messages:
        sender.put(*message)
    while len(taken) < len(messages):
        wait_for_any([receiver], None)
        taken += receiver.take()
    assert taken == messages
    sender.close()
    wait_for_any([receiver], None)
    with pytest.raises(WorkerLostError):
        receiver.take()
