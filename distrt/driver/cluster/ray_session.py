"""Share one connection to Ray among the pipelines of a process."""

from __future__ import annotations

import atexit
import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Iterator

import psutil
import ray

from distrt.driver.cluster import ray_internals
from distrt.driver.cluster.ray_connection import Connection, host_and_port
from distrt.errors import ClusterError, redacted

_LOCK = threading.RLock()
_USERS: list[Connection] = []  # an entry for each, the latest connection last


@contextlib.contextmanager
def ray_session(address: str | None, timeout: float) -> Iterator[Connection]:
    """Be connected to Ray. A connection that distrt made ends with its last user."""
    _refuse_remote_driver(address)
    with _LOCK:
        connection = _USERS[-1] if _USERS else None
        if connection and connection.loss:
            connection.close()  # its users keep it, to learn of the loss
            connection = None
        if ray.is_initialized():
            _check_same_cluster(address, connection)
            connection = connection or Connection(None, timeout)
        else:
            connection = Connection(address or os.environ.get("RAY_ADDRESS") or "local", timeout)
        _USERS.append(connection)
    try:
        yield connection
    finally:
        with _LOCK:
            _USERS.remove(connection)
            if connection not in _USERS:
                connection.close()


@atexit.register
def _close() -> None:
    for connection in set(_USERS):
        connection.close()


def is_same_address(first: str, second: str) -> bool:
    """Whether two spellings of host:port lead to one server."""
    try:
        (host, port), (other_host, other_port) = host_and_port(first), host_and_port(second)
        return port == other_port and not _machines(host).isdisjoint(_machines(other_host))
    except (OSError, ValueError):
        return False


def _machines(host: str) -> set[str]:
    """Its IP addresses. Ray swaps those of this machine for each other, so they count as one."""
    ours = {one.address for interface in psutil.net_if_addrs().values() for one in interface}
    found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    return {"here" if ip in ours or ipaddress.ip_address(ip).is_loopback else ip for ip in found}


def _refuse_remote_driver(address: str | None) -> None:
    """A driver watches its node's raylet and moves weights through it, so it needs a node."""
    inherited = address in (None, "auto") and not ray.is_initialized()
    given = os.environ.get("RAY_ADDRESS", "") if inherited else address or ""
    if ray_internals.is_client():
        problem = "this process is connected through Ray Client (ray://)"
    elif "://" in given:
        kind = "is for Ray Client (ray://)" if given.lower().startswith("ray://") else "is a URL"
        source = "RAY_ADDRESS" if inherited else "the cluster"
        problem = f"{source} {redacted(given, given)!r} {kind}"
    else:
        return
    raise ClusterError(
        f"{problem}, but a pipeline's driver must run on a node of its cluster. Send the script "
        "there with `distrt submit --address http://HEAD:8265 SCRIPT`, or run it on a node with "
        "cluster='auto'. For workers on this machine, use cluster='local' with no ray.init"
    )


def _check_same_cluster(address: str | None, connection: Connection | None) -> None:
    if address is None or address in ("auto", connection and connection.address):
        return
    current = str(ray.get_runtime_context().gcs_address)
    if not is_same_address(address, current):
        raise ClusterError(
            f"cannot use the cluster {address!r}: this process is connected to the one at {current}"
        )
