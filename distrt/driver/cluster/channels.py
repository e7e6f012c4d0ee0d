"""The driver's ends of the channels to its workers."""

import time
from collections.abc import Sequence
from typing import Any

from distrt.errors import ClusterError, WorkerLostError
from distrt.protocol import Order
from distrt.workers.actor import RemoteError
from distrt.workers.transport import tls
from distrt.workers.transport.channel import Channel, channel_over, wait_for_any
from distrt.workers.transport.mesh import Address, call
from distrt.workers.transport.wire import as_answer, flattened


class Channels:
    """A handle is a worker and an attempt."""

    def __init__(self) -> None:
        self._channels: list[Channel] = []
        self._lost: set[int] = set()
        self._results: dict[tuple[int, int], Any] = {}
        self._abandoned = -1

    def open(self, node: str, addresses: Sequence[Address], secret: bytes, seconds: float) -> None:
        """From the driver's node, to workers that are in `Actor.serve`."""
        needs_tls = tls.is_required() and any(address.remote for address in addresses)
        credentials = tls.Credentials() if needs_tls else None
        for worker, address in enumerate(addresses):
            try:
                connection = call(address, node, 0, secret, seconds, credentials)
            except OSError as error:
                raise ClusterError(
                    f"the driver cannot reach worker {worker} at {address.remote}: "
                    + tls.explained(error)
                ) from None
            self._channels.append(channel_over(connection))

    def lose(self, worker: int) -> None:
        """Only Ray can tell, since a node that vanishes closes no connection."""
        self._lost.add(worker)

    def submit(self, worker: int, order: Order) -> tuple[int, int]:
        try:
            self._channels[worker].put(order.attempt, flattened(order))
        except WorkerLostError:
            raise _died(worker) from None
        return worker, order.attempt

    def wait(self, handles: Sequence[tuple[int, int]], seconds: float) -> list[Any] | None:
        deadline = time.monotonic() + seconds
        while waiting := [handle[0] for handle in handles if handle not in self._results]:
            self._raise_any(handles)
            if lost := self._lost.intersection(waiting):
                raise _died(min(lost))
            if time.monotonic() > deadline:
                return None
            wait_for_any([self._channels[w] for w in waiting], deadline - time.monotonic())
            for worker in waiting:
                try:
                    replies = self._channels[worker].take()
                except WorkerLostError:
                    raise _died(worker) from None
                for attempt, flat in replies:
                    if attempt > self._abandoned:
                        self._results[worker, attempt] = as_answer(flat)
        self._raise_any(handles)
        return [self._results.pop(handle) for handle in handles]

    def abandon(self, attempt: int) -> None:
        self._abandoned = max(self._abandoned, attempt)
        self._results = {key: result for key, result in self._results.items() if key[1] > attempt}

    def keep(self, count: int) -> None:
        """Close all after the first `count`."""
        while len(self._channels) > count:
            self._channels.pop().close()

    def _raise_any(self, handles: Sequence[tuple[int, int]]) -> None:
        for result in map(self._results.get, handles):
            if isinstance(result, RemoteError):
                raise result.unwrapped()


def _died(worker: int) -> WorkerLostError:
    return WorkerLostError(f"worker {worker} died, and its parameters with it")
