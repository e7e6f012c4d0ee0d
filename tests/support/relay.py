"""Stand between a pipeline's processes on loopback, and record what they send."""

import contextlib
import dataclasses
import socket
import threading

from distrt.workers.transport.stream import cut


class Relay(contextlib.ExitStack):
    """While `is_silent`, it does not pass on that a connection has closed."""

    def __init__(self):
        super().__init__()
        self.recordings, self.is_silent = [], False

    def before(self, address):
        """An address that leads to this one, for one caller."""
        if address.remote is None:
            return address
        server = self._keep(socket.create_server(("127.0.0.1", 0)))
        _in_background(self._accept, server, address.remote)
        return dataclasses.replace(address, remote=server.getsockname())

    def has_carried(self, array):
        return any(array.tobytes() in recording for recording in self.recordings)

    def _keep(self, connection):
        self.enter_context(connection)
        self.callback(cut, connection)
        return connection

    def _accept(self, server, remote):
        caller = self._keep(server.accept()[0])
        callee = self._keep(socket.create_connection(remote))
        _in_background(self._forward, caller, callee)
        self._forward(callee, caller)

    def _forward(self, source, target):
        self.recordings.append(recording := bytearray())
        try:
            while data := source.recv(1 << 16):
                recording += data
                target.sendall(data)
        finally:
            if not self.is_silent:
                cut(target)


def _in_background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()
