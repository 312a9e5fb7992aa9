"""Builds batches of constant size in which only some of the failing batch's samples are left."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lastgood.batches import datasets, refetch, rows
from lastgood.batches.datasets import length_of
from lastgood.batches.structure import take_apart
from lastgood.records.batches import as_list
from lastgood.records.recording import RecordedBatch
from lastgood.replay.runtime.recorded import Recorded
from lastgood.tensors import rng

_MAX_OWN_DONORS, _MAX_OTHER_DONORS = 12, 8

KeepRows = Callable[[Sequence[int]], Any]  # builds the batch with only these of its own rows


class TrialBatches:
    """Collates samples where fetching them again gives the recorded batch; else works on the recorded rows."""

    def __init__(
        self, recorded: Recorded, entry: RecordedBatch, load: Callable[[RecordedBatch], Any], loader: Any
    ) -> None:
        indices = recorded.header(entry).indices
        self.indices = [indices] if isinstance(indices, int) else indices
        self.loader = loader
        self.fetched: list[Any] | None = None  # what the dataset gives for the indices now
        self.samples: list[Any] | None = None  # the same, where trials can use them
        self.is_exact = False  # they collate to the recorded batch
        self.moved: dict[int, int] = {}  # the row of each sample that the collate function puts in another place
        self.span = 1  # the rows that each sample gives, side by side, as its several crops do
        self.is_same_listing: bool | None = None
        self.note: str | None = None
        self.built_rng = recorded.rng(entry.built_rng)
        self._recorded, self._entry, self._load = recorded, entry, load
        self._good: list[Any] = []
        self.size = self.size_of(entry)
        if self.indices is not None and loader is not None:
            if entry.listing:
                self.is_same_listing = entry.listing == datasets.listing(loader.dataset)
            if self._is_batched and not loader.is_batched:
                self._order_by_row(self.indices)
            else:
                self._fetch_again(self.indices)

    @property
    def row_count(self) -> int:
        return self.size * self.span

    def _rows_of(self, picks: dict[int, int]) -> dict[int, int]:
        return {own * self.span + at: its * self.span + at for own, its in picks.items() for at in range(self.span)}

    def _span_of(self, samples: list[Any]) -> int:
        """Compares the first sample's own batch with the start of the whole one."""
        whole, first = (take_apart(self.collate(some)).leaves for some in (samples, samples[:1]))
        span = rows.row_count(list(first.values())) or 1
        are_stacked = first.keys() == whole.keys() and all(
            leaf.ndim
            and len(leaf) == span
            and len(whole[path]) == span * self.size
            and refetch.equal_values(leaf, whole[path][:span])
            for path, leaf in first.items()
        )
        return span if are_stacked and rows.row_count(self.whole()) == span * self.size else 1

    def size_of(self, entry: RecordedBatch) -> int:
        if (indices := self._recorded.header(entry).indices) is not None:
            return len(as_list(indices))
        batch = self._load(entry)
        listed = isinstance(batch, list) and len(batch) == getattr(self.loader, "batch_size", None)
        return len(batch) if listed and isinstance(batch[0], dict | tuple) else rows.row_count(batch) or 1

    def part_of(self, good: RecordedBatch, first: int) -> Any:
        """A part of a good batch, with as many samples as this batch has."""
        indices, part = self._recorded.header(good).indices, slice(first, first + self.size)
        if isinstance(indices, list) and self.fetched:
            return self.loader.fetch(indices[part], self._recorded.rng(good.built_rng))
        return rows.cut(self._load(good), self.size_of(good), part)

    def whole(self) -> Any:
        return self._load(self._entry)

    def collate(self, samples: list[Any], around: AbstractContextManager[Any] | None = None) -> Any:
        samples = refetch.copies(samples)
        with refetch.as_in_loader(self._after_samples), around or nullcontext():
            return self.loader.collate_fn(samples if self._is_batched else samples[0])

    @property
    def _is_batched(self) -> bool:
        return isinstance(self._recorded.header(self._entry).indices, list)

    def _fetch_again(self, indices: list[int]) -> None:
        try:
            with refetch.as_in_loader(self.built_rng):
                samples = refetch.samples_here(self.loader.dataset, indices)
                self._after_samples = rng.read()  # collate functions draw numbers too
            self.is_exact = len(samples) == self.size and refetch.is_same_batch(self.collate(samples), self.whole())
        except Exception as error:  # the user's dataset decides what is raised
            self.note = f"fetching the samples again raised {type(error).__name__}, so trials used the recorded rows"
            return
        self.fetched = samples if len(samples) == self.size else None
        if self.fetched and self.size > 1 and not self.loader.keeps_order:
            with contextlib.suppress(Exception):  # the user's collate function decides what is raised
                self.span = self._span_of(self.fetched)
            self.moved = self._moves(self.collate, self.fetched) if self.span == 1 else {}
        if self.is_exact:
            self.samples = samples
        else:
            self.note = "fetching the samples again gave another batch, so trials used the recorded rows"

    def _moves(self, make: Callable[[list[Any]], Any], parts: list[Any]) -> dict[int, int]:
        """The rows of those parts that `make` puts in another place of its batch."""
        singles: list[Any] = [None] * len(parts)
        for position, part in enumerate(parts):
            with contextlib.suppress(Exception):  # such as for a sample that the collate function drops
                singles[position] = make([part])
        found = refetch.rows_in(make(parts), singles)
        return {position: row for position, row in found.items() if row != position}

    def _order_by_row(self, indices: list[int]) -> None:
        """Puts the indices in the rows' order. A dataset that builds whole batches may sort them, as for HDF5."""
        with contextlib.suppress(Exception):  # the user's dataset decides what is raised
            moved = self._moves(lambda some: self.loader.fetch(some), indices)
            by_row = {moved.get(position, position): index for position, index in enumerate(indices)}
            self.indices = [by_row[row] for row in sorted(by_row)] if len(by_row) == self.size else None

    def refetched(self) -> Any:
        assert self.fetched
        return self.collate(self.fetched)

    def _has_only_rows(self) -> bool:
        try:
            rows.mix(self.whole(), self.row_count, self.whole(), {0: 0})
        except rows.NotByRowsError:
            return False
        return True

    @property
    def only_resembles_recording(self) -> bool:
        """Whether a new fetch is merely like the recorded one, as when the dataset has a generator of its own."""
        if self.fetched is None or self.is_exact or self.is_same_listing is False:
            return False
        if self._has_only_rows() and not self.moved:
            return False
        then, now = take_apart(self.whole()).leaves, take_apart(self.refetched()).leaves
        same_shapes = then.keys() == now.keys() and all(then[path].shape == now[path].shape for path in then)
        return same_shapes and any(refetch.equal_values(then[path], now[path]) for path in then)

    def use_fetched_samples(self) -> None:
        self.samples = self.fetched
        self.note = "the dataset's random numbers cannot be repeated, so trials used another draw, which fails too"

    def forget_indices(self) -> None:
        self.indices = self.fetched = None
        self.moved, self.note = {}, "the collate function reorders the samples, so a row does not tell which it holds"

    def good_samples(self, bad_rows: list[int]) -> list[Any]:
        return self._good or [other for row, other in enumerate(self.fetched or ()) if row not in bad_rows]

    def among_good(self, sample: Any, bad_rows: list[int]) -> Any:
        """A batch of good samples, and this one in its first row unless it is None."""
        good = self.good_samples(bad_rows)
        if not good and (sample is None or self.size > 1):
            raise rows.NotByRowsError("there is no good sample")
        first = [] if sample is None else [sample]
        return self.collate([*first, *(good[row % len(good)] for row in range(self.size - len(first)))])

    @property
    def may_depend_on_place(self) -> bool:
        """Whether samples are joined end to end, as graphs are. An index past one's end then points into the next."""
        return bool(self.samples and self._good) and not self._has_only_rows()

    def at_the_end(self, kept: Sequence[int]) -> Any:
        assert self.samples
        good = (self._good[row % len(self._good)] for row in range(self.size - len(kept)))
        return self.collate([*good, *(self.samples[row] for row in kept)])

    def candidates(self, good: RecordedBatch | None) -> Iterator[tuple[KeepRows, str]]:
        """Ways to fill the rows that are left out, best first, each with what it shows if the batch then passes."""
        if good is not None:
            yield from ((keep, "the last good batch passes") for keep in self._from_good_batch(good))
        for row in range(min(self.size, _MAX_OWN_DONORS) if self.size > 1 else 0):
            self._good = [self.samples[row]] if self.samples else []
            yield self._from_own_row(row), "other samples of the batch pass"
        for row in range(min(self.size, _MAX_OWN_DONORS) if not (self.samples or self._has_only_rows()) else 0):
            yield self._from_own_row(row, partly=True), "other samples of the batch pass"
        size = length_of(self.loader.dataset) if self.samples and good is None else None
        for index in range(size // (2 * _MAX_OTHER_DONORS), size, -(-size // _MAX_OTHER_DONORS)) if size else ():
            with contextlib.suppress(Exception):  # the user's dataset decides what is raised
                self._good = [refetch.sample_under(self.loader.dataset, index, 0)]
            if self._good:
                yield self._collated(self._good), "other samples of the dataset pass"

    def _left_out(self, kept: Sequence[int]) -> list[int]:
        return sorted(set(range(self.size)) - set(kept))

    def _collated(self, donors: list[Any]) -> KeepRows:
        def keep(kept: Sequence[int]) -> Any:
            assert self.samples
            own = set(kept)
            return self.collate([s if row in own else donors[row % len(donors)] for row, s in enumerate(self.samples)])

        return keep

    def _from_good_batch(self, good: RecordedBatch) -> Iterator[KeepRows]:
        indices = self._recorded.header(good).indices
        if self.fetched and indices is not None:
            listed = as_list(indices)
            try:
                self._good = refetch.samples_of(self.loader.dataset, listed, self._recorded.rng(good.built_rng))
            except Exception:  # the recorded rows of that batch are tried next
                self.note = "the good batch could not be fetched again"
        if self.size == 1:
            yield lambda kept: self._load(self._entry if kept else good)
            return
        if self.samples and self._good:
            yield self._collated(self._good)
            self._good = []
        if self.moved:
            return
        count = len(indices) if isinstance(indices, list) else self.size
        yield lambda kept: rows.mix(
            self.whole(),
            self.row_count,
            self._load(good),
            self._rows_of({at: at % count for at in self._left_out(kept)}),
        )

    def _from_own_row(self, donor: int, partly: bool = False) -> KeepRows:
        if self.samples:
            return self._collated([self.samples[donor]])

        def keep(kept: Sequence[int]) -> Any:
            batch, picks = self.whole(), self._rows_of(dict.fromkeys(self._left_out(kept), donor))
            return rows.mix(batch, self.row_count, batch, picks, partly=partly)

        return keep
