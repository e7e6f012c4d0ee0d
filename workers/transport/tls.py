"""Encrypt connections with the certificates that Ray uses, whenever Ray uses them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import socket
import ssl
import struct
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from distrt.errors import ClusterError

_CERTIFICATE, _KEY, _AUTHORITY = "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"
_RECORD_HEADER = struct.Struct(">BHH")  # type, version, bytes that follow
_RECORD_TYPES = range(20, 24)
_RECORD_BYTES = 1 << 14  # the most that one record holds
_CHUNK_BYTES = 1 << 18  # of ciphertext at a time, so that it stays in the cache
_ALERTS = {
    "TLSV1_ALERT_UNKNOWN_CA": f"it is not signed by the CA in that end's {_AUTHORITY}",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": "it has expired",
    "SSLV3_ALERT_UNSUPPORTED_CERTIFICATE": "it must be valid for both clients and servers",
}
_UNKNOWN_ISSUER = (2, 18, 19, 20, 21)  # among OpenSSL's X509_V_ERR codes


def is_required() -> bool:
    """Ray takes these two spellings, in any case, and no others."""
    return os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")


class Credentials:
    """This node's. As in Ray, each end shows its certificate, and holds the other's against the CA.

    Where Ray looks for the server's address in its certificate, a caller here expects the very
    certificate whose `digest` it was given through Ray.
    """

    def __init__(self) -> None:
        pem, _, _ = map(_contents, (_CERTIFICATE, _KEY, _AUTHORITY))
        self._server = _context(ssl.PROTOCOL_TLS_SERVER)
        self._server.num_tickets = 0  # they would make a connection readable with nothing to read
        self._client = _context(ssl.PROTOCOL_TLS_CLIENT)
        first = re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", pem, re.DOTALL)
        if first is None:
            raise _unusable(_CERTIFICATE, "it holds no certificate in PEM form")
        self.digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(first[0])).digest()

    def call(self, connection: socket.socket, digest: bytes) -> TlsSocket:
        return TlsSocket(connection, self._client, digest)

    def answer(self, connection: socket.socket) -> TlsSocket:
        return TlsSocket(connection, self._server, None)


def _contents(variable: str) -> str:
    if not os.environ.get(variable):
        raise ClusterError(f"RAY_USE_TLS is set, but {variable} is not")
    try:
        return Path(os.environ[variable]).read_text("latin-1")
    except OSError as error:
        raise _unusable(variable, error.strerror) from None


def _context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the CA need not be a root
    try:
        context.load_verify_locations(os.environ[_AUTHORITY])
    except OSError as error:
        raise _unusable(_AUTHORITY, error) from None
    try:
        # Without a password, OpenSSL would wait for one from the terminal.
        context.load_cert_chain(os.environ[_CERTIFICATE], os.environ[_KEY], password="")
    except OSError as error:
        reason = f"expected a certificate, and in {_KEY} its key with no password ({error})"
        raise _unusable(_CERTIFICATE, reason) from None
    return context


def _unusable(variable: str, reason: object) -> ClusterError:
    return ClusterError(f"cannot use {variable}={os.environ[variable]} for TLS: {reason}")


def explained(error: OSError) -> str:
    """Why a connection failed, as one of its ends sees it."""
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = error.verify_message
        if error.verify_code in _UNKNOWN_ISSUER:
            reason = f"it is not signed by the CA in this end's {_AUTHORITY} ({reason})"
        return f"the other end's certificate was refused: {reason}"
    if isinstance(error, ssl.SSLError) and "ALERT" in (alert := getattr(error, "reason", "") or ""):
        return f"the other end refused this end's certificate: {_ALERTS.get(alert, alert)}"
    return str(error) or "the connection was closed"


class TlsSocket(socket.socket):
    """Takes a connection over. One thread may send on it while another receives.

    An `SSLSocket` does not allow that, so TLS runs in memory, under a lock that no wait holds.
    `recv_into` reads no further than the record that it needs, and each `sendall` ends a record.
    So between whole messages `select` tells the truth, as it does of a plain socket.
    """

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, digest: bytes | None) -> None:
        timeout = plain.gettimeout()
        super().__init__(fileno=plain.detach())
        self.settimeout(timeout)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, digest is None)
        self._in_session, self._sending = threading.Lock(), threading.Lock()
        try:
            self._shake_hands()
            shown = self._session.getpeercert(binary_form=True) or b""
            if digest not in (None, hashlib.sha256(shown).digest()):
                raise PermissionError("it shows another certificate than its node's")
        except OSError:
            self._hang_up()
            raise

    def sendall(self, data: Any, flags: int = 0) -> None:
        with self._sending:
            for chunk in self.sealed([memoryview(data).cast("B")]):
                super().sendall(chunk, flags)

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        target = memoryview(buffer).cast("B")[: nbytes or None]
        while not (count := self._open_into(target)):
            self._fetch_record()
        return count

    def sealed(self, parts: Sequence[memoryview]) -> Iterator[bytes]:
        """Their ciphertext, all of which the caller must write to the socket itself, in order."""
        for part in parts:
            for start in range(0, len(part), _RECORD_BYTES):
                with self._in_session:
                    self._session.write(part[start : start + _RECORD_BYTES])
                    is_full = self._outgoing.pending > _CHUNK_BYTES + _RECORD_BYTES
                    chunk = self._outgoing.read() if is_full else b""
                if chunk:
                    yield chunk
        with self._in_session:
            chunk = self._outgoing.read()
        yield chunk

    def read_ahead_into(self, target: memoryview, flags: int) -> int:
        """Like `recv_into` with fewer system calls, but `select` cannot see what is left over."""
        while not (count := self._open_into(target)):
            # Part of a record may be here already. The rest of the target is sure to come.
            if (due := len(target) - _RECORD_BYTES) > 0 and flags & socket.MSG_WAITALL:
                data = super().recv(min(due, _CHUNK_BYTES), flags)
            else:
                data = super().recv(_CHUNK_BYTES, flags & ~socket.MSG_WAITALL)
            if not data:
                break
            with self._in_session:
                self._incoming.write(data)
        return count

    def _unencrypted(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("under TLS, use sendall and recv_into")

    send = sendto = sendmsg = sendfile = recv = recvmsg = dup = _unencrypted  # type: ignore[assignment]

    def _shake_hands(self) -> None:
        while True:
            try:
                self._session.do_handshake()
                return super().sendall(self._outgoing.read())
            except ssl.SSLWantReadError:
                if self._outgoing.pending:
                    super().sendall(self._outgoing.read())
                self._fetch_record()

    def _hang_up(self) -> None:
        """The alert says why. Closing with bytes unread would reset the connection, and lose it."""
        with self, contextlib.suppress(OSError):
            super().sendall(self._outgoing.read())
            self.settimeout(0)
            super().recv(_CHUNK_BYTES)

    def _open_into(self, target: memoryview) -> int:
        count = 0
        with self._in_session, contextlib.suppress(ssl.SSLWantReadError):
            while count < len(target) and (self._incoming.pending or self._session.pending()):
                rest = target[count : count + _RECORD_BYTES]
                if not (more := self._session.read(len(rest), rest)):
                    raise ConnectionResetError
                count += more  # type: ignore[operator]
        return count

    def _fetch_record(self) -> None:
        header = self._fetch(_RECORD_HEADER.size)
        kind, version, size = _RECORD_HEADER.unpack(header)
        if kind not in _RECORD_TYPES or version >> 8 != 3:
            raise ConnectionError("the other end does not use TLS")
        record = header + self._fetch(size)
        with self._in_session:
            self._incoming.write(record)

    def _fetch(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := super().recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return data
