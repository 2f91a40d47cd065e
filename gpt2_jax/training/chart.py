"""A run's training and validation loss, as an SVG that any browser shows."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

type Points = list[tuple[float, float]]  # (step, loss)

HEADER = '<svg xmlns="http://www.w3.org/2000/svg" class="gpt2-jax-loss" viewBox="0 0 720 400"'
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 690, 40, 350
_MOST_POINTS = 500
_SERIES = {"loss": ("training", "#2a6fbb"), "validation_loss": ("validation", "#d9640a")}


def loss_chart(records: Sequence[dict[str, Any]]) -> str:
    """From the lines of metrics.jsonl. In a long run, each point is the mean of several steps."""
    series = {name: _averaged([(r["step"], r[name]) for r in records if r.get(name) is not None]) for name in _SERIES}
    every = [point for points in series.values() for point in points] or [(0, 0)]
    steps = _ticks(0, max(max(step for step, _ in every), 5))
    losses = _ticks(min(loss for _, loss in every), max(loss for _, loss in every))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - losses[0]) / (losses[-1] - losses[0]), 1)

    shapes = [f'{HEADER} font-family="sans-serif" font-size="13">', '<rect width="720" height="400" fill="white"/>']
    for loss in losses:
        shapes.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#ddd"/>')
        shapes.append(_label(_LEFT - 8, y(loss) + 4, f"{loss:g}", "end"))
    shapes += [_label(x(step), _BOTTOM + 20, f"{step:,.0f}", "middle") for step in steps]
    shapes += [_label((_LEFT + _RIGHT) / 2, 392, "step", "middle"), _label(_LEFT, 22, "loss, in nats a token", "start")]
    for left, (name, (title, colour)) in zip((530, 610), _SERIES.items(), strict=True):
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in series[name])
        shapes += [
            f'<g fill="{colour}">',
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>',
        ]
        if name == "validation_loss" or len(series[name]) == 1:
            shapes += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3"/>' for step, loss in series[name]]
        shapes += [_label(left, 22, title, "start") if line else "", "</g>"]
    return "\n".join([*shapes, "</svg>\n"])


def _averaged(points: Points) -> Points:
    groups = itertools.batched(points, max(math.ceil(len(points) / _MOST_POINTS), 1))
    return [(group[-1][0], statistics.fmean(loss for _, loss in group)) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """Two to eight round numbers that span the range."""
    least = max(high - low, abs(high) * 1e-3, 1e-3) / 6
    power = 10 ** math.floor(math.log10(least))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
