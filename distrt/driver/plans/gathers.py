"""Make weights whole again on all their workers, after each has updated only its share."""

from collections.abc import Callable, Iterator, Sequence

from cachetools import LRUCache

from distrt.driver.cluster.rpc import RpcClient
from distrt.driver.state.store import Store
from distrt.protocol import Evict, Execute, Install
from distrt.scheduler.choice import Target
from distrt.scheduler.lowering.collectives import gathering

_CACHED_PLANS = 16  # one for each set of tensors that is updated between two calls


class Gathers:
    """A gather is a plan with only collectives. It changes no share, so it can be repeated."""

    def __init__(self, rpc: RpcClient, numbers: Iterator[int]) -> None:
        self._rpc, self._numbers = rpc, numbers
        self._installed: LRUCache[tuple[frozenset[str], int], tuple[int, Sequence[int]]]
        self._installed = LRUCache(_CACHED_PLANS)

    def run(self, store: Store, target: Callable[[], Target]) -> None:
        key = frozenset(store.scattered), store.placements
        if key not in self._installed:
            self._installed[key] = self._install(store, target())
        number, workers = self._installed[key]
        self._rpc.call(dict.fromkeys(workers, Execute(number, 0, (), False, {}, 0, 1.0, None, {})))
        store.scattered.clear()

    def _install(self, store: Store, target: Target) -> tuple[int, Sequence[int]]:
        if len(self._installed) == self._installed.maxsize:
            _, (oldest, workers) = self._installed.popitem()
            self._rpc.queue(workers, Evict(oldest))
        names, number = sorted(store.scattered), next(self._numbers)
        dtypes = {name: store[name].type.dtype for name in names}
        plans = gathering(dtypes, {name: store[name].placement for name in names}, target)
        self._rpc.call({worker: Install(number, plan) for worker, plan in plans.items()})
        return number, tuple(plans)
