"""The plan as users see it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StageSummary:
    worker: int
    first: int  # operation indices, as `cuts` takes them
    last: int
    begins_at: str
    parameters: tuple[str, ...]
    parameter_count: int
    seconds: float  # for all micro-batches
    sent_bytes: int


@dataclass(frozen=True, repr=False)
class Plan:
    """How one kind of call will run. Time and memory are estimates, not measurements."""

    stage_summaries: tuple[StageSummary, ...]
    microbatches: int
    schedule: str
    predicted_seconds: float
    peak_bytes: tuple[int, ...]  # of each worker: parameters, their state, and activations
    notes: tuple[str, ...] = ()

    @property
    def stages(self) -> int:
        return len(self.stage_summaries)

    @property
    def cuts(self) -> tuple[int, ...]:
        """The `cuts` setting that gives these stages."""
        return tuple(stage.first for stage in self.stage_summaries[1:])

    def __repr__(self) -> str:
        work = sum(stage.seconds for stage in self.stage_summaries)
        table = [
            ("stage", "worker", "operations", "begins at", "weights", "work", "memory", "sends")
        ]
        table += [
            (
                str(index),
                str(stage.worker),
                f"{stage.first}-{stage.last}",
                stage.begins_at,
                f"{stage.parameter_count:,}",
                f"{stage.seconds / work:.0%}",
                format_bytes(self.peak_bytes[stage.worker]),
                format_bytes(stage.sent_bytes),
            )
            for index, stage in enumerate(self.stage_summaries)
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        title = (
            f"{self.stages} stage{'s' * (self.stages > 1)}, "
            f"{self.microbatches} micro-batch{'es' * (self.microbatches > 1)}, {self.schedule}; "
            f"estimated {self.predicted_seconds * 1e3:.3g} ms a call"
        )
        rows = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        return "\n".join([title, *rows, *self.notes])


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
