"""What a worker's other thread may see of, and do to, the call that is running."""

from distrt.errors import DistrtError

POLL_SECONDS = 0.05  # the longest that a wait goes without looking for an abort


class AbortedError(DistrtError):
    """The driver gave the attempt up. It has a better error than this to report."""


class Watch:
    def __init__(self) -> None:
        self.attempt = 0
        self.progress = 0
        self.moved_bytes = 0
        self.collective_seconds = 0.0  # inside the pass that is running
        self.doing: object = None  # printed only if the step stalls
        self.waiting_for: int | None = None
        self.aborted = -1  # the latest attempt that the driver has given up

    def advance(self, doing: object, waiting_for: int | None = None) -> None:
        self.check()
        self.progress += 1
        self.doing, self.waiting_for = doing, waiting_for

    def abort(self, attempt: int) -> None:
        self.aborted = max(self.aborted, attempt)

    def is_aborted(self, attempt: int) -> bool:
        return attempt <= self.aborted

    def check(self) -> None:
        if self.attempt <= self.aborted:
            raise AbortedError(f"attempt {self.attempt} was aborted")
