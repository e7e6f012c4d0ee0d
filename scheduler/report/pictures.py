"""Draw timelines. They show numbers and distrt's own words only, so nothing needs escaping."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from distrt.executable import Span
from distrt.schedule import Phase

Timelines: TypeAlias = Mapping[str, Sequence[Span]]
"""By title. Each counts seconds from the start of its call."""

_COLUMNS = 88
_NAMES = {Phase.FORWARD: "forward", Phase.BACKWARD: "backward", Phase.WEIGHT: "weight gradients"}
_COLOURS = {  # neighbouring stages of one worker take turns at the two shades
    Phase.FORWARD: ("#9ecae9", "#5b9fd4"),
    Phase.BACKWARD: ("#f9c48b", "#e8893a"),
    Phase.WEIGHT: ("#b5ddb0", "#68b060"),
}
_IDLE = "#e8e8e8"
_WIDTH, _LEFT, _RIGHT, _LANE, _HEADING = 960, 84, 32, 26, 30


def idle_share(spans: Sequence[Span]) -> float:
    """Of the workers' time between the first pass's start and the last one's end."""
    length = max(span.end for span in spans) - min(span.start for span in spans)
    busy = sum(span.end - span.start for span in spans)
    return max(0.0, 1 - busy / (length * len(_workers(spans)))) if length else 0.0


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e3:.3f} ms"


def as_text(spans: Sequence[Span]) -> list[str]:
    """A line for each worker. A pass begins with its capital letter, and idle time is dots."""
    scale = _COLUMNS / max(span.end for span in spans)
    lines = {worker: ["."] * _COLUMNS for worker in _workers(spans)}
    for span in spans:
        first, last = (min(_COLUMNS, round(time * scale)) for time in (span.start, span.end))
        lines[span.worker][first:last] = (span.action.phase[0] * (last - first)).capitalize()
    width = len(str(max(lines)))
    key = ", ".join(f"{phase[0].upper()} {_NAMES[phase]}" for phase in _phases(spans))
    drawn = [f"worker {worker:>{width}} {''.join(line)}" for worker, line in lines.items()]
    return [*drawn, f"{'':{width + 8}}{key}, . idle"]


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
    every = [span for spans in timelines.values() for span in spans]
    length = max(span.end for span in every)
    scale = (_WIDTH - _LEFT - _RIGHT) / length
    parts, top = [], 0
    for title, spans in timelines.items():
        end = max(span.end for span in spans)
        heading = f"{title}: {format_seconds(end)}, {idle_share(spans):.0%} idle"
        parts.append(f'<text x="8" y="{top + 21}" font-weight="bold">{heading}</text>')
        lanes = {w: top + _HEADING + row * _LANE for row, w in enumerate(_workers(spans))}
        for worker, y in lanes.items():
            parts.append(f'<text x="8" y="{y + 16}">worker {worker}</text>')
            parts.append(_box(_LEFT, y, end * scale, _IDLE, "idle"))
            own = [span for span in spans if span.worker == worker]
            stages = sorted({span.action.stage for span in own})
            for span in own:
                parts += _pass(span, y, scale, shade=stages.index(span.action.stage) % 2)
        top += _HEADING + len(lanes) * _LANE
    parts += [*_time_axis(length, scale, top + 2), *_key(every, top + 44)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top + 54}" '
        f'width="{_WIDTH}" style="max-width:100%" font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _time_axis(seconds: float, scale: float, y: int) -> Iterator[str]:
    power = 10 ** math.floor(math.log10(seconds / 8))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= seconds / 8)
    yield f'<path d="M{_LEFT} {y}H{_WIDTH - _RIGHT}" stroke="#888"/>'
    for index in range(int(seconds / step) + 1):
        x, label = f"{_LEFT + index * step * scale:.1f}", f"{index * step * 1e3:,.8g} ms"
        yield f'<path d="M{x} {y}v4" stroke="#888"/>'
        yield f'<text x="{x}" y="{y + 17}" text-anchor="middle" fill="#555">{label}</text>'


def _key(spans: Sequence[Span], y: int) -> Iterator[str]:
    x, entries = _LEFT, {_NAMES[phase]: _COLOURS[phase][0] for phase in _phases(spans)}
    for name, colour in (entries | {"idle": _IDLE}).items():
        yield f'<rect x="{x}" y="{y - 10}" width="12" height="12" fill="{colour}"/>'
        yield f'<text x="{x + 17}" y="{y}">{name}</text>'
        x += 40 + 7 * len(name)
    shares = len({(span.worker, span.action.stage) for span in spans}) > len(_workers(spans))
    darker = " A worker's second stage is darker." * shares
    yield f'<text x="{x}" y="{y}" fill="#555">Numbers are micro-batches.{darker}</text>'


def _pass(span: Span, y: int, scale: float, shade: int) -> Iterator[str]:
    x, width, label = span.start * scale, (span.end - span.start) * scale, span.action.microbatch
    hint = f"{span.action}: {format_seconds(span.end - span.start)}"
    yield _box(_LEFT + x, y, width, _COLOURS[span.action.phase][shade], hint)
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


def _phases(spans: Sequence[Span]) -> list[Phase]:
    used = {span.action.phase for span in spans}
    return [phase for phase in Phase if phase in used]
