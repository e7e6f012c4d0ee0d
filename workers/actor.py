"""A worker in a process of its own."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import cloudpickle

from distrt.errors import DistrtError, WorkerLostError
from distrt.executable import Order, Status
from distrt.workers.steps import OperationError
from distrt.workers.thread_limit import blas_threads, set_threads
from distrt.workers.transport.channel import Channel, wait_for_any
from distrt.workers.transport.mesh import Address, Listener
from distrt.workers.transport.probe import Probe
from distrt.workers.transport.wire import as_order
from distrt.workers.watch import Watch
from distrt.workers.worker import Worker, open_backend


class RemoteError(Exception):
    """An error in a form that is sure to survive the trip to the driver."""

    @staticmethod
    def wrapping(error: Exception) -> RemoteError:
        cause, place = (
            (error.error, error.place) if isinstance(error, OperationError) else (error, "")
        )
        try:
            payload = cloudpickle.dumps(cause)
            pickle.loads(payload)
        except Exception:
            payload = pickle.dumps(DistrtError(f"{type(cause).__name__}: {cause}"))
        return RemoteError(payload, place, "".join(traceback.format_exception(cause)))

    def unwrapped(self) -> Exception:
        payload, place, remote_traceback = self.args
        error: Exception = pickle.loads(payload)
        error.__cause__ = Exception(f"in the worker:\n{remote_traceback}")
        return OperationError(error, place) if place else error


class Actor:
    """`abort` and `status` are called on a second thread, while `execute` runs."""

    def __init__(self) -> None:
        self._watch = Watch()

    def handle(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            raise RemoteError.wrapping(error) from None

    def open(self, device: str, threads: int) -> tuple[int, int, str, int]:
        """Returns the process id, the threads that BLAS really has, the hardware and its memory."""
        # By default its idle threads spin for tens of milliseconds, on the cores that ours need.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
        self._backend = open_backend(device)
        set_threads(threads)  # only now are the BLAS libraries loaded
        return os.getpid(), blas_threads(threads), *self._backend.describe()

    def listen(self, node: str, host: str, has_remote_peers: bool) -> Address:
        self._listener = Listener(node, host, has_remote_peers)
        return self._listener.address

    def connect(
        self, index: int, addresses: Sequence[Address], secret: bytes, timeout: float
    ) -> tuple[dict[int, str], bool, bool]:
        """Returns each link's name, and whether any has `rendezvous` or `sends_in_background`."""
        probe = Probe(index, addresses[index].node, self._backend, timeout)
        links = self._listener.connect(index, addresses, secret, self._watch, timeout, probe.link)
        self._worker = Worker(index, self._backend, links, self._watch)
        names = {peer: link.name for peer, link in links.items()}
        rendezvous = any(link.rendezvous for link in links.values())
        return names, rendezvous, any(link.sends_in_background for link in links.values())

    def serve(self, addresses: Sequence[Address], secret: bytes, timeout: float) -> None:
        """Take orders from a driver on this node, on a thread that sleeps between them."""
        (channel,) = self._listener.connect(
            0, addresses, secret, Watch(), timeout, Channel
        ).values()
        threading.Thread(target=self._keep_serving, args=(channel,), daemon=True).start()

    def _keep_serving(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(WorkerLostError):  # of the driver
            while True:
                wait_for_any([channel], None)
                for attempt, flat in channel.take():
                    try:
                        result = self.handle("execute", as_order(flat))
                    except RemoteError as error:
                        result = error
                    channel.put(attempt, result)

    def execute(self, order: Order) -> Any:
        return self._worker.execute(order)

    def abort(self, attempt: int) -> None:
        self._watch.abort(attempt)

    def status(self) -> Status:
        return self._worker.status()
