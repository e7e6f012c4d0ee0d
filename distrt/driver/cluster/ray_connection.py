"""This process's connection to Ray, made so that the process outlives the cluster.

Left alone, Ray ends a driver a minute after its GCS stops answering, and until then blocks every
call that needs the GCS. It also ends one that finds the raylet dead, if its parent is process 1.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from urllib.parse import urlsplit

import ray

from distrt.driver.cluster import ray_internals
from distrt.driver.cluster.private_cluster import start_private
from distrt.errors import ClusterError, ClusterLostError

Result = TypeVar("Result")

_NODE_DIED = "the Ray node that this driver runs on has died"
_LOOK_SECONDS = 0.25
_CALL_SECONDS = 120.0  # for a GCS that takes connections, and answers none
_SHUTDOWN_SECONDS = 60.0


class Connection:
    """A thread makes, watches and ends it, and another makes the calls that may never return.

    Away from the main thread Ray sets no handler for SIGTERM. And the kernel ends a private
    cluster with the thread that started it, which therefore cannot be the caller's.
    """

    def __init__(self, address: str | None, timeout: float) -> None:
        """With no `address`, it watches the connection that the user has made."""
        self.is_private, self.address = address == "local", address
        self._identity: object = None
        self._loss: str | None = None
        self._stop = SimpleQueue[None]()
        self._errands = SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]] | None]()
        ready = futures.Future[None]()
        self._keeper = _started(lambda: self._keep(timeout, ready), "distrt ray")
        self._runner = _started(self._run_errands, "distrt ray calls")
        try:
            ready.result()
        except BaseException:
            self.close()
            raise

    @property
    def loss(self) -> str | None:
        """Once there is one, Ray must not be called: it would block, or start a new cluster."""
        return self._loss or (None if self._is_current() else "Ray has been shut down")

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call something that needs the GCS."""
        if threading.current_thread() is self._runner:  # from a finalizer
            return function(*arguments)
        future, deadline = futures.Future[Result](), time.monotonic() + _CALL_SECONDS
        self._errands.put((future, lambda: function(*arguments)))
        while not futures.wait([future], 0 if self.loss else _LOOK_SECONDS).done and not self.loss:
            if time.monotonic() > deadline:
                self._lose(f"Ray's head has not answered for {_CALL_SECONDS:g} s")
        if loss := self.loss:
            raise ClusterLostError(loss)
        return future.result()

    def close(self) -> None:
        self._stop.put(None)
        if threading.current_thread() is not self._keeper:
            self._keeper.join(_SHUTDOWN_SECONDS)

    def _is_current(self) -> bool:
        return bool(ray.is_initialized()) and ray_internals.connection_identity() is self._identity

    def _keep(self, timeout: float, ready: futures.Future[None]) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._errands.put, None)
            try:
                if self.address is not None:
                    _connect(self.address, timeout, stack)
                self._identity = ray_internals.connection_identity()
                head = str(ray.get_runtime_context().gcs_address)
                raylet = stack.enter_context(_raylet_socket())
            except BaseException as error:
                if self.address is not None:
                    _shut_down()
                ready.set_exception(error)
                return
            ready.set_result(None)
            if ray_internals.is_task_or_actor():  # its connection, and its life, are Ray's to end
                self._stop.get()
            else:
                self._watch(raylet, head)
                if (self.address is not None or self._loss) and self._is_current():
                    _shut_down()
            self._loss = self._loss or "the connection to Ray has been closed"

    def _watch(self, raylet: socket.socket, head: str) -> None:
        """Returns when it is time to disconnect."""
        limit = float(os.environ.get(ray_internals.GCS_TIMEOUT, 60))
        silent_since = math.inf
        while not self._is_stopped(_LOOK_SECONDS * 2):
            if not self._is_current():
                continue
            if _is_closed(raylet):
                self._lose(_NODE_DIED)
            now = time.monotonic()
            if self._loss:
                # It is too late to raise the limit of the user's own connection.
                silent_since = min(silent_since, now)
                if self.address is None and now - silent_since > limit / 3:
                    return
                continue
            try:
                socket.create_connection(host_and_port(head), limit / 12).close()
                silent_since = math.inf
            except OSError as error:
                # A head that others manage may come back, with its state.
                silent_since = min(silent_since, now)
                is_final = self.is_private and isinstance(error, ConnectionRefusedError)
                if is_final or time.monotonic() - silent_since > limit / 6:
                    self._lose(f"Ray's head at {head} has gone ({error})")

    def _is_stopped(self, seconds: float) -> bool:
        with contextlib.suppress(Empty):
            self._stop.get(timeout=seconds)
            return True
        return False

    def _lose(self, reason: str) -> None:
        ray_internals.stop_reporting_exceptions()
        self._loss = self._loss or reason

    def _run_errands(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A method of its own, so that the idle thread keeps no handle alive."""
        if (errand := self._errands.get()) is None:
            return False
        future, function = errand
        try:
            if not self.loss:
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        return True


def host_and_port(address: str) -> tuple[str, int]:
    parts = urlsplit(f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("expected host:port, 'auto', 'local' or 'inprocess'")
    return parts.hostname, parts.port


def _started(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def _connect(address: str, timeout: float, stack: contextlib.ExitStack) -> None:
    debugger = {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}  # which Ray changes
    try:
        with ray_internals.overriding(os.environ, debugger), ray_internals.undying() as undying:
            if address == "local":
                start_private(stack, undying)
                return
            if address != "auto":  # Ray itself would retry a wrong address for minutes
                socket.create_connection(host_and_port(address), timeout).close()
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # a node that starts too slowly raises a bare one
        action = "start Ray" if address == "local" else f"join the Ray cluster at {address}"
        raise ClusterError(f"cannot {action}: {error}") from error


@contextlib.contextmanager
def _raylet_socket() -> Iterator[socket.socket]:
    """A connection on which nothing is ever said, and which closes when the raylet dies."""
    with socket.socket(socket.AF_UNIX) as raylet:
        if raylet.connect_ex(ray_internals.raylet_socket_path()):
            raise ClusterLostError(_NODE_DIED)
        yield raylet


def _is_closed(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def _shut_down() -> None:
    """Ray may reset SIGTERM behind Python's back, and only C can undo that on this thread."""
    libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(256)  # room for any sigaction
    libc.sigaction(signal.SIGTERM, None, action)
    try:
        ray.shutdown()  # which only disconnects from a cluster that it joined
    finally:
        libc.sigaction(signal.SIGTERM, action, None)
