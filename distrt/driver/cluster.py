"""What the driver needs of a set of workers, wherever they run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from distrt.plan import Order, Status


@dataclass(frozen=True)
class WorkerInfo:
    """One worker. `peak_bytes` is measured: its process's memory, or what it holds on its GPU."""

    pid: int
    node_id: str
    device: str
    threads: int
    stages: tuple[int, ...]
    peak_bytes: int = 0


class Cluster(Protocol):
    workers: Sequence[WorkerInfo]
    links: dict[tuple[int, int], str]  # the kind between each pair, the lower index first
    rendezvous: bool  # whether some link blocks until both ends arrive

    def submit(self, worker: int, order: Order) -> Any:
        """Start a call, and return a handle for `wait`."""

    def wait(self, handles: Sequence[Any], seconds: float) -> list[Any] | None:
        """The results, or None if time ran out. An error is raised as soon as there is one."""

    def statuses(self) -> list[Status | None]:
        """None stands for a worker that does not answer."""

    def abort(self, attempt: int) -> None: ...

    def close(self) -> None: ...
