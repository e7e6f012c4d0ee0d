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
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distrt.errors import ClusterError
from distrt.workers.transport import shm, tls
from distrt.workers.transport.link import Link
from distrt.workers.transport.tcp import TcpLink, read_exactly
from distrt.workers.watch import POLL_SECONDS, Watch

_NONCE_BYTES = _PROOF_BYTES = 32
_INDEX = struct.Struct("<I")
_HANDSHAKE_SECONDS = 10.0
_DIAL_SECONDS = 20.0  # the kernel answers for a busy worker, so a longer silence is a firewall's


@dataclass(frozen=True)
class Address:
    node: str
    local: str | None  # an abstract Unix socket, if the node has shared-memory links
    remote: tuple[str, int] | None
    certificate: bytes | None  # the digest of the one that `remote` shows, if it uses TLS


def host_link(peer: int, watch: Watch, connection: socket.socket) -> Link:
    kind = shm.ShmLink if connection.family == socket.AF_UNIX else TcpLink
    return kind(peer, watch, connection)


class Listener:
    """A worker's listening sockets, which exist only until its peers have connected."""

    def __init__(self, node: str, host: str, has_remote_peers: bool) -> None:
        self._listeners: list[socket.socket] = []
        local = remote = None
        needs_tcp = has_remote_peers or not shm.is_available()
        self._credentials = tls.Credentials() if needs_tcp and tls.is_required() else None
        if shm.is_available():
            local = f"\0distrt-{secrets.token_hex(16)}"
            self._listeners.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._listeners[-1].bind(local)
            self._listeners[-1].listen(socket.SOMAXCONN)
        if needs_tcp:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
            self._listeners.append(server)
            remote = (host, server.getsockname()[1])
        certificate = self._credentials.digest if self._credentials else None
        self.address = Address(node, local, remote, certificate)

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
        connections: dict[int, socket.socket] = {}
        with contextlib.closing(self), contextlib.ExitStack() as unless_linked:
            _check_alike(addresses)
            for peer, address in enumerate(addresses[:index]):
                try:
                    connection = call(
                        address, self.address.node, index, secret, timeout, self._credentials
                    )
                except OSError as error:
                    raise ClusterError(
                        f"worker {index} cannot reach worker {peer} at {address.remote}: "
                        + tls.explained(error)
                    ) from None
                connections[peer] = unless_linked.enter_context(connection)
            connections |= self.answer(index, range(index + 1, len(addresses)), secret, timeout)
            unless_linked.pop_all()
        return {peer: make_link(peer, watch, connections[peer]) for peer in sorted(connections)}

    def answer(
        self, index: int, callers: range, secret: bytes, timeout: float
    ) -> dict[int, socket.socket]:
        """A refusal is no reason to stop waiting, or any stranger could stop a pipeline."""
        deadline = time.monotonic() + timeout
        connections: dict[int, socket.socket] = {}
        refusals = deque[str](maxlen=1)

        def admit(connection: socket.socket) -> None:
            try:
                connection.settimeout(_HANDSHAKE_SECONDS)
                if self._credentials and connection.family != socket.AF_UNIX:
                    connection = self._credentials.answer(connection)
                connections[_answer(connection, secret)] = connection
            except OSError as error:
                refusals.append(f". A caller was turned away: {tls.explained(error)}")
                connection.close()

        with contextlib.closing(self):
            while missing := [caller for caller in callers if caller not in connections]:
                if time.monotonic() > deadline:
                    for connection in [*connections.values()]:
                        connection.close()
                    raise ClusterError(
                        f"workers {missing} did not connect to worker {index}{''.join(refusals)}"
                    )
                for listener in select.select(self._listeners, [], [], POLL_SECONDS / 5)[0]:
                    with contextlib.suppress(ConnectionError):
                        # On its own thread, so that a silent stranger holds nobody up.
                        arguments = (listener.accept()[0],)
                        threading.Thread(target=admit, args=arguments, daemon=True).start()
        return connections

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()


def call(
    address: Address,
    node: str,
    index: int,
    secret: bytes,
    timeout: float,
    credentials: tls.Credentials | None,
) -> socket.socket:
    """A connection from `node`, on which both ends have proved the secret."""
    with contextlib.ExitStack() as unless_proved:
        if address.node == node and address.local:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            unless_proved.enter_context(connection).settimeout(timeout)
            connection.connect(address.local)
        else:
            assert address.remote is not None
            if (credentials is None) != (address.certificate is None):
                raise PermissionError("only one of the two ends has RAY_USE_TLS set")
            connection = socket.create_connection(address.remote, min(timeout, _DIAL_SECONDS))
            connection.settimeout(timeout)
            if credentials and address.certificate:
                connection = credentials.call(connection, address.certificate)
            unless_proved.enter_context(connection)
        _prove(connection, index, secret)
        unless_proved.pop_all()
    return connection


def _check_alike(addresses: Sequence[Address]) -> None:
    plain = [index for index, address in enumerate(addresses) if address.certificate is None]
    if 0 < len(plain) < len(addresses):
        raise ClusterError(
            f"workers {plain} run without TLS, and the others with it: "
            "set RAY_USE_TLS alike on every node"
        )


def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    read_exactly(connection, memoryview(data))
    return bytes(data)


def _proof(secret: bytes, role: bytes, *parts: bytes) -> bytes:
    return hmac.digest(secret, b"".join((role, *parts)), "sha256")


def _prove(connection: socket.socket, index: int, secret: bytes) -> None:
    challenge = _read(connection, _NONCE_BYTES)
    claim = _INDEX.pack(index) + secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(claim + _proof(secret, b"call", challenge, claim))
    expected = _proof(secret, b"answer", challenge, claim)
    if not hmac.compare_digest(_read(connection, _PROOF_BYTES), expected):
        raise PermissionError("it does not know the pipeline's secret")


def _answer(connection: socket.socket, secret: bytes) -> int:
    """The caller's index, once it has proved the secret."""
    challenge = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(challenge)
    reply = _read(connection, _INDEX.size + _NONCE_BYTES + _PROOF_BYTES)
    claim, proof = reply[:-_PROOF_BYTES], reply[-_PROOF_BYTES:]
    if not hmac.compare_digest(proof, _proof(secret, b"call", challenge, claim)):
        raise PermissionError("it does not know the pipeline's secret")
    connection.sendall(_proof(secret, b"answer", challenge, claim))
    index: int = _INDEX.unpack_from(claim)[0]
    return index
