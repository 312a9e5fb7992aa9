"""Says whether an array holds the kind of value that made an op fail, and whether a step of a pipeline put it there."""

from dataclasses import dataclass
from typing import Any

import numpy

from lastgood.documents import Json

_MAX_LISTED = 8


@dataclass(frozen=True)
class Reading:
    summary: Json
    invalid: frozenset[float]  # a few of the values, or a marker for each kind of non-finite one
    is_scalar: bool
    is_label_like: bool


def summarise(array: Any) -> Json:
    finite = array[numpy.isfinite(array)]
    summary: Json = {"shape": list(array.shape), "non_finite": int(array.size - finite.size)}
    if finite.size:
        summary |= {"min": finite.min().item(), "max": finite.max().item()}
        if len(distinct := numpy.unique(finite[:1_000_000])) <= _MAX_LISTED:
            summary["values"] = distinct.tolist()
    return summary


class Validity:
    """With no bounds, what is not finite is invalid. With bounds, `offending` are the values that reached the op."""

    def __init__(self, bounds: Json | None = None, offending: frozenset[float] = frozenset()) -> None:
        self._bounds = bounds
        self._offending = offending

    def mask(self, array: Any) -> Any:
        invalid = ~numpy.isfinite(array)
        if self._bounds is not None:
            low, high, ignore = (self._bounds.get(key) for key in ("low", "high", "ignore"))
            values = array.astype(float)
            invalid |= (values < (-numpy.inf if low is None else low)) | (
                values > (numpy.inf if high is None else high)
            )
            invalid &= values != ignore
        return invalid

    def read(self, array: Any) -> Reading:
        with numpy.errstate(all="ignore"):
            invalid = array[self.mask(array)]
            found = frozenset(numpy.unique(invalid)[:4096].tolist() if self._bounds else [1.0] if invalid.size else [])
            whole = bool((array == numpy.floor(array)).all())
            return Reading(summarise(array), found, array.ndim == 0, whole)

    def change(self, inputs: list[Reading], outputs: list[Reading]) -> tuple[float, Reading, Reading] | None:
        """How well a step explains the fault, with what went in and came out; None if it does not."""
        if self._bounds is None:
            made = [reading for reading in outputs if reading.invalid]
            if not made or any(reading.invalid for reading in inputs):
                return None
            source = max(
                inputs, key=lambda reading: not reading.is_scalar, default=Reading({}, frozenset(), True, False)
            )
            return 1.0, source, made[0]
        best = None
        for output in outputs:
            score = self._likeness(output)
            alike = [reading for reading in inputs if reading.is_scalar == output.is_scalar]
            valid = [reading for reading in alike if not reading.invalid and reading.is_label_like]
            if (
                score
                and valid
                and all(self._likeness(reading) < score for reading in alike)
                and score > (best or (0,))[0]
            ):
                best = score, valid[0], output
        return best

    def _likeness(self, reading: Reading) -> float:
        """1 if it holds just the offending values. A later crop may drop some, so a few more are allowed."""
        values = reading.invalid
        if all(value == int(value) for value in self._offending if abs(value) < 2**62):
            values = frozenset(float(numpy.trunc(value)) for value in values)  # as the cast to long will
            values = frozenset(value for value in values if self.mask(numpy.asarray(value)))
        if not self._offending or not values >= self._offending:
            return 0.0
        return len(self._offending) / len(values)
