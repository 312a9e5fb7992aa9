"""Limits on batch fields, and the check of one batch against them. It runs in ranks, loader workers and scans."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lastgood.batches.structure import ROOT, key_path
from lastgood.records.kinds import Family
from lastgood.records.limits import PublishedLimit
from lastgood.tensors import statistics
from lastgood.tensors.contents import as_tensors
from lastgood.tensors.statistics import Range

DECLARED = "declared"
_MAX_VALUES = 8

# One subscript, such as [:, 1:]: per dimension an int, a (start, stop) pair, or "...".
Subscript = tuple[int | str | tuple[int | None, int | None], ...]


def _bound(value: Any) -> float | None:
    """A bound as a number. Whole ones stay whole: a float would round an int64 tensor to float32."""
    return None if value is None else int(value) if float(value).is_integer() else float(value)


class Limit(NamedTuple):
    field: str
    low: float | None
    high: float | None
    ignore: float | None = None
    subscripts: tuple[Subscript, ...] = ()  # the part of the field that reaches the op
    family: Family = Family.OTHER_ASSERT
    why: str = DECLARED

    @classmethod
    def of(cls, entry: PublishedLimit) -> "Limit":
        subscripts = tuple(tuple(tuple(x) if isinstance(x, list) else x for x in one) for one in entry.subscripts)
        low, high, ignore = map(_bound, (entry.low, entry.high, entry.ignore))
        return cls(entry.path, low, high, ignore, subscripts, entry.family, entry.why)

    def published(self, source: str) -> PublishedLimit:
        values: dict[str, Any] = self._asdict() | {"field": self.shown}
        return PublishedLimit(**values, path=self.field, source=source, allowed=self.allowed)

    @property
    def shown(self) -> str:
        def text(part: Any) -> str:
            return ":".join("" if end is None else str(end) for end in part) if isinstance(part, tuple) else str(part)

        return self.field + "".join(f"[{', '.join(map(text, one))}]" for one in self.subscripts)

    @property
    def ends(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high

    @property
    def allowed(self) -> str:
        low, high = self.ends
        return f"[{low:.12g}, {high:.12g}]" + ("" if self.ignore is None else f" or {self.ignore:.12g}")

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths of the fields that it may mean. A declared key may be an attribute's name."""
        is_key = self.why == DECLARED and self.field.endswith('"]')
        return (self.field, f"{ROOT}.{self.field[len(ROOT) + 2 : -2]}") if is_key else (self.field,)

    def admits(self, low: float, high: float) -> bool:
        """Whether all values in that range are allowed."""
        is_within = (self.low is None or low >= self.low) and (self.high is None or high <= self.high) and low == low
        return is_within or self.ignore == low == high

    def offending(self, tensor: torch.Tensor) -> torch.Tensor:
        """A mask of the field's own shape."""
        values = tensor if tensor.dtype in (torch.int64, torch.float64) else tensor.double()
        bad = values != values
        for bound, compare in ((self.low, torch.lt), (self.high, torch.gt)):
            if bound is not None:
                bad |= compare(values, bound)
        if self.ignore is not None:
            bad &= values != self.ignore
        if not self.subscripts:
            return bad
        reaches = part = torch.zeros_like(bad)
        for one in self.subscripts:
            part = part[tuple(slice(*x) if isinstance(x, tuple) else ... if x == "..." else x for x in one)]  # type: ignore[index]
        part.fill_(True)
        return bad & reaches


def declared(
    name: str | int, low: float | None = None, high: float | None = None, ignore: float | None = None
) -> Limit:
    is_path = isinstance(name, str) and (name == ROOT or name.startswith((f"{ROOT}[", f"{ROOT}.")))
    return Limit(str(name) if is_path else key_path(ROOT, name), _bound(low), _bound(high), _bound(ignore))


@dataclass
class Breach:
    field: str
    values: list[float]
    count: int
    rows: list[int] | None  # None where the field does not have one row for each sample
    limit: Limit | None = None  # None for NaN or inf
    everywhere: bool = False  # in most rows

    @property
    def family(self) -> Family:
        return self.limit.family if self.limit else Family.NON_FINITE

    @property
    def cause(self) -> str:
        if self.limit is None:
            return f"{self.field} holds NaN or inf"
        return f"{self.limit.shown} is outside {self.limit.allowed} ({self.limit.why})"

    @property
    def message(self) -> str:
        return f"{self.cause}: {', '.join(f'{value:.12g}' for value in self.values)}"


def declared_in(entries: Iterable[Mapping[str, Any]]) -> list[Limit]:
    return [declared(entry["field"], *map(entry.get, ("low", "high", "ignore"))) for entry in entries]


def declared_by_script(limits: Mapping[str | int, tuple[float | None, ...]], others: list[Limit]) -> list[Limit]:
    """The script's limits, and those of `others` for whose fields it has none."""
    own = {limit.field: limit for limit in (declared(field, *bounds) for field, bounds in limits.items())}
    return [*(limit for limit in others if limit.field not in own), *own.values()]


def size_of(indices: Any) -> int | None:
    return len(indices) if isinstance(indices, list) else 1 if isinstance(indices, int) else None


def _breach(path: str, leaf: Any, size: int | None, limit: Limit | None) -> Breach | None:
    (tensor,) = as_tensors([leaf])
    bad = limit.offending(tensor) if limit else ~tensor.isfinite()
    if not (count := int(bad.sum())):
        return None
    found = tensor[bad][:4096].double()
    values = found[~found.isnan()].unique()[:_MAX_VALUES].tolist() + [math.nan] * bool(found.isnan().any())
    in_rows = bad.reshape(len(bad), -1).any(1) if bad.dim() else bad.reshape(1)
    rows = [0] if size == 1 else in_rows.nonzero()[:, 0].tolist() if size in (None, len(in_rows)) else None
    return Breach(path, values, count, rows, limit, everywhere=2 * int(in_rows.sum()) > len(in_rows))


def ranges_of(leaves: Mapping[str, Any]) -> dict[str, Range]:
    """The range of each field that is on the host, and has one."""
    tensors = zip(leaves, as_tensors(leaves.values()), strict=True)
    ranged = {path: each for path, each in tensors if each is not None and each.is_cpu and statistics.has_range(each)}
    return dict(zip(ranged, statistics.host_ranges(ranged.values()), strict=True))


def screen(
    leaves: Mapping[str, Any],
    limits: Sequence[Limit],
    tolerated: Container[str],
    size: int | None,
    ranges: Mapping[str, Range] | None = None,
) -> list[Breach]:
    """The breaches of a batch, field by field. Known `ranges` must include each field that is not finite."""
    ranges = ranges_of(leaves) if ranges is None else ranges
    doubted: list[tuple[str, Limit | None]] = []
    for limit in limits:
        for path in limit.paths:
            own = ranges.get(path) or (ranges_of({path: leaves[path]}).get(path) if path in leaves else None)
            if own and not limit.admits(own[0], own[1]):
                doubted.append((path, limit))
    for path, (_, _, non_finite) in ranges.items():
        if non_finite and path not in tolerated:
            doubted.append((path, None))
    if not doubted:
        return []
    order = {path: place for place, path in enumerate(leaves)}
    found = (_breach(path, leaves[path], size, limit) for path, limit in sorted(doubted, key=lambda one: order[one[0]]))
    return list(filter(None, found))
