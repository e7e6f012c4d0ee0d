"""Say which links and collectives a plan uses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from distrt.errors import format_bytes
from distrt.executable import Exchange, Executable, Means
from distrt.scheduler.choice import Target
from distrt.scheduler.lowering.collectives import Timed
from distrt.scheduler.report.pictures import format_seconds


def describe_traffic(
    executable: Executable, collectives: Sequence[Timed], target: Target
) -> Iterator[str]:
    pairs = {(w, peer) for w, plan in executable.workers.items() for peer in plan.backlog}
    for a, b in sorted({(min(pair), max(pair)) for pair in pairs}):
        if a != b and (name := target.network.route(a, b).name):
            yield f"workers {a} and {b} are linked by {name}"
    kinds: dict[tuple[tuple[int, ...], Exchange, Means], list[Timed]] = defaultdict(list)
    for timed in collectives:
        one = timed.collective
        kinds[tuple(sorted(one.group)), one.exchange, one.means].append(timed)
    for (group, exchange, means), some in sorted(kinds.items()):
        nbytes, seconds = sum(one.nbytes for one in some), sum(one.end - one.start for one in some)
        yield (
            f"workers {', '.join(map(str, group[:-1]))} and {group[-1]} {exchange} "
            f"{format_bytes(nbytes)} by {means}, in {format_seconds(seconds)}"
        )
