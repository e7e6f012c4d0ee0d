"""Say which links and collectives a plan uses."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from distrt.errors import format_bytes
from distrt.executable import Exchange, Executable, Means
from distrt.scheduler.choice import Target
from distrt.scheduler.lowering.collectives import Timed
from distrt.scheduler.lowering.meetings import Groups
from distrt.scheduler.report.pictures import format_seconds

_MOST_LINKS = 8  # of one kind, that are listed one by one
_MOST_WORKERS = 4


@dataclass(frozen=True)
class CollectiveSummary:
    """All of one group's collectives of one kind, in a call."""

    workers: tuple[int, ...]
    exchange: Exchange
    means: Means
    in_passes: bool  # or after them, as for gradients
    count: int
    nbytes: int  # of the whole arrays; a ring sends (N-1)/N of them, and twice that to all-reduce
    seconds: float


def inside_passes(executable: Executable, groups: Groups) -> Iterator[CollectiveSummary]:
    for worker, plan in executable.workers.items():
        for across, (members, means) in plan.groups.items():
            meetings = groups.sequence(plan, across) if worker == members[0] else []
            every = [one for _, some in meetings for one in some]
            for exchange in Exchange:
                if some := [one for one in every if one.exchange is exchange]:
                    nbytes = sum(one.whole.nbytes for one in some)
                    seconds = groups.seconds(worker, some)
                    yield CollectiveSummary(
                        members, exchange, means, True, len(some), nbytes, seconds
                    )


def after_passes(collectives: Sequence[Timed]) -> Iterator[CollectiveSummary]:
    kinds: dict[tuple[tuple[int, ...], Exchange, Means], list[Timed]] = defaultdict(list)
    for timed in collectives:
        one = timed.collective
        kinds[tuple(sorted(one.group)), one.exchange, one.means].append(timed)
    for kind, some in sorted(kinds.items()):
        nbytes, seconds = sum(one.nbytes for one in some), sum(one.end - one.start for one in some)
        yield CollectiveSummary(*kind, False, len(some), nbytes, seconds)


def describe_links(executable: Executable, target: Target) -> Iterator[str]:
    ends = {(w, peer) for w, plan in executable.workers.items() for peer in plan.backlog}
    pairs = sorted({(min(pair), max(pair)) for pair in ends if pair[0] != pair[1]})
    names = {pair: name for pair in pairs if (name := target.network.route(*pair).name)}
    counts = Counter(names.values())
    for (a, b), name in names.items():
        if counts[name] <= _MOST_LINKS:
            yield f"workers {a} and {b} are linked by {name}"
    for name, count in counts.items():
        if count > _MOST_LINKS:
            yield f"{count} pairs of workers are linked by {name}"


def describe_collectives(summaries: Sequence[CollectiveSummary]) -> Iterator[str]:
    """Groups that do the same share a line."""
    alike: dict[tuple[int, bool, str], list[CollectiveSummary]] = defaultdict(list)
    for one in summaries:
        arrays = f" in {one.count:,} arrays" * (one.in_passes and one.count > 1)
        what = f"{one.exchange} {format_bytes(one.nbytes)}{arrays} by {one.means}"
        alike[len(one.workers), one.in_passes, f"{what}, in {format_seconds(one.seconds)}"].append(
            one
        )
    for (*_, what), (first, *others) in alike.items():
        more = "does 1 more group" if len(others) == 1 else f"do {len(others)} more groups"
        line = f"workers {_listed(first.workers)} {what}" + f", as {more}" * bool(others)
        yield "inside passes, " * first.in_passes + line


def _listed(workers: Sequence[int]) -> str:
    words = list(map(str, workers))
    if len(workers) > _MOST_WORKERS:
        runs = itertools.groupby(enumerate(workers), lambda pair: pair[1] - pair[0])
        spans = [[worker for _, worker in run] for _, run in runs]
        words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in spans]
    if len(words) > _MOST_WORKERS + 1:
        words[2:-1] = ["..."]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
