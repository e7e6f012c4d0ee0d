import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from distrt.workers.transport import shm
from distrt.workers.transport.channel import channel_over

pytestmark = pytest.mark.skipif(not shm.is_available(), reason="needs memfd")

LARGE = bytes(range(256)) * (1 << 15)


@pytest.fixture
def ends():
    sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ThreadPoolExecutor(2) as pool:
        sender, receiver = pool.map(channel_over, sockets)
    with contextlib.closing(sender), contextlib.closing(receiver):
        yield sender, receiver


def test_the_room_for_one_large_message_is_given_back(ends):
    sender, receiver = ends
    messages = list(enumerate([LARGE, *range(40)]))
    for message in messages:  # all are in flight while the segment changes
        sender.put(*message)
    assert receiver.take() == messages
    for message in messages[1:]:
        sender.put(*message)
        assert receiver.take() == [message]
    assert sender.shared_bytes == len(receiver._theirs) < len(LARGE) / 8


def test_a_size_that_keeps_coming_keeps_its_room(ends):
    (sender, receiver), segments = ends, set()
    for message in enumerate([LARGE, *range(7)] * 6):
        sender.put(*message)
        assert receiver.take() == [message]
        segments.add(sender._our_base)
    assert len(segments) <= 2
