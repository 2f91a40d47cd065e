"""The README's chart: the time of a decode step, as SVG bars."""

from typing import Any
from xml.sax.saxutils import escape

from scripts.benchmarks import cases

_LABELS, _BARS, _WIDTH, _LINE = 200, 420, 760, 18
_COLOURS = {cases.OURS: "#0b6bcb", cases.FLOOR: "#444"}


def draw(results: list[dict[str, Any]], device: str) -> str:
    """Each workload has a scale of its own, on which its slowest bar is full."""
    parts, y = [_text(12, 24, f"Microseconds a greedy decode step on an {device}. Less is better.", "bold")], 36
    plain = [
        row for row in results if "error" not in row and not row["who"].startswith((f"{cases.OURS},", f"{cases.OURS} "))
    ]
    for workload in (cases.decoding(*row) for row in cases.DECODING):
        times = {row["who"]: row["microseconds"] for row in plain if row["workload"] == workload}
        if not times:
            continue
        y += _LINE + 8
        parts.append(_text(12, y, workload.removeprefix("decode "), "bold"))
        for who in sorted(times, key=times.__getitem__, reverse=True):
            y += _LINE
            length, colour = round(_BARS * times[who] / max(times.values())), _COLOURS.get(who, "#b8bec6")
            parts.append(f'<rect x="{_LABELS}" y="{y - 11}" width="{length}" height="13" fill="{colour}"/>')
            weight = "bold" if who == cases.OURS else "normal"
            parts += [_text(12, y, who, weight), _text(_LABELS + length + 6, y, f"{times[who]:,.0f}", weight)]
    size = f'width="{_WIDTH}" height="{y + _LINE}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: int, y: int, words: str, weight: str) -> str:
    return f'<text x="{x}" y="{y}" font-weight="{weight}">{escape(words)}</text>'
