"""`--on-fault skip`: builds a batch of the same size without its bad samples, so that all ranks stay in step."""

from collections.abc import Callable
from typing import Any

from lastgood.batches import rows
from lastgood.batches.datasets import length_of
from lastgood.batches.loaders import Loader
from lastgood.batches.quarantine import substitute, with_good_ones
from lastgood.guards.limits import Breach

_MAX_SPARE_TRIES = 64

Check = Callable[[Any, int], list[Breach]]
Repaired = tuple[Any, list[int] | None]  # a batch and its indices


def rows_of(breaches: list[Breach]) -> list[int]:
    """The bad rows. There are none unless each field has one row for each sample."""
    is_known = all(breach.rows is not None for breach in breaches)
    return sorted({row for breach in breaches for row in breach.rows or ()}) if is_known else []


class Repair:
    def __init__(self, loader: Loader, indices: list[int] | None, check: Check) -> None:
        self._loader, self._indices, self._check = loader, indices or [], check

    def _is_bad(self, index: int) -> bool | None:
        """Whether a sample fails the check alone. None if it makes no batch, as when the collate function drops it."""
        try:
            alone = self._loader.fetch([index])
        except Exception:  # the user's dataset decides what is raised
            return None
        return bool(self._check(alone, 1))

    def bad_samples(self, bad_rows: list[int]) -> list[int]:
        """Where a row need not be its sample, only those that are bad again when each is fetched alone."""
        if self._indices and bad_rows and self._loader.keeps_order:
            return [self._indices[row] for row in bad_rows]
        return list(filter(self._is_bad, self._indices))

    def replace(self, batch: Any, bad_rows: list[int], bad_samples: list[int], spare: Any) -> Repaired | None:
        """Replaces the bad rows. `spare` is an earlier good batch, for a stream with no indices."""
        if not self._indices:
            return self._mixed(batch, rows.row_count(batch) or 1, bad_rows) or (
                None if spare is None else (spare, None)
            )
        if bad_samples and not self._loader.keeps_order and (rebuilt := self._rebuilt(bad_samples)):
            return rebuilt  # the model may count on what the collate function does, such as sorting by length
        bad_rows = bad_rows or [row for row, index in enumerate(self._indices) if index in bad_samples]
        mixed = self._mixed(batch, len(self._indices), bad_rows)
        return mixed or self._rebuilt([self._indices[row] for row in bad_rows])

    def _mixed(self, batch: Any, size: int, bad: list[int]) -> Repaired | None:
        if not bad or not (good := [row for row in range(size) if row not in bad]):
            return None
        picks = {row: good[count % len(good)] for count, row in enumerate(bad)}
        try:
            mixed = rows.mix(batch, size, batch, picks)
        except rows.NotByRowsError:
            return None
        indices = [self._indices[picks.get(row, row)] for row in range(size)] if self._indices else None
        return None if self._check(mixed, size) else (mixed, indices)

    def _rebuilt(self, bad: list[int]) -> Repaired | None:
        if not bad or not (good := [index for index in self._indices if index not in bad] or self._from_elsewhere()):
            return None
        indices = with_good_ones(self._indices, bad, good)
        rebuilt = self._loader.fetch(indices)
        return None if self._check(rebuilt, len(indices)) else (rebuilt, indices)

    def _from_elsewhere(self) -> list[int]:
        """One good sample, or none."""
        length, own = length_of(self._loader.dataset) or 1, set(self._indices)
        others = (substitute(self._indices[0], length, own, salt) for salt in range(_MAX_SPARE_TRIES))
        return next(([index] for index in others if self._is_bad(index) is False), [])
