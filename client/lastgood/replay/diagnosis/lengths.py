"""Measures a sample that is too large against the usual ones, and finds the length at which it fits."""

import statistics
from collections.abc import Callable, Generator
from typing import Any

import numpy
import torch

from lastgood.batches import rows
from lastgood.records.memory import LongSample

_ROOT = "sample"
_STANDS_OUT = 1.1
_PRECISION = 0.05


def _shape(part: Any) -> tuple[int, ...] | None:
    if isinstance(part, torch.Tensor | numpy.ndarray):
        return tuple(part.shape)
    is_sequence = isinstance(part, list) and all(isinstance(item, int | float) for item in part[:8])
    return (len(part),) if is_sequence or isinstance(part, str | bytes) else None


def shapes_in(sample: Any) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}

    def note(path: str, part: Any) -> Any:
        if (shape := _shape(part)) is None:
            return rows.KEEP
        found[path] = shape
        return part

    rows.rebuild(sample, note, _ROOT)
    return found


def _long_sides(sample: Any, others: list[Any]) -> dict[tuple[str, int], tuple[int, int]]:
    """The length of each side that stands out, and its usual one, by path and dimension."""
    usual, found = list(map(shapes_in, others)), {}
    for path, shape in shapes_in(sample).items():
        alike = [each[path] for each in usual if len(each.get(path, ())) == len(shape)]
        for side, length in enumerate(shape if alike else ()):
            if length > _STANDS_OUT * (median := statistics.median_low(each[side] for each in alike)):
                found[path, side] = length, median
    return found


def measure(
    sample: Any, others: list[Any], fails: Callable[[Any], Generator[Any, Any, bool | None]]
) -> Generator[Any, Any, LongSample | None]:
    """Cuts the sample's long sides, and halves the gap between a length that passes and one that fails."""
    if not (sides := _long_sides(sample, others)):
        return None
    (path, side), (length, usual) = max(sides.items(), key=lambda pair: pair[1][0] - pair[1][1])

    def cut_to(most: int) -> Any:
        def cut(at: str, part: Any) -> Any:
            if (shape := _shape(part)) is None:
                return rows.KEEP
            kept = tuple(slice(most if (at, each) in sides else None) for each in range(len(shape)))
            return part[kept[0] if len(kept) == 1 else kept] if kept else part

        return rows.rebuild(sample, cut, _ROOT)

    is_text = isinstance(rows.part_at(sample, path, _ROOT), str)
    found = LongSample(path=path, side=side, is_text=is_text, length=length, usual=usual)
    low, high = max(1, usual), length
    while high - low > max(1, _PRECISION * high):
        middle = max(low + 1, int((low * high) ** 0.5))
        if (outcome := (yield from fails(cut_to(middle)))) is None:
            break
        low, high, found.fits = (low, middle, found.fits) if outcome else (middle, high, middle)
    if found.fits is None and (yield from fails(cut_to(low))) is False:
        found.fits = low
    return found
