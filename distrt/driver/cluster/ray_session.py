"""Join a Ray cluster, or start a private one that listens on loopback and contacts nobody."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from platformdirs import user_cache_path as cache_home
from ray._private import ray_constants

from distrt.errors import ClusterError

_LOCK = threading.RLock()


@dataclass
class _Session:
    """A connection that distrt made, which ends with its last user."""

    users: int = 0
    is_private: bool = False
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


_SESSION = _Session()
atexit.register(lambda: _SESSION.cleanup.close())


@contextlib.contextmanager
def ray_session(address: str | None, timeout: float) -> Iterator[bool]:
    """Be connected to Ray. Yields whether the cluster is a private one."""
    with _LOCK:
        if ray.is_initialized():
            _check_same_cluster(address)
        else:
            _connect(address or os.environ.get("RAY_ADDRESS") or "local", timeout)
        _SESSION.users += 1
    try:
        yield _SESSION.is_private
    finally:
        with _LOCK:
            _SESSION.users -= 1
            if not _SESSION.users:
                _SESSION.is_private = False
                _SESSION.cleanup.close()  # empty if the user connected


@contextlib.contextmanager
def local_environment(home: Path) -> Iterator[None]:
    """Within this, Ray processes bind to loopback, and ask and tell nobody anything.

    Even with usage statistics off, Ray queries the clouds' metadata addresses, unless its home
    holds the file that its cluster launcher writes.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir(mode=0o700, exist_ok=True)
    if not (token := home / ".ray" / "auth_token").exists():
        token.touch(mode=0o600)
        token.write_text(secrets.token_hex(32))
    variables = {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache_home()),
        "RAY_worker_niceness": "0",  # the user's work, at the user's priority
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",  # not a URL, so not even "opted out" is sent
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, on Linux too
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    # Ray read the last two when it was imported.
    constants: dict[str, Any] = {
        "ENABLE_RAY_CLUSTER": False,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    }
    with mock.patch.dict(os.environ, variables), mock.patch.multiple(ray_constants, **constants):
        yield


def _connect(address: str, timeout: float) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_keeping_sigterm_handler())
        try:
            if address == "local":
                _start_private(stack)
            else:
                _probe(address, timeout)
                stack.callback(ray.shutdown)  # which only disconnects from a cluster that it joined
                ray.init(address, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            action = "start Ray" if address == "local" else f"join the Ray cluster at {address}"
            raise ClusterError(f"cannot {action}: {error}") from error
        _SESSION.is_private, _SESSION.cleanup = address == "local", stack.pop_all()


def _start_private(stack: contextlib.ExitStack) -> None:
    # Ray's socket paths must be short, which those under TMPDIR often are not.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    scratch = tempfile.TemporaryDirectory(prefix="distrt", dir=parent, ignore_cleanup_errors=True)
    home = Path(stack.enter_context(scratch))
    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    stack.callback(tokens.reset_cache)
    stack.callback(ray.shutdown)
    with local_environment(home):
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=str(home))


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _probe(address: str, timeout: float) -> None:
    """Ray itself would retry a wrong address for minutes."""
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("expected host:port, 'auto', 'local' or 'inprocess'")
        socket.create_connection((parts.hostname, parts.port), timeout).close()


def _check_same_cluster(address: str | None) -> None:
    if address in (None, "auto") or "://" in str(address):
        return
    current = str(ray.get_runtime_context().gcs_address)
    same_port = current.rpartition(":")[2] == str(address).rpartition(":")[2]
    if not (_SESSION.is_private if address == "local" else same_port):
        raise ClusterError(
            f"cannot use the cluster {address!r}: this process is connected to the one at {current}"
        )
