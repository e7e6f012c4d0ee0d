"""Workers as threads of the driver."""

import contextlib
import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from threadpoolctl import threadpool_limits

from distrt.config import Config
from distrt.driver.cluster.interface import WorkerInfo
from distrt.driver.cluster.resources import (
    asks_for_gpu,
    cpu_share,
    devices_of,
    per_worker,
    worker_count,
)
from distrt.errors import ConfigError
from distrt.host import usable_cores
from distrt.kernels.cuda.backend import CudaBackend, device_count
from distrt.protocol import Order, Status
from distrt.scheduler.cost import Device
from distrt.scheduler.network import Network, Route
from distrt.workers.transport.inprocess import OnDemand, QueueLink, connect_threads
from distrt.workers.transport.link import Link
from distrt.workers.transport.staged import StagedLink, staged_name
from distrt.workers.watch import Watch
from distrt.workers.worker import Worker, open_backend


def local_devices(config: Config, place: str, available: int = 0) -> list[str]:
    """One device for each worker. GPUs are dealt out in turn; "auto" means the layer's `place`."""
    if config.device == "auto":
        return [place] * worker_count(config, available)
    gpus = device_count() if asks_for_gpu(config) else 0
    kinds = per_worker(config, "device", worker_count(config, available or gpus))
    cards = itertools.cycle(range(gpus))
    return [kind if kind == "cpu" else f"gpu:{next(cards)}" for kind in kinds]


def _staged(links: dict[int, Link], backend: CudaBackend) -> dict[int, Link]:
    return OnDemand(lambda peer: StagedLink(links[peer], backend))


def _route(devices: Sequence[str], *pair: int) -> Route:
    is_on_host = all(devices[worker] == "cpu" for worker in pair)
    return Route(QueueLink.name if is_on_host else staged_name(QueueLink.name))


_LIMITS: list[threadpool_limits] = []  # the first, which knows the limits before it
_USERS: list[int] = []  # the threads of each open cluster
_LOCK = threading.RLock()


@contextlib.contextmanager
def _blas_threads(count: int) -> Iterator[None]:
    """The limit is the whole process's, and clusters may close in any order."""
    with _LOCK:
        limit = threadpool_limits(count)
        _LIMITS[:] = _LIMITS or [limit]
        _USERS.append(count)
    try:
        yield
    finally:
        with _LOCK:
            _USERS.remove(count)
            if _USERS:
                threadpool_limits(_USERS[-1])
            else:
                _LIMITS.pop().restore_original_limits()


@dataclass(slots=True)
class _Answer:
    """Waiting for a `Future` takes as long as a small step does."""

    is_ready: bool = False
    result: Any = None
    error: BaseException | None = None


class _WorkerThread:
    """Unlike an executor's, it still works while Python exits, and does not hold the exit up."""

    def __init__(self, worker: Worker, news: SimpleQueue[None]) -> None:
        self._orders: SimpleQueue[tuple[Order, _Answer] | None] = SimpleQueue()
        self._worker, self._news, self._is_started = worker, news, False

    def submit(self, order: Order) -> _Answer:
        if not self._is_started:
            self._is_started = True
            threading.Thread(target=self._serve, name="distrt worker", daemon=True).start()
        self._orders.put((order, answer := _Answer()))
        return answer

    def close(self) -> None:
        self._orders.put(None)

    def _serve(self) -> None:
        while item := self._orders.get():
            try:
                item[1].result = self._worker.execute(item[0])
            except BaseException as error:
                item[1].error = error
            item[1].is_ready = True
            del item  # or its arrays would stay until the next order
            self._news.put(None)


def _share(device: str, memory: int, workers: int) -> float:
    return cpu_share(memory, workers, 0, has_driver=True) if device == "cpu" else memory / workers


class InProcessCluster:
    cores = 0
    driver_node = "inprocess"

    def __init__(self, config: Config, place: str) -> None:
        if config.resources is not None or config.placement != "pack":
            raise ConfigError("resources and placement need Ray, but cluster is 'inprocess'")
        if isinstance(config.threads, tuple) and len(set(config.threads)) > 1:
            raise ConfigError("threads: workers in one process share BLAS, so expected one number")
        self._place = place
        self._start(config)

    def _start(self, config: Config, available: int = 0) -> None:
        devices = local_devices(config, self._place, available)
        described = []
        self._watches = [Watch() for _ in devices]
        self._workers: list[Worker] = []
        self.wanted, self.network = len(devices), Network(partial(_route, devices))
        for index, links in enumerate(connect_threads(self._watches)):
            backend = open_backend(devices[index])
            described.append(backend.describe())
            if isinstance(backend, CudaBackend):
                links = _staged(links, backend)
            self._workers.append(Worker(index, backend, links, self._watches[index]))
        self._news: SimpleQueue[None] = SimpleQueue()  # that some answer is ready
        self._threads = [_WorkerThread(worker, self._news) for worker in self._workers]
        self._cleanup = contextlib.ExitStack()
        threads = per_worker(config, "threads", 1)[0]
        if threads == "auto":
            threads = max(1, usable_cores() // len(devices))
        if config.threads != "auto" or len(devices) > 1:  # a lone worker leaves BLAS as it is
            self._cleanup.enter_context(_blas_threads(threads))
        self.workers: Sequence[WorkerInfo] = [
            WorkerInfo(os.getpid(), self.driver_node, device, threads) for device in devices
        ]
        sharers = Counter(devices)
        kinds = [
            (device[:3], threads, hardware, _share(device, memory, sharers[device]))
            for device, (hardware, memory) in zip(devices, described, strict=True)
        ]
        self.devices: Sequence[Device] = devices_of(config, kinds)

    def submit(self, worker: int, order: Order) -> Any:
        return self._threads[worker].submit(order)

    def wait(self, handles: Sequence[Any], seconds: float) -> list[Any] | None:
        deadline = time.monotonic() + seconds
        while True:
            while not self._news.empty():
                self._news.get()
            are_ready = all(handle.is_ready for handle in handles)  # and so have their errors
            for handle in handles:
                if handle.error is not None:
                    raise handle.error
            if are_ready:
                return [handle.result for handle in handles]
            try:
                self._news.get(timeout=max(0.0, deadline - time.monotonic()))
            except Empty:
                return None

    def statuses(self) -> list[Status | None]:
        return [worker.status() for worker in self._workers]

    def abort(self, attempt: int, handles: Sequence[Any]) -> None:
        for watch in self._watches:
            watch.abort(attempt)

    def restart(self, config: Config, count: int, seconds: float) -> None:
        self.close()
        self._start(config, count)

    def keep(self, count: int) -> None:
        """Threads reserve nothing, so idle ones stay."""

    def publish(self, name: str, value: float, worker: int | None = None) -> None:
        """Only Ray collects metrics."""

    def close(self) -> None:
        while self._threads:
            self._threads.pop().close()
        self._workers.clear()
        self._cleanup.close()
