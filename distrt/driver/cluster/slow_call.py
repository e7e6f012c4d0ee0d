"""Show what the workers say they are doing, while the driver waits for a slow call."""

import contextlib
import time
from collections.abc import Sequence

from distrt import progress
from distrt.protocol import Status


class SlowCall:
    """It adds to the caller's task. A call that has none is shown only while kernels compile."""

    def __init__(self, began: float) -> None:
        self._own_task = contextlib.ExitStack()
        self._looked = began
        self._moved = 0
        self._kernels: int | None = None

    def look(self, statuses: Sequence[Status]) -> None:
        moved = max(self._moved, sum(status.moved_bytes for status in statuses))
        progress.count_bytes(moved - self._moved)
        kernels = max((status.kernels for status in statuses), default=self._kernels)
        has_more = self._kernels not in (None, kernels)
        if has_more or any(status.is_compiling for status in statuses):
            self._show_kernels(kernels)
        else:
            self._hide_kernels()
        self._moved, self._kernels, self._looked = moved, kernels, time.monotonic()

    def close(self) -> None:
        """The caller counts the bytes for good, once it knows which were moved."""
        progress.count_bytes(-self._moved)
        self._hide_kernels()

    def _show_kernels(self, number: int | None) -> None:
        if (task := progress.current()) is None:
            task = self._own_task.enter_context(progress.task("Preparing the workers"))
            task.began = self._looked
        task.note = f"compiling kernel {number}"

    def _hide_kernels(self) -> None:
        if task := progress.current():
            task.note = ""
        self._own_task.close()
