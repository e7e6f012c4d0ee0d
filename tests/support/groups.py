"""What every group must do. A suite for one kind subclasses `GroupContract` and defines `members`:
two or more `Member`s in rank order, of which the first is worker 0.
"""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from distrt.errors import WorkerLostError
from distrt.ir.types import BFLOAT16
from distrt.workers.transport.link import Tag
from distrt.workers.transport.nccl_group import NcclGroup
from distrt.workers.watch import AbortedError
from support.links import End, together

FLOATS = [np.float16, BFLOAT16, np.float32, np.float64]
# Each is the sizes of a call's arrays. Shares are even or not, empty, and across arrays.
LAYOUTS = [[12], [13], [1], [0], [], [0, 5, 0, 1, 17], [2] * 6, [30_000, 7, 20_000]]


@dataclass
class Member:
    """A group, with the watch, the backend and the links of its worker."""

    group: object
    watch: object
    backend: object
    links: list

    def start(self, method, tag, arrays):
        placed = list(map(End(None, self.watch, self.backend).put, arrays))
        name, *root = [method] if isinstance(method, str) else method
        getattr(self.group, name)(Tag(*tag), placed, *root)
        return placed

    def close(self):
        for link in self.links:
            link.close()

    def run(self, attempt, calls):
        """A whole attempt. Returns the arrays of each call, laid end to end."""
        self.watch.attempt = attempt
        placed = [self.start(method, (attempt, n), some) for n, (method, some) in enumerate(calls)]
        self.group.wait()
        results = [joined(map(self.backend.download, arrays)) for arrays in placed]
        self.backend.finish()
        return results


def nccl_member(index, members, ends):
    """From a worker's ends of its links, by peer."""
    links, (end, *_) = {peer: end.link for peer, end in ends.items()}, ends.values()
    return Member(NcclGroup(index, members, links), end.watch, end.backend, [*links.values()])


def joined(arrays):
    return np.concatenate(list(arrays) or [np.zeros(0)])


def numbers(rank, sizes, dtype):
    """Small and whole, so that their sums are exact in any order."""
    random = np.random.default_rng([rank, *sizes])
    return [random.integers(30, size=size).astype(dtype) for size in sizes]


def owners(size, count):
    return np.arange(size) // max(1, -(-size // count))


def run_all(members, attempt, calls_of):
    return together(*(partial(one.run, attempt, calls_of(n)) for n, one in enumerate(members)))


def results(members, method, dtype):
    """For each layout: what each member gave, and what each got."""
    given = [[numbers(rank, sizes, dtype) for sizes in LAYOUTS] for rank in range(len(members))]
    got = run_all(members, 0, lambda rank: [(method, arrays) for arrays in given[rank]])
    for number in range(len(LAYOUTS)):
        yield np.stack([joined(one[number]) for one in given]), [one[number] for one in got]


def sum_once(members, attempt):
    got = run_all(members, attempt, lambda rank: [("all_reduce", [np.full(5, 2.0**rank)])])
    assert [total.tolist() for (total,) in got] == [[2 ** len(members) - 1] * 5] * len(members)


class GroupContract:
    def test_all_reduce_gives_everyone_the_sum(self, members):
        for dtype in FLOATS:
            for given, got in results(members, "all_reduce", dtype):
                assert all(np.array_equal(one, given.astype(float).sum(0)) for one in got)

    def test_reduce_scatter_gives_each_the_sum_of_its_share(self, members):
        for dtype in FLOATS:
            for given, got in results(members, "reduce_scatter", dtype):
                total, owner = given.astype(float).sum(0), owners(len(got[0]), len(members))
                for rank, one in enumerate(got):
                    assert np.array_equal(one[owner == rank], total[owner == rank])

    def test_all_gather_gives_everyone_each_share_from_its_owner(self, members):
        for dtype in (BFLOAT16, np.float32, np.int64, np.bool_):
            for given, got in results(members, "all_gather", dtype):
                size = len(got[0])
                expected = given[owners(size, len(members)), np.arange(size)]
                assert all(np.array_equal(one, expected) for one in got)

    def test_broadcast_gives_everyone_the_arrays_of_the_first(self, members):
        for dtype in (np.float16, np.float64, np.int16, np.bool_):
            for given, got in results(members, "broadcast", dtype):
                assert all(np.array_equal(one, given[0]) for one in got)

    def test_broadcast_may_come_from_any_member(self, members):
        roots = range(len(members))
        got = run_all(
            members, 0, lambda rank: [(("broadcast", root), [np.full(3, rank)]) for root in roots]
        )
        assert [[one.tolist() for one in each] for each in got] == [
            [[root] * 3 for root in roots]
        ] * len(members)

    def test_a_sum_that_is_rounded_has_the_same_bits_everywhere(self, members):
        terms = np.random.default_rng(0).standard_normal((len(members), 1001), np.float32)
        got = run_all(members, 0, lambda rank: [("all_reduce", np.split(terms[rank], [400]))])
        assert len({total.tobytes() for (total,) in got}) == 1
        np.testing.assert_allclose(got[0][0], terms.sum(0, np.float64), atol=1e-5)

    def test_a_sum_of_nans_has_the_same_bits_everywhere(self, members):
        nans = [np.full(40, 0x7FC00001 + rank, np.uint32) for rank in range(len(members))]
        got = run_all(members, 0, lambda rank: [("all_reduce", [nans[rank].view(np.float32)])])
        assert len({total.tobytes() for (total,) in got}) == 1

    def stuck(self, members, cure, error):
        """All but the first member wait for a broadcast that it never makes, until `cure`."""

        def wait(member):
            with pytest.raises(error):  # noqa: PT012 (which call fails depends on the device)
                member.start("broadcast", (0, 1), [np.zeros(3), np.zeros(2)])
                member.group.wait()
                member.backend.finish()

        sum_once(members, 0)
        waits = (partial(wait, member) for member in members[1:])
        together(lambda: (time.sleep(0.2), cure()), *waits)

    def test_an_abort_ends_every_wait_and_the_next_attempt_works(self, members):
        self.stuck(members, lambda: [one.watch.abort(0) for one in members], AbortedError)
        sum_once(members, 1)

    def test_a_member_that_is_gone_ends_every_wait(self, members):
        def die():
            members[0].close()
            # The driver aborts too, for those who wait for the dead only through others.
            time.sleep(0.2)
            for member in members[2:]:
                member.watch.abort(0)

        self.stuck(members, die, (WorkerLostError, AbortedError))
