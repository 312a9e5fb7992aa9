"""Draws a label, tokens or a signal: a tensor that is small, or has one dimension."""

import math

from lastgood_daemon.report import words
from lastgood_daemon.report.elements import Tensor
from lastgood_daemon.report.pictures import Drawing

MAX_LISTED = 48

_CHUNK = 1 << 18
_COLUMNS = 120
_READ_PER_COLUMN = 512


def _scan(tensor: Tensor, start: int, end: int) -> tuple[int, int | None]:
    """How many elements are bad, and where the first is."""
    count, first = 0, None
    for at in range(start, end, _CHUNK):
        flags = tensor.flags(at, min(_CHUNK, end - at))
        if (found := flags.find(1)) >= 0:
            count, first = count + flags.count(1), at + found if first is None else first
    return count, first


def tokens(tensor: Tensor) -> Drawing:
    """A long sequence is shown around its first bad element."""
    count, first = _scan(tensor, 0, tensor.size)
    shown = min(tensor.size, MAX_LISTED)
    start = max(0, min((first or 0) - shown // 2, tensor.size - shown))
    cells = [
        f"<mark>{words.number(value)}</mark>" if is_bad else f"<span>{words.number(value)}</span>"
        for value, is_bad in zip(tensor.values(start, shown), tensor.flags(start, shown), strict=True)
    ]
    if len(tensor.shape) > 1 and 1 < tensor.shape[-1] < shown == tensor.size:
        cells = [cell + "<br>" * (at % tensor.shape[-1] == 0) for at, cell in enumerate(cells, 1)]
    remarks = [f"first at {first}"] if first is not None and tensor.size > 1 else []
    remarks += [f"showing {start}-{start + shown - 1}"] if shown < tensor.size else []
    kind = "tokens label" if tensor.size == 1 else "tokens"
    return Drawing(f'<div class="{kind}">{"".join(cells)}</div>', count, ", ".join(remarks))


def signal(tensor: Tensor) -> Drawing:
    """Each column spans the values at the start of its stretch, and is marked if any of the stretch is bad."""
    stretch = -(-tensor.size // _COLUMNS)
    count, marks, spans = 0, [], {}
    for column, start in enumerate(starts := range(0, tensor.size, stretch)):
        end = min(start + stretch, tensor.size)
        bad, _ = _scan(tensor, start, end)
        count += bad
        marks += [f"M{column} 0h1v60h-1z"] * bool(bad)
        if finite := list(filter(math.isfinite, tensor.values(start, min(end - start, _READ_PER_COLUMN)))):
            spans[column] = min(finite), max(finite)
    low, high = (pick((pick(span) for span in spans.values()), default=0.0) for pick in (min, max))

    def height(value: float) -> float:
        return 57 - 54 * (value / 2 - low / 2) / (high / 2 - low / 2 or 1)

    points = " ".join(f"{column + 0.5},{height(value):.1f}" for column, span in spans.items() for value in span)
    shapes = f'<path class="fill-bad" d="{"".join(marks)}"/><polyline points="{points}"/>'
    svg = f'<svg class="signal" viewBox="0 0 {len(starts)} 60" preserveAspectRatio="none">{shapes}</svg>'
    about = "from" if stretch <= _READ_PER_COLUMN else "from about"
    return Drawing(svg, count, f"{about} {words.number(low)} to {words.number(high)}" if spans else "")
