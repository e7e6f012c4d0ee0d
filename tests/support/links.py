"""What every link must do. A suite for one kind subclasses `LinkContract` and defines `ends`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from distrt.errors import WorkerLostError
from distrt.ir.strides import View
from distrt.ir.types import BFLOAT16
from distrt.workers.transport.link import Tag
from distrt.workers.transport.mesh import Listener
from distrt.workers.watch import AbortedError

ARRAY = np.arange(5.0)
SECRET = b"s" * 32


@dataclass
class End:
    """A link, with the watch and the backend of its worker."""

    link: object
    watch: object
    backend: object

    def empty(self, like):
        buffer = self.backend.allocate(like.nbytes)
        return self.backend.window(buffer, 0, like.dtype, View.dense(like.shape))

    def put(self, array):
        target = self.empty(array)
        self.backend.upload(target, array)
        return target

    def send(self, tag, *arrays):
        self.link.send(Tag(*tag), [self.put(array) for array in arrays])

    def receive(self, tag, *likes):
        into = [self.empty(like) for like in likes]
        self.link.receive(Tag(*tag), into)
        return [self.backend.download(array) for array in into]


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(one) for one in functions]]


def pair(workers, name):
    ends = [workers[0][1], workers[1][0]]
    assert max((end.link.name for end in ends), key=len) == name
    return ends


def doorways(*nodes):
    return [Listener(node, "127.0.0.1", len(set(nodes)) > 1) for node in nodes]


def connect(doors, watches, *make_link):
    addresses = [door.address for door in doors]
    calls = zip(doors, watches, strict=True)
    return together(
        *(
            partial(d.connect, i, addresses, SECRET, w, 20, *make_link)
            for i, (d, w) in enumerate(calls)
        )
    )


def pass_one(sender, receiver, attempt, array=ARRAY):
    """A whole attempt of one message."""
    sender.watch.attempt = receiver.watch.attempt = attempt
    _, ((got,), _) = together(
        lambda: (sender.send((attempt, 0), array), sender.backend.finish()),
        lambda: (receiver.receive((attempt, 0), array), receiver.backend.finish()),
    )
    np.testing.assert_array_equal(got, array)


def skip_if_rendezvous(end):
    if end.link.rendezvous:
        pytest.skip("both ends of this link keep one order")


class LinkContract:
    def test_arrays_of_every_kind_arrive_whole(self, ends):
        arrays = [
            np.arange(24.0).reshape(2, 3, 4),
            np.array([True, False, True]),
            np.zeros((0, 5), np.float32),
            np.array(7),
            np.array([1.5, np.inf, -2], BFLOAT16),
            np.arange(1 << 20, dtype=np.int32),
        ]
        for sender, receiver in (ends, ends[::-1]):
            _, got = together(
                lambda end=sender: end.send((0, 0), *arrays),
                lambda end=receiver: end.receive((0, 0), *arrays),
            )
            for actual, expected in zip(got, arrays, strict=True):
                np.testing.assert_array_equal(actual, expected, strict=True)

    def test_a_strided_array_may_be_overwritten_once_it_is_sent(self, ends):
        sender, receiver = ends
        array = np.arange(12.0).reshape(3, 4)

        def send():
            source = sender.put(array)
            sender.link.send(Tag(0, 0), [source.T])
            sender.backend.clear(source)

        _, (got,) = together(send, lambda: receiver.receive((0, 0), array.T))
        np.testing.assert_array_equal(got, array.T)

    def test_a_slow_receiver_and_full_buffers_lose_nothing(self, ends):
        sender, receiver = ends
        sender.link.reserve(256)
        messages = [np.full(1 + 37 * number % 900, number) for number in range(600)]

        def receive():
            return [receiver.receive((0, n), like)[0] for n, like in enumerate(messages)]

        _, got = together(lambda: [sender.send((0, n), m) for n, m in enumerate(messages)], receive)
        assert all(map(np.array_equal, got, messages))

    def test_a_link_says_what_it_shares_and_whether_it_sends_in_the_background(self, ends):
        for sender, receiver in (ends, ends[::-1]):
            sender.link.reserve(4096)
            together(
                lambda end=sender: (end.send((0, 0), np.ones(3)), end.backend.finish()),
                lambda end=receiver: end.receive((0, 0), np.ones(3)),
            )
            assert sender.link.shared_bytes == 4096 * ("shared memory" in sender.link.name)
            assert sender.link.sends_in_background == ("tcp" in sender.link.name)

    def test_both_ends_may_send_before_either_receives(self, ends):
        skip_if_rendezvous(ends[0])
        large = np.arange(1 << 21)
        for number, end in enumerate(ends):
            end.send((0, 0), large + number)
        for number, end in enumerate(ends[::-1]):
            np.testing.assert_array_equal(end.receive((0, 0), large)[0], large + number)

    def test_messages_are_matched_by_tag_and_stale_ones_are_ignored(self, ends):
        sender, receiver = ends
        skip_if_rendezvous(sender)
        for tag in [(0, 1), (2, 0), (1, 2), (1, 0), (0, 0), (1, 1)]:
            sender.send(tag, np.array(tag))
        for tag in [(1, 0), (1, 1), (1, 2), (2, 0)]:
            assert tuple(receiver.receive(tag, np.array(tag))[0]) == tag

    def test_an_abort_ends_a_wait_and_the_link_still_works(self, ends):
        sender, receiver = ends

        def wait():
            with pytest.raises(AbortedError):
                receiver.receive((0, 0), np.zeros(3))

        together(wait, lambda: [end.watch.abort(0) for end in ends])
        sender.watch.attempt = receiver.watch.attempt = 1
        _, (got,) = together(
            lambda: sender.send((1, 0), np.ones(3)), lambda: receiver.receive((1, 0), np.ones(3))
        )
        assert got.tolist() == [1, 1, 1]

    def test_a_peer_that_is_gone_ends_a_wait(self, ends):
        ends[0].link.close()
        for _ in range(2):
            with pytest.raises(WorkerLostError, match="worker 0"):
                ends[1].receive((0, 0), np.zeros(3))


class NcclContract(LinkContract):
    def stuck(self, ends, cure, error):
        """Worker 1 waits on its device for a message that is never sent, until `cure`."""
        sender, receiver = ends
        pass_one(receiver, sender, 0)
        threading.Timer(0.2, cure).start()
        with pytest.raises(error):  # noqa: PT012 (a real device fails in the second call)
            receiver.receive((0, 1), ARRAY)
            receiver.backend.finish()

    def test_the_watchdog_frees_a_device_whose_peer_has_died(self, ends):
        self.stuck(ends, ends[0].link.close, WorkerLostError)

    def test_an_abort_frees_the_device_and_the_next_attempt_works(self, ends):
        self.stuck(ends, lambda: [end.watch.abort(0) for end in ends], AbortedError)
        pass_one(*ends, 1)
        pass_one(*ends[::-1], 2)

    def test_a_message_of_an_attempt_that_failed_does_not_reach_the_next(self, ends):
        sender, receiver = ends
        together(
            lambda: [sender.send((0, number), -ARRAY) for number in range(2)],
            lambda: (receiver.receive((0, 0), ARRAY), receiver.backend.finish()),
        )
        pass_one(sender, receiver, 1)  # before news of the abort has reached either

    def test_attempts_that_succeed_share_a_communicator(self, ends):
        used = set()
        for attempt in range(3):
            pass_one(*ends, attempt)
            used.add(ends[0].link.team.communicator)
        assert len(used) == 1
