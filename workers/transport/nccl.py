"""NVIDIA's NCCL, and a communicator that can be given up at any moment."""

from __future__ import annotations

import importlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import psutil

from distrt.kernels.cuda.device import Gpu
from distrt.workers.watch import POLL_SECONDS

FORMING_SECONDS = 60.0  # where the network or peer access is broken, NCCL hangs and does not fail

Transfer: TypeAlias = tuple[str, *tuple[int, ...]]
"""A method of CuPy's communicator, and its arguments but for the stream."""


def load_nccl() -> Any:
    """CuPy's bindings, whose `available` says whether NVIDIA's library is there too."""
    with warnings.catch_warnings(action="ignore"):  # the plan says that it is missing
        return importlib.import_module("cupy.cuda.nccl")


def use_interface_of(host: str) -> None:
    """Left alone, NCCL listens on an interface of its own choice, and never on loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == host for one in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # "=" asks for the exact name


def new_identity() -> str:
    """What both ranks need to find each other, or "" if NCCL has no network to do that on."""
    nccl = load_nccl()
    try:
        identity: bytes = nccl.get_unique_id()
    except nccl.NcclError:
        return ""
    return identity.hex()


class Communicator:
    """One rank's end. A watchdog aborts it once it has a `failure`, or `trouble` names one.

    The abort frees NCCL's memory, so the watchdog first waits until no thread is inside NCCL. A
    thread that never comes out is left there. If that is the worker's own, the driver finds that
    the worker does not stop, and replaces it.

    An abort also waits for the device, where another communicator's transfer may be spinning. Each
    communicator therefore has a watchdog to itself.
    """

    def __init__(self, gpu: Gpu, stream: Any, trouble: Callable[[], str | None]) -> None:
        self._gpu, self._stream, self._trouble, self._nccl = gpu, stream, trouble, load_nccl()
        self._handle: Any = None
        self._inside, self._judging = threading.Lock(), threading.Lock()
        self._failed = threading.Event()
        self.transfers = 0
        self.is_busy = False  # whether transfers may be unfinished
        self.failure: str | None = None

    def form(self, size: int, rank: int, identity: str, rehearsal: Sequence[Transfer]) -> None:
        """On another thread, since it cannot be interrupted. The stream must be idle.

        NCCL connects a route when a transfer first takes it, and blocks the host until the other
        ranks do too. The `rehearsal` gets that done here.
        """
        if not identity:
            return self.fail("it found no network interface")
        self.is_busy, deadline = True, time.monotonic() + FORMING_SECONDS
        arguments = size, rank, identity, rehearsal
        forming = threading.Thread(target=self._form, args=arguments, daemon=True)
        forming.start()
        threading.Thread(target=self._guard, name="distrt NCCL watchdog", daemon=True).start()
        while forming.is_alive() and not self.failure:
            forming.join(POLL_SECONDS)
            if time.monotonic() > deadline:
                self.fail(f"it did not start within {FORMING_SECONDS:g} s")

    def queue(self, transfer: Transfer) -> None:
        """After a failure this does nothing."""
        method, *arguments = transfer
        self.transfers += 1
        with self._inside:
            self._call(method, *arguments, self._stream.ptr)

    def rest(self) -> None:
        """Its transfers have ended. Whatever `trouble` saw before this has set `failure`."""
        with self._judging:
            self.is_busy = False

    def fail(self, reason: str) -> None:
        """The transfers that are queued will end, leaving anything in their buffers."""
        self.failure = self.failure or reason
        self._failed.set()

    def _call(self, method: str, *arguments: int) -> None:
        if self._handle is not None and not self.failure:
            try:
                getattr(self._handle, method)(*arguments)
            except self._nccl.NcclError as error:
                self.fail(str(error))

    def _form(self, size: int, rank: int, identity: str, rehearsal: Sequence[Transfer]) -> None:
        try:
            self._gpu.activate()
            with self._inside:
                if not self.failure:  # or the watchdog may have come and gone
                    self._handle = self._nccl.NcclCommunicator(size, bytes.fromhex(identity), rank)
            for method, *arguments in rehearsal:
                with self._inside:
                    self._call(method, *arguments, self._stream.ptr)
                if not self.failure:
                    self._stream.synchronize()  # so that none spins while the next is stuck inside
        except Exception as error:
            self.fail(str(error))

    def _guard(self) -> None:
        while not self._failed.wait(POLL_SECONDS):
            with self._judging:
                if reason := self._trouble():
                    self.fail(reason)
                elif self.is_busy and self._inside.acquire(blocking=False):
                    self._call("check_async_error")
                    self._inside.release()
        with self._inside:
            handle, self._handle = self._handle, None
        if handle is not None:
            handle.abort()  # no call to CUDA before this: it could block behind a spinning transfer
