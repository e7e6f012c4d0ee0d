"""Sessions of one worker, on a thread of this process, for whatever no pipeline holds."""

import functools
import itertools
import math

from distrt.config import Config
from distrt.driver.cluster.inprocess import InProcessCluster
from distrt.driver.counters import Counters
from distrt.driver.session import Session
from distrt.driver.state.store import Store

# One worker cannot wait on another or die alone.
_CONFIG = Config(
    stages=1,
    microbatches=1,
    batch_axis=None,
    timeout=math.inf,
    max_failures=0,
)
_SEEDS = itertools.count(1 << 62)  # far from those that people give to pipelines


def new_counters() -> Counters:
    """With a random stream that no other layer has, and that the same script gives again."""
    return Counters(next(_SEEDS))


def local_session(store: Store, device: str = "cpu", counters: Counters | None = None) -> Session:
    open_cluster = functools.partial(InProcessCluster, _CONFIG, device)
    return Session(store, _CONFIG, open_cluster, counters or Counters(0))
