"""Draws a label, tokens or a signal: a tensor that is small, or has one dimension."""

import math
from dataclasses import dataclass

from lastgood_daemon.report import words
from lastgood_daemon.report.page.elements import Tensor
from lastgood_daemon.report.page.pictures import Drawing

MAX_LISTED = 48

_CHUNK = 1 << 18
_COLUMNS = 120
_READ_PER_COLUMN = 512


@dataclass
class Tokens(Drawing):
    cells: list[tuple[str, int]]  # each value, and whether it is bad
    row_length: int | None  # of a small matrix
    kind = "tokens"


@dataclass
class Signal(Drawing):
    columns: int
    marked: list[int]
    points: list[tuple[float, float]]  # in a view box that is 60 high
    kind = "signal"


def _scan(tensor: Tensor, start: int, end: int) -> tuple[int, int | None]:
    """How many elements are bad, and where the first is."""
    count, first = 0, None
    for at in range(start, end, _CHUNK):
        flags = tensor.flags(at, min(_CHUNK, end - at))
        if (found := flags.find(1)) >= 0:
            count, first = count + flags.count(1), at + found if first is None else first
    return count, first


def tokens(tensor: Tensor) -> Tokens:
    """Lists a sequence. A long one is shown around its first bad element."""
    count, first = _scan(tensor, 0, tensor.size)
    shown = min(tensor.size, MAX_LISTED)
    start = max(0, min((first or 0) - shown // 2, tensor.size - shown))
    cells = list(zip(map(words.number, tensor.values(start, shown)), tensor.flags(start, shown), strict=True))
    is_matrix = len(tensor.shape) > 1 and 1 < tensor.shape[-1] < shown == tensor.size
    remarks = [f"first at {first}"] if first is not None and tensor.size > 1 else []
    remarks += [f"showing {start}-{start + shown - 1}"] if shown < tensor.size else []
    return Tokens(count, ", ".join(remarks), cells, tensor.shape[-1] if is_matrix else None)


def signal(tensor: Tensor) -> Signal:
    """Draws a signal. Each column spans the start of its stretch, and is marked if any of the stretch is bad."""
    stretch = -(-tensor.size // _COLUMNS)
    count, marks, spans = 0, [], {}
    for column, start in enumerate(starts := range(0, tensor.size, stretch)):
        end = min(start + stretch, tensor.size)
        bad, _ = _scan(tensor, start, end)
        count += bad
        marks += [column] * bool(bad)
        if finite := list(filter(math.isfinite, tensor.values(start, min(end - start, _READ_PER_COLUMN)))):
            spans[column] = min(finite), max(finite)
    low, high = (pick((pick(span) for span in spans.values()), default=0.0) for pick in (min, max))

    def height(value: float) -> float:
        return 57 - 54 * (value / 2 - low / 2) / (high / 2 - low / 2 or 1)

    points = [(column + 0.5, round(height(value), 1)) for column, span in spans.items() for value in span]
    about = "from" if stretch <= _READ_PER_COLUMN else "from about"
    remark = f"{about} {words.number(low)} to {words.number(high)}" if spans else ""
    return Signal(count, remark, len(starts), marks, points)
