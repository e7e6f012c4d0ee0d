"""Run a worker's collectives, one after another, each by the means that its plan names."""

import contextvars
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from functools import partial

from distrt.executable import Collective, Exchange, Means, Peers
from distrt.ir.types import Array
from distrt.kernels.backend import Backend, Call, Workspace
from distrt.workers.transport.group import Group
from distrt.workers.transport.link import Link, Tag
from distrt.workers.transport.nccl_group import NcclGroup
from distrt.workers.transport.ring import Ring
from distrt.workers.watch import Watch


class Collectives:
    def __init__(
        self, index: int, backend: Backend, links: Mapping[int, Link], watch: Watch
    ) -> None:
        self.index, self._backend, self._links, self._watch = index, backend, links, watch
        self.workspace = Workspace(backend)  # not the kernels', which may be running
        self._groups: dict[tuple[tuple[int, ...], bool], Group] = {}
        self._thread = futures.ThreadPoolExecutor(1, "distrt collectives")
        self._in_background: deque[tuple[Collective, futures.Future[None]]] = deque()
        self._started: dict[Group, None] = {}
        self._latest: dict[Group, Tag] = {}  # of the collectives inside passes

    def in_pass(self, exchange: Exchange, peers: Peers, arrays: Sequence[Array]) -> Call:
        """A call whose result all later computing sees."""
        group, watch, before = self._group_of(*peers), self._watch, self._before(peers.members)
        run = _method(group, exchange)

        def call() -> None:
            start = time.perf_counter()
            self._join_thread()
            watch.advance(watch.doing, before)
            run(self._next_tag(group), arrays)
            group.wait()
            watch.waiting_for = None
            watch.collective_seconds += time.perf_counter() - start

        return call

    def start(self, collective: Collective, arrays: Sequence[Array]) -> None:
        group = self._group_of(collective.group, collective.means)
        tag = Tag(self._watch.attempt, collective.message)
        run = _method(group, collective.exchange, collective.root)
        if collective.means is Means.BACKGROUND_RING:
            context = contextvars.copy_context()  # which holds NumPy's handling of overflow
            future = self._thread.submit(context.run, run, tag, arrays)
            self._in_background.append((collective, future))
            return
        self._join_thread()  # a link serves one thread at a time
        self._show(collective)
        self._started[group] = None
        run(tag, arrays)

    def wait(self) -> None:
        self._join_thread()
        while self._started:
            self._started.popitem()[0].wait()

    def abandon(self) -> None:
        """The attempt has failed here. Once this returns, no ring touches an array or a link."""
        self._started.clear()
        if self._in_background:
            self._watch.abort(self._watch.attempt)
            for _, future in self._in_background:
                future.cancel()
            futures.wait([future for _, future in self._in_background])
            self._in_background.clear()

    def _join_thread(self) -> None:
        while self._in_background:
            collective, future = self._in_background[0]
            self._show(collective)
            future.result()
            self._in_background.popleft()

    def _show(self, collective: Collective) -> None:
        self._watch.advance(collective, self._before(collective.group))

    def _before(self, members: Sequence[int]) -> int:
        return members[members.index(self.index) - 1]

    def _next_tag(self, group: Group) -> Tag:
        """Members count alike, from the start of each attempt. No plan has numbers below zero."""
        attempt, latest = self._watch.attempt, self._latest.get(group)
        message = latest.message - 1 if latest and latest.attempt == attempt else -1
        tag = self._latest[group] = Tag(attempt, message)
        return tag

    def _group_of(self, members: tuple[int, ...], means: Means) -> Group:
        is_nccl = means is Means.NCCL
        key = members, is_nccl
        if key not in self._groups:
            self._groups[key] = (
                NcclGroup(self.index, members, self._links)
                if is_nccl
                else Ring(self.index, members, self._links, self._backend, self.workspace)
            )
        return self._groups[key]


def _method(
    group: Group, exchange: Exchange, root: int = 0
) -> Callable[[Tag, Sequence[Array]], None]:
    if exchange is Exchange.BROADCAST:
        return partial(group.broadcast, root=root)
    return {
        Exchange.ALL_REDUCE: group.all_reduce,
        Exchange.REDUCE_SCATTER: group.reduce_scatter,
        Exchange.ALL_GATHER: group.all_gather,
    }[exchange]
