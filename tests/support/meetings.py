"""Record the transfers of real steps, and play them as NCCL would: all their ends must meet."""

import threading
from collections import defaultdict, deque
from typing import NamedTuple

from distrt.executable import Means
from distrt.kernels.backend import Workspace
from distrt.kernels.cpu.backend import CpuBackend
from distrt.scheduler.network import Route
from distrt.workers.transport.inprocess import QueueLink
from distrt.workers.transport.ring import Ring
from support.networks import pretend


class Transfer(NamedTuple):
    """It is equal at all of its ends."""

    kind: str
    workers: tuple  # for a message, its sender and its receiver
    message: int
    nbytes: int


class Recording:
    """With `Means.NCCL`, CPUs are planned for as if NCCL ran their collectives."""

    def __init__(self, monkeypatch, means=Means.RING, rendezvous=True):
        self._made = defaultdict(lambda: defaultdict(deque))  # by attempt, and a worker's watch
        self._thread = threading.local()
        pretend(monkeypatch, Route(rendezvous=rendezvous))
        monkeypatch.setattr(QueueLink, "rendezvous", rendezvous)
        for kind in ("send", "receive"):
            monkeypatch.setattr(QueueLink, kind, self._message(kind, getattr(QueueLink, kind)))
        if means is Means.NCCL:
            monkeypatch.setattr("distrt.scheduler.groups._means", lambda group, target: means)
            monkeypatch.setattr("distrt.workers.collectives.NcclGroup", self._group)

    def attempts(self, pipeline):
        """For each attempt, every worker's transfers in their order."""
        watches = pipeline._session.rpc.cluster._watches

        def named(worker, transfer):
            ends = {"send": (worker, *transfer.workers), "receive": (*transfer.workers, worker)}
            if transfer.kind not in ends:
                return transfer
            return transfer._replace(kind="message", workers=ends[transfer.kind])

        return [
            [deque(named(w, one) for one in made[watch]) for w, watch in enumerate(watches)]
            for made in self._made.values()
        ]

    def _note(self, link, kind, workers, tag, arrays):
        if not getattr(self._thread, "is_in_collective", False):
            nbytes = sum(array.nbytes for array in arrays)
            self._made[tag.attempt][link._watch].append(Transfer(kind, workers, tag[1], nbytes))

    def _message(self, kind, method):
        def call(link, tag, arrays, *merge):
            self._note(link, kind, (link._peer,), tag, arrays)
            method(link, tag, arrays, *merge)

        return call

    def _group(self, index, members, links):
        backend = CpuBackend()
        ring = Ring(index, members, links, backend, Workspace(backend))

        def collective(kind, method):
            def call(tag, arrays, **root):
                self._note(ring._inward, kind, tuple(members), tag, arrays)
                was_inside = getattr(self._thread, "is_in_collective", False)
                self._thread.is_in_collective = True
                method(tag, arrays, **root)
                self._thread.is_in_collective = was_inside

            return call

        for kind in ("all_reduce", "reduce_scatter", "all_gather", "broadcast"):
            setattr(ring, kind, collective(kind, getattr(ring, kind)))
        return ring


def stuck(queues):
    """What is next for each worker, when no transfer is next for all who take part in it."""
    queues = list(map(deque, queues))
    while heads := [queue[0] for queue in queues if queue]:
        if not (due := {one for one in heads if heads.count(one) == len(one.workers)}):
            break
        for worker in (worker for one in due for worker in one.workers):
            queues[worker].popleft()
    return heads
