"""Lays out a line chart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Point = tuple[float, float]

_MAX_POINTS = 260
_MAX_CROSSES = 40


@dataclass
class Line:
    """One series, or with `lower` a band. Values that are not finite are drawn as crosses above the chart."""

    number: int  # of the rank or GPU, which picks the colour
    points: list[Point] = field(default_factory=list)
    lower: list[Point] = field(default_factory=list)
    is_lead: bool = False


class Trace(NamedTuple):
    line: Line
    upper: list[Point]
    lower: list[Point]
    crosses: list[int]


@dataclass
class Chart:
    """A chart that is ready to draw. It holds places in a view box of 320 by 142, and no longer values."""

    caption: str
    ticks: dict[str, float]  # by label
    ends: list[tuple[float, str]]  # of the x axis, with their labels; only one if they fall together
    limits: list[float]
    fault: float | None
    traces: list[Trace]
    left, right, top, bottom = 50, 308, 22, 122


def _label(value: float) -> str:
    if 100 <= abs(value) < 1e6:
        return f"{value:.0f}"
    text = f"{value:.3g}" if value == 0 or 0.01 <= abs(value) < 100 else f"{value:.1e}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def _thinned(points: list[Point]) -> list[Point]:
    """Thins points out. Each stretch keeps its lowest and highest, so a spike survives."""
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


def _trace(line: Line, x: Callable[[float], float], y: Callable[[float], float]) -> Trace:
    upper, lower = ([(round(x(a), 1), round(y(b), 1)) for a, b in _thinned(edge)] for edge in (line.points, line.lower))
    crosses = sorted({round(x(a)) for a, b in line.points if not math.isfinite(b)})
    return Trace(line, upper, lower, crosses[:: 1 + len(crosses) // _MAX_CROSSES])


def chart(title: str, lines: list[Line], fault: float | None, unit: str, limits: Sequence[float] = ()) -> Chart | None:
    """Lays out a chart. `fault` is a place on the x axis, `unit` formats its labels, and `limits` are bounds."""
    points = [point for line in lines for point in (*line.points, *line.lower)]
    if not points:
        return None
    places = [a for a, _ in points] + ([] if fault is None else [fault])
    values = [b for _, b in points if math.isfinite(b)]
    low, high = min([*values, *limits], default=0.0), max([*values, *limits], default=0.0)
    is_log = low > 0 and high > 1000 * low
    x, y = _scale(min(places), max(places), Chart.left, Chart.right), _scale(low, high, Chart.bottom, Chart.top, is_log)
    middle = math.sqrt(low) * math.sqrt(high) if is_log else low / 2 + high / 2
    if low < 0 < high and abs(middle) < high / 10 - low / 10:
        middle = 0.0  # and not a tiny number that means nothing
    return Chart(
        caption=title + " (log scale)" * is_log,
        ticks={_label(value): y(value) for value in (middle, low, high)} if values else {},
        ends=[(x(place), unit.format(place)) for place in sorted({min(places), max(places)})],
        limits=list(map(y, limits)),
        fault=None if fault is None else x(fault),
        traces=[_trace(line, x, y) for line in sorted(lines, key=lambda line: line.is_lead)],
    )
