"""Connect every pair of a pipeline's workers, and nobody else."""

from __future__ import annotations

import contextlib
import hmac
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distrt.errors import ClusterError
from distrt.workers.transport import shm
from distrt.workers.transport.link import Link
from distrt.workers.transport.tcp import TcpLink, read_exactly
from distrt.workers.watch import POLL_SECONDS, Watch

_NONCE_BYTES = _PROOF_BYTES = 32
_INDEX = struct.Struct("<I")
_HANDSHAKE_SECONDS = 10.0


@dataclass(frozen=True)
class Address:
    node: str
    local: str | None  # an abstract Unix socket, if the node has shared-memory links
    remote: tuple[str, int] | None


def host_link(peer: int, watch: Watch, connection: socket.socket) -> Link:
    kind = shm.ShmLink if connection.family == socket.AF_UNIX else TcpLink
    return kind(peer, watch, connection)


class Listener:
    """A worker's listening sockets, which exist only until its peers have connected."""

    def __init__(self, node: str, host: str, has_remote_peers: bool) -> None:
        self._listeners: list[socket.socket] = []
        local = remote = None
        if shm.is_available():
            local = f"\0distrt-{secrets.token_hex(16)}"
            self._listeners.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._listeners[-1].bind(local)
            self._listeners[-1].listen(socket.SOMAXCONN)
        if has_remote_peers or local is None:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
            self._listeners.append(server)
            remote = (host, server.getsockname()[1])
        self.address = Address(node, local, remote)

    def connect(
        self,
        index: int,
        addresses: Sequence[Address],
        secret: bytes,
        watch: Watch,
        timeout: float,
        make_link: Callable[[int, Watch, socket.socket], Any] = host_link,
    ) -> dict[int, Any]:
        """Call the workers before this one, and answer those after it."""
        deadline = time.monotonic() + timeout
        connections: dict[int, socket.socket] = {}

        def answer(connection: socket.socket) -> None:
            try:
                connections[_answer(connection, secret)] = connection
            except OSError:
                connection.close()

        with contextlib.ExitStack() as stack:
            for listener in self._listeners:
                stack.enter_context(listener)
            for peer, address in enumerate(addresses[:index]):
                try:
                    connections[peer] = _call(self._dial(address, timeout), index, secret)
                except OSError as error:
                    raise ClusterError(
                        f"worker {index} cannot reach worker {peer} at {address.remote}: {error}"
                    ) from None
            while len(connections) < len(addresses) - 1:
                if time.monotonic() > deadline:
                    missing = sorted(set(range(index + 1, len(addresses))) - set(connections))
                    raise ClusterError(f"workers {missing} did not connect to worker {index}")
                for listener in select.select(self._listeners, [], [], POLL_SECONDS / 5)[0]:
                    with contextlib.suppress(ConnectionError):
                        # On its own thread, so that a silent stranger holds nobody up.
                        arguments = (listener.accept()[0],)
                        threading.Thread(target=answer, args=arguments, daemon=True).start()
        return {peer: make_link(peer, watch, connections[peer]) for peer in sorted(connections)}

    def _dial(self, address: Address, timeout: float) -> socket.socket:
        if address.node == self.address.node and address.local:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            connection.settimeout(timeout)
            connection.connect(address.local)
            return connection
        assert address.remote is not None
        return socket.create_connection(address.remote, timeout)


def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    read_exactly(connection, memoryview(data))
    return bytes(data)


def _proof(secret: bytes, role: bytes, *parts: bytes) -> bytes:
    return hmac.digest(secret, b"".join((role, *parts)), "sha256")


def _call(connection: socket.socket, index: int, secret: bytes) -> socket.socket:
    challenge = _read(connection, _NONCE_BYTES)
    claim = _INDEX.pack(index) + secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(claim + _proof(secret, b"call", challenge, claim))
    expected = _proof(secret, b"answer", challenge, claim)
    if not hmac.compare_digest(_read(connection, _PROOF_BYTES), expected):
        raise PermissionError("it does not know the pipeline's secret")
    return connection


def _answer(connection: socket.socket, secret: bytes) -> int:
    """The caller's index, once it has proved the secret."""
    connection.settimeout(_HANDSHAKE_SECONDS)
    challenge = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(challenge)
    reply = _read(connection, _INDEX.size + _NONCE_BYTES + _PROOF_BYTES)
    claim, proof = reply[:-_PROOF_BYTES], reply[-_PROOF_BYTES:]
    if not hmac.compare_digest(proof, _proof(secret, b"call", challenge, claim)):
        raise PermissionError
    connection.sendall(_proof(secret, b"answer", challenge, claim))
    index: int = _INDEX.unpack_from(claim)[0]
    return index
