"""Draw the ratios as bars from 1, on a logarithmic axis, with a mark at each target."""

import math
from html import escape

LEFT, STEP, LANE = 560, 80, 24  # the place of 1, the width of a doubling, the height of a row


def ratio_of(row):
    """A row of paired measurements brings the median of its ratios."""
    return row.get("ratio", row["peer_s"] / row["ours_s"])


def as_svg(rows):
    def place(ratio):
        return round(LEFT + STEP * math.log2(ratio), 1)

    bottom = 12 + LANE * len(rows)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for tick in (0.5, 1, 2, 4, 8):
        parts.append(f'<path d="M{place(tick)} 8V{bottom}" stroke="#ccc"/>')
        parts.append(
            f'<text x="{place(tick)}" y="{bottom + 14}" text-anchor="middle">{tick}x</text>'
        )
    for index, row in enumerate(rows):
        ratio, y = ratio_of(row), 12 + LANE * index
        start, end = sorted((LEFT, place(ratio)))
        label = escape(f"{row['work']} / {row['against']}".replace("`", ""))
        colour = "#4a90c2" if ratio >= 1 else "#e39a4f"
        parts += [
            f'<text x="8" y="{y + 13}">{label}</text>',
            f'<rect x="{start}" y="{y}" width="{end - start:.1f}" height="17" fill="{colour}"/>',
            f'<path d="M{place(row["target"])} {y - 2}v21" stroke="black" stroke-width="2"/>',
            f'<text x="{max(end, place(row["target"])) + 6}" y="{y + 13}">{ratio:.2f}</text>',
        ]
    parts.append(
        f'<text x="8" y="{bottom + 14}">Right of 1x is faster. Black marks are targets.</text>'
    )
    size = f'viewBox="0 0 900 {bottom + 22}" width="900" font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"
