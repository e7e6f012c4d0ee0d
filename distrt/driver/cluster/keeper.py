"""The actor that makes placement groups for a task or an actor. It is sent by value.

Ray keeps a group until its job ends, even if the task or actor that made it is killed. Only a
detached actor takes its groups with it. So this is one, and it ends when its master does.
"""

import contextlib
import threading
from typing import Any

import psutil
import ray


class Keeper:
    def __init__(self, master: int) -> None:
        """`master` is a process of this node, so the loss of the node ends both."""
        itself = ray.get_runtime_context().current_actor

        def follow() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(master).wait()
            ray.kill(itself)

        threading.Thread(target=follow, daemon=True).start()

    def make_group(self, **options: Any) -> Any:
        return ray.util.placement_group(**options)
