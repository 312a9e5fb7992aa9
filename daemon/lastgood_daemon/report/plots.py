"""A line chart as inline SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lastgood_daemon.report.markup import escape

Point = tuple[float, float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 308, 22, 122  # in a view box of 320 by 142
_MAX_POINTS = 260
_MAX_CROSSES = 40
_COLOURS = 8


@dataclass
class Line:
    """Values that are not finite are drawn as crosses above the chart. With `lower`, it is a band."""

    number: int  # of the rank or GPU, which picks the colour
    points: list[Point] = field(default_factory=list)
    lower: list[Point] = field(default_factory=list)
    is_lead: bool = False

    @property
    def classes(self) -> str:
        return "lead" if self.is_lead else f"c{self.number % _COLOURS}"


def legend(names: Sequence[tuple[Line, str]]) -> str:
    keys = (f'<span><i class="{line.classes}"></i>{escape(name)}</span>' for line, name in names)
    return f'<div class="keys">{"".join(keys)}</div>'


def _label(value: float) -> str:
    if 100 <= abs(value) < 1e6:
        return f"{value:.0f}"
    text = f"{value:.3g}" if value == 0 or 0.01 <= abs(value) < 100 else f"{value:.1e}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def _thinned(points: list[Point]) -> list[Point]:
    """Each stretch keeps its lowest and highest point, so a spike survives."""
    points = [point for point in points if math.isfinite(point[1])]
    if len(points) <= _MAX_POINTS:
        return points
    stretch = -(-2 * len(points) // _MAX_POINTS)
    groups = (points[at : at + stretch] for at in range(0, len(points), stretch))
    return sorted({points[-1], *(pick(group, key=lambda p: p[1]) for group in groups for pick in (min, max))})


def _scale(low: float, high: float, start: float, end: float, is_log: bool = False) -> Callable[[float], float]:
    warp: Callable[[float], float] = math.log if is_log else lambda value: value / 2  # halves cannot overflow
    span = warp(high) - warp(low)
    return lambda value: start + (end - start) * ((warp(value) - warp(low)) / span if span else 0.5)


def _shapes(line: Line, x: Callable[[float], float], y: Callable[[float], float]) -> str:
    upper, lower = ([f"{x(a):.1f},{y(b):.1f}" for a, b in _thinned(points)] for points in (line.points, line.lower))
    shapes = [f'<polygon points="{" ".join(upper + lower[::-1])}"/>'] if lower else []
    for edge in filter(None, (upper, lower)):
        shapes.append(f'<polyline points="{" ".join(edge)}"/><path class="dot" d="M{edge[-1]}h0"/>')
    crosses = sorted({round(x(a)) for a, b in line.points if not math.isfinite(b)})
    if crosses := crosses[:: 1 + len(crosses) // _MAX_CROSSES]:
        shapes.append(f'<path class="cross" d="{"".join(f"M{at - 4} 5l8 8m0-8l-8 8" for at in crosses)}"/>')
    return f'<g class="{line.classes}">{"".join(shapes)}</g>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def chart(title: str, lines: list[Line], fault: float | None, unit: str, limits: Sequence[float] = ()) -> str:
    """`fault` is a place on the x axis, whose labels `unit` formats. `limits` are the bounds of what is allowed."""
    points = [point for line in lines for point in (*line.points, *line.lower)]
    if not points:
        return ""
    places = [a for a, _ in points] + ([] if fault is None else [fault])
    values = [b for _, b in points if math.isfinite(b)]
    low, high = min([*values, *limits], default=0.0), max([*values, *limits], default=0.0)
    is_log = low > 0 and high > 1000 * low
    x, y = _scale(min(places), max(places), _LEFT, _RIGHT), _scale(low, high, _BOTTOM, _TOP, is_log)
    middle = math.sqrt(low) * math.sqrt(high) if is_log else low / 2 + high / 2
    shapes = []
    for tick in {_label(value): value for value in (middle, low, high)}.values() if values else ():
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        shapes.append(_text(_LEFT - 6, y(tick) + 4, "end", _label(tick)))
    ends = {min(places): "start", max(places): "end"}
    shapes += [_text(x(place), _BOTTOM + 16, anchor, unit.format(place)) for place, anchor in ends.items()]
    shapes += [f'<path class="limit" d="M{_LEFT} {y(limit):.1f}H{_RIGHT}"/>' for limit in limits]
    if fault is not None:
        shapes.append(f'<path class="fault" d="M{x(fault):.1f} {_TOP - 6}V{_BOTTOM + 3}"/>')
    shapes += [_shapes(line, x, y) for line in sorted(lines, key=lambda line: line.is_lead)]
    caption = escape(title + " (log scale)" * is_log)
    svg = f'<svg viewBox="0 0 320 142" role="img" aria-label="{caption}">{"".join(shapes)}</svg>'
    return f'<figure class="chart"><figcaption>{caption}</figcaption>{svg}</figure>'
