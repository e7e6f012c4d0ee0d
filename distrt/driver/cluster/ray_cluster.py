"""Workers as Ray actors. Ray places, watches and commands them, but carries no activations."""

from __future__ import annotations

import contextlib
import itertools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError
from ray.util.metrics import Gauge

from distrt.config import Config
from distrt.driver.cluster import bootstrap
from distrt.driver.cluster.channels import Channels
from distrt.driver.cluster.interface import WorkerInfo
from distrt.driver.cluster.ray_placement import await_room, create_actors, find_worker_specs
from distrt.driver.cluster.ray_session import ray_session
from distrt.driver.cluster.resources import WorkerSpec, devices_of
from distrt.errors import ClusterError, WorkerLostError
from distrt.executable import Order, Status
from distrt.scheduler.cost import Device
from distrt.workers.actor import RemoteError
from distrt.workers.transport import shm
from distrt.workers.transport.channel import Channel
from distrt.workers.transport.mesh import Listener
from distrt.workers.watch import Watch

_STATUS_SECONDS = 1.0
_LEAST_START_SECONDS = 120.0  # a short `timeout` is meant for steps, not for starting Python
# Ray's object store frees lazily, and each page that a worker has touched stays resident in it.
_BY_CHANNEL = ("run", "measure", "write", "read")
_LONGEST_WAIT = 1e6  # seconds; Ray and sockets cannot count to infinity


class RayCluster:
    def __init__(self, config: Config) -> None:
        timeout = min(config.timeout, _LONGEST_WAIT)
        self._timeout = max(timeout, _LEAST_START_SECONDS)
        self._actors: list[Any] = []
        self._channels: Channels | None = None
        self._forgotten: list[Any] = []
        self._gauges: dict[str, Any] = {}
        self._seats, self._session = contextlib.ExitStack(), contextlib.ExitStack()
        with self._session:
            self._is_private = self._session.enter_context(ray_session(config.cluster, timeout))
            self.driver_node: str = ray.get_runtime_context().get_node_id()
            self._session.callback(lambda: self._seats.close())
            self.restart(config, None)
            self._session = self._session.pop_all()

    def restart(self, config: Config, count: int | None) -> None:
        self._seats.close()
        with self._seats:
            seats = find_worker_specs(config, self._is_private, count)
            self._place(seats, config)
            self._start(seats, config)
            self._seats = self._seats.pop_all()

    def submit(self, worker: int, order: Order) -> Any:
        if self._channels and order.command[0] in _BY_CHANNEL:
            return self._channels.submit(worker, order)
        return self._actors[worker].work.remote("execute", order)

    def wait(self, handles: Sequence[Any], seconds: float) -> list[Any] | None:
        if self._channels and handles and isinstance(handles[0], tuple):
            return self._channels.wait(handles, seconds)
        try:
            return list(ray.get(list(handles), timeout=seconds))
        except RayTaskError as error:
            if not isinstance(error.cause, RemoteError):
                raise ClusterError(f"a worker failed: {error}") from None
            failure = error.cause.unwrapped()
        except GetTimeoutError:
            return None
        except RayActorError as error:
            ids = [actor._actor_id.hex() for actor in self._actors]
            name = f"worker {ids.index(error.actor_id)}" if error.actor_id in ids else "a worker"
            raise WorkerLostError(f"{name} died, and its parameters with it") from error
        except RayError as error:
            raise ClusterError(f"Ray failed: {error}") from error
        raise failure

    def statuses(self) -> list[Status | None]:
        handles = [actor.control.remote("status") for actor in self._actors]
        ready, _ = ray.wait(handles, num_returns=len(handles), timeout=_STATUS_SECONDS)
        statuses: list[Status | None] = [None] * len(handles)
        for handle in ready:
            with contextlib.suppress(RayError):
                statuses[handles.index(handle)] = ray.get(handle)
        return statuses

    def abort(self, attempt: int, handles: Sequence[Any]) -> None:
        if self._channels:
            self._channels.abandon(attempt)
        self._forget([actor.control.remote("abort", attempt) for actor in self._actors])
        self._forget([handle for handle in handles if not isinstance(handle, tuple)])

    def publish(self, name: str, value: float, worker: int | None = None) -> None:
        if name not in self._gauges:
            self._gauges[name] = Gauge(f"distrt_{name}", name.replace("_", " "), ("worker",))
        self._gauges[name].set(value, {"worker": "all" if worker is None else str(worker)})

    def close(self) -> None:
        self._session.close()

    def _forget(self, handles: Sequence[Any]) -> None:
        """Ray would print the error of a call that nobody has looked at."""
        self._forgotten += handles
        ready, self._forgotten = (
            ray.wait(self._forgotten, num_returns=len(self._forgotten), timeout=0)
            if self._forgotten
            else ([], [])
        )
        for handle in ready:
            with contextlib.suppress(RayError):
                ray.get(handle)

    def _place(self, seats: Sequence[WorkerSpec], config: Config) -> None:
        bundles = [dict(seat.resources) for seat in seats]
        group = ray.util.placement_group(bundles, strategy=config.placement.upper())
        self._seats.callback(self._vacate, group)
        await_room(group, bundles, min(config.timeout, _LONGEST_WAIT), self._is_private)
        self._actors.extend(create_actors(group, bundles))

    def _vacate(self, group: Any) -> None:
        actors, channels, self._actors, self._channels = self._actors, self._channels, [], None
        if channels:
            channels.close()
        if ray.is_initialized():  # the user may have shut it down already
            self._forget([])
            for actor in actors:
                ray.kill(actor)
            ray.util.remove_placement_group(group)

    def _load_code(self) -> tuple[Sequence[str], Sequence[str], Sequence[list[str]]]:
        """Have every actor run this distrt. Returns their nodes, hosts and GPUs."""
        environment = {"HOME": str(Path.home())} if self._is_private else {}
        actors, files = self._actors, bootstrap.package_files()
        ours, versions = bootstrap.fingerprint(files), bootstrap.versions()
        surveys = self._gather([actor.survey.remote() for actor in actors])
        codes, libraries, nodes, hosts, gpus = zip(*surveys, strict=True)
        for host, found in zip(hosts, libraries, strict=True):
            if faults := bootstrap.mismatches(versions, found):
                raise ClusterError(f"the node {host} cannot run this driver: {'; '.join(faults)}")
        code = bootstrap.archive(files) if set(codes) != {ours} else None
        self._gather(
            [
                actor.start.remote(ours, None if theirs == ours else code, environment)
                for actor, theirs in zip(actors, codes, strict=True)
            ]
        )
        return nodes, hosts, gpus

    def _start(self, seats: Sequence[WorkerSpec], config: Config) -> None:
        (nodes, hosts, gpus), count = self._load_code(), len(seats)
        # Ray shows each actor its own GPU alone, which is therefore always number 0.
        devices = ["cpu" if seat.device == "cpu" else "gpu:0" for seat in seats]
        opened = self._each("open", devices, [seat.threads for seat in seats])
        self._link(nodes, hosts)
        pids, threads, hardware, memory = zip(*opened, strict=True)
        self.workers: Sequence[WorkerInfo] = [
            WorkerInfo(pids[i], nodes[i], f"gpu:{gpus[i][0]}" if gpus[i] else "cpu", threads[i])
            for i in range(count)
        ]
        shares = [
            s.resources.get("GPU", 1 / nodes.count(n)) for s, n in zip(seats, nodes, strict=True)
        ]
        kinds = [
            (s.device, threads[i], hardware[i], memory[i] * shares[i]) for i, s in enumerate(seats)
        ]
        self.devices: Sequence[Device] = devices_of(config, kinds)
        is_flexible = self._is_private and config.threads == "auto" and not config.resources
        self.cores = int(ray.cluster_resources()["CPU"]) * (is_flexible and not any(gpus))
        if set(nodes) == {self.driver_node} and shm.is_available():
            self._open_channels(nodes[0], hosts[0])

    def _link(self, nodes: Sequence[str], hosts: Sequence[str]) -> None:
        count = len(nodes)
        addresses = self._each("listen", nodes, hosts, [len(set(nodes)) > 1] * count)
        shared = (addresses, secrets.token_bytes(32), self._timeout)
        linked = self._each("connect", range(count), *([one] * count for one in shared))
        links, rendezvous, background = zip(*linked, strict=True)
        self.rendezvous, self.sends_in_background = any(rendezvous), any(background)
        self.links = {  # a GPU's end has the fuller name
            (a, b): max(links[a][b], links[b][a], key=len)
            for a, b in itertools.combinations(range(count), 2)
        }

    def _open_channels(self, node: str, host: str) -> None:
        count, secret = len(self._actors), secrets.token_bytes(32)
        theirs = self._each("listen", [node] * count, [host] * count, [False] * count)
        channels: list[Channel] = []
        for actor, address in zip(self._actors, theirs, strict=True):
            listener = Listener(node, host, has_remote_peers=False)
            addresses = [address, listener.address]
            serving = actor.work.remote("serve", addresses, secret, self._timeout)
            channels += listener.connect(
                1, addresses, secret, Watch(), self._timeout, Channel
            ).values()
            self._gather([serving])
        self._channels = Channels(channels)

    def _each(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        calls = zip(self._actors, *arguments, strict=True)
        return self._gather([actor.work.remote(method, *rest) for actor, *rest in calls])

    def _gather(self, handles: Sequence[Any]) -> list[Any]:
        try:
            results = self.wait(handles, self._timeout)
        except Exception:
            self._forget(handles)
            raise
        if results is None:
            raise ClusterError(f"the workers did not start within {self._timeout:g} s")
        return results
