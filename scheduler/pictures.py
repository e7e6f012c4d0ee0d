"""Draw timelines. They show numbers and distrt's own words only, so nothing needs escaping."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from distrt.plan import Span
from distrt.schedule import Phase

Timelines: TypeAlias = Mapping[str, Sequence[Span]]
"""By title. Each counts seconds from the start of its call."""

_COLUMNS = 88
_COLOURS = {Phase.FORWARD: "#9ecae9", Phase.BACKWARD: "#f6b26b", Phase.WEIGHT: "#a8d5a2"}
_WIDTH, _LEFT, _RIGHT, _LANE, _HEADING = 960, 76, 24, 26, 30


def idle_share(spans: Sequence[Span]) -> float:
    """Of the workers' time between the first pass's start and the last one's end."""
    length = max(span.end for span in spans) - min(span.start for span in spans)
    busy = sum(span.end - span.start for span in spans)
    return max(0.0, 1 - busy / (length * len(_workers(spans)))) if length else 0.0


def as_text(spans: Sequence[Span]) -> list[str]:
    """A line for each worker. A pass begins with its capital letter, and idle time is dots."""
    scale = _COLUMNS / max(span.end for span in spans)
    lines = {worker: ["."] * _COLUMNS for worker in _workers(spans)}
    for span in spans:
        first, last = (min(_COLUMNS, round(time * scale)) for time in (span.start, span.end))
        lines[span.worker][first:last] = (span.action.phase[0] * (last - first)).capitalize()
    width = len(str(max(lines)))
    return [f"worker {worker:>{width}} {''.join(line)}" for worker, line in lines.items()]


def as_trace(timelines: Timelines) -> dict[str, Any]:
    """Chrome's trace events, with a process for each timeline and a thread for each worker."""
    events: list[dict[str, Any]] = []
    for pid, (title, spans) in enumerate(timelines.items()):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        events += [
            {
                "ph": "M",
                "name": "thread_name",
                "pid": pid,
                "tid": w,
                "args": {"name": f"worker {w}"},
            }
            for w in _workers(spans)
        ]
        events += [
            {
                "ph": "X",
                "name": f"{span.action.phase} {span.action.microbatch}",
                "cat": str(span.action.phase),
                "pid": pid,
                "tid": span.worker,
                "ts": span.start * 1e6,
                "dur": (span.end - span.start) * 1e6,
                "args": {"stage": span.action.stage, "microbatch": span.action.microbatch},
            }
            for span in spans
        ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def as_svg(timelines: Timelines) -> str:
    length = max(span.end for spans in timelines.values() for span in spans)
    scale = (_WIDTH - _LEFT - _RIGHT) / length
    parts, top = [], 0
    for title, spans in timelines.items():
        end = max(span.end for span in spans)
        heading = f"{title}: {end * 1e3:,.1f} ms, {idle_share(spans):.0%} idle"
        parts.append(f'<text x="8" y="{top + 21}" font-weight="bold">{heading}</text>')
        lanes = {w: top + _HEADING + row * _LANE for row, w in enumerate(_workers(spans))}
        for worker, y in lanes.items():
            parts.append(f'<text x="8" y="{y + 16}">worker {worker}</text>')
            parts.append(_box(_LEFT, y, end * scale, "#eee", "idle"))
        for span in spans:
            parts += _pass(span, lanes[span.worker], scale)
        top += _HEADING + len(lanes) * _LANE
    for index, (phase, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 110 * index
        parts.append(f'<rect x="{x}" y="{top + 10}" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="{top + 20}">{phase}</text>')
    parts.append(f'<text x="{_LEFT + 330}" y="{top + 20}">Numbers are micro-batches.</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top + 32}" '
        f'width="{_WIDTH}" style="max-width:100%" font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _pass(span: Span, y: int, scale: float) -> Iterator[str]:
    x, width, label = span.start * scale, (span.end - span.start) * scale, span.action.microbatch
    hint = f"{span.action}: {(span.end - span.start) * 1e3:.3g} ms"
    yield _box(_LEFT + x, y, width, _COLOURS[span.action.phase], hint)
    if width > 8 * len(str(label)):
        place = f'x="{_LEFT + x + width / 2:.1f}" y="{y + 16}"'
        yield f'<text {place} text-anchor="middle" pointer-events="none">{label}</text>'


def _box(x: float, y: int, width: float, colour: str, hint: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_LANE - 3}" fill="{colour}" '
        f'stroke="white" stroke-width="{min(1.0, width / 4):.1f}"><title>{hint}</title></rect>'
    )


def _workers(spans: Sequence[Span]) -> list[int]:
    return sorted({span.worker for span in spans})
