"""Workers as threads of the driver."""

import contextlib
import os
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from threadpoolctl import threadpool_limits

from distrt.config import Config
from distrt.driver.cluster import WorkerInfo
from distrt.driver.seats import per_worker, usable_cores
from distrt.errors import ConfigError
from distrt.kernels.cuda.backend import CudaBackend, device_count
from distrt.plan import Order, Status
from distrt.workers.transport.inprocess import connect_threads
from distrt.workers.transport.staged import StagedLink
from distrt.workers.watch import Watch
from distrt.workers.worker import Worker, open_backend


def local_devices(config: Config, place: str) -> list[str]:
    """One device for each worker. GPUs are dealt out in turn; "auto" means the layer's `place`."""
    if config.device == "auto":
        return [place] * (config.worker_count or 1)
    gpus = device_count() if "gpu" in per_worker(config.device, 1) else 0
    kinds = per_worker(config.device, config.worker_count or gpus or 1)
    return [
        kind if kind == "cpu" else f"gpu:{kinds[:index].count('gpu') % gpus}"
        for index, kind in enumerate(kinds)
    ]


class InProcessCluster:
    rendezvous = False

    def __init__(self, config: Config, place: str) -> None:
        if config.resources is not None or config.placement != "pack":
            raise ConfigError("resources and placement need Ray, but cluster is 'inprocess'")
        if len(set(per_worker(config.threads, 1))) > 1:
            raise ConfigError("threads: workers in one process share BLAS, so expected one number")
        devices = local_devices(config, place)
        self._watches = [Watch() for _ in devices]
        self._workers: list[Worker] = []
        self.links: dict[tuple[int, int], str] = {}
        for index, links in enumerate(connect_threads(self._watches)):
            backend = open_backend(devices[index])
            if isinstance(backend, CudaBackend):
                links = {peer: StagedLink(link, backend) for peer, link in links.items()}
            self._workers.append(Worker(index, backend, links, self._watches[index]))
            for peer, link in links.items():  # a GPU's end has the fuller name
                pair = min(index, peer), max(index, peer)
                self.links[pair] = max(self.links.get(pair, ""), link.name, key=len)
        self._pools = [futures.ThreadPoolExecutor(1, "distrt worker") for _ in devices]
        self._cleanup = contextlib.ExitStack()
        threads = per_worker(config.threads, 1)[0]
        if threads == "auto":
            threads = usable_cores()
        else:
            self._cleanup.enter_context(threadpool_limits(threads))
        self.workers: Sequence[WorkerInfo] = [
            WorkerInfo(os.getpid(), "inprocess", device, threads, (index,))
            for index, device in enumerate(devices)
        ]

    def submit(self, worker: int, order: Order) -> Any:
        return self._pools[worker].submit(self._workers[worker].execute, order)

    def wait(self, handles: Sequence[Any], seconds: float) -> list[Any] | None:
        done, waiting = futures.wait(handles, seconds, futures.FIRST_EXCEPTION)
        for handle in handles:
            if handle in done:
                handle.result()
        return None if waiting else [handle.result() for handle in handles]

    def statuses(self) -> list[Status | None]:
        return [worker.status() for worker in self._workers]

    def abort(self, attempt: int) -> None:
        for watch in self._watches:
            watch.abort(attempt)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        self._workers.clear()
        self._cleanup.close()
