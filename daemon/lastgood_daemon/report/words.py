"""Small phrases that the terminal report, the page and the advice share."""

from collections.abc import Iterable

from lastgood.records.conclusions import ValueSummary
from lastgood.records.places import Place
from lastgood.settings import NETWORK_RISK
from lastgood.system.text import plural, some


def number(value: float) -> str:
    value = float(value)
    if value != value:
        return "NaN"
    return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"


def numbers(values: Iterable[float], most: int = 12) -> str:
    return some(list(map(number, values)), most)


def ranges(ranks: Iterable[float]) -> str:
    """Writes ranks as spans: [0, 1, 2, 5] is "0-2, 5"."""
    spans: list[list[float]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def ranks(numbers: list[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {ranges(numbers)}"


def place(found: Place | None) -> str | None:
    return found.short if found else None


def at(found: Place | None) -> str:
    return f" at {where}" if (where := place(found)) else ""


def at_and_inside(found: Place | None) -> str:
    """The user's line with the library's, since the user's may only be the one that starts the training."""
    return at(found) + (f" (in {found.inner})" if found and found.file and found.inner else "")


def values_of(summary: ValueSummary) -> str:
    """An array's contents, as the trace of a transform summarised them."""
    if summary.non_finite:
        return plural(summary.non_finite, "non-finite value")
    if summary.values is not None:
        return "{" + numbers(summary.values) + "}"
    return "nothing" if summary.min is None or summary.max is None else f"[{numbers((summary.min, summary.max))}]"


def lacked_network(hosts: list[str], command: str) -> str:
    need = f"the script asked for {', '.join(hosts)}, and a replay has no network." if hosts else None
    need = need or "a replay has no network. If the script needs one to start,"
    return f"{need} `{command} --replay-network` allows it, but {NETWORK_RISK}"
