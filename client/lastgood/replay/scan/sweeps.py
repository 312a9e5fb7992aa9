"""The ways through a dataset: checking samples against limits or a length, and stepping on them under the guard."""

import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from lastgood.batches import refetch, rows
from lastgood.batches.copying import copy_of
from lastgood.batches.loaders import Loader
from lastgood.batches.structure import take_apart
from lastgood.guards.limits import Breach, Limit, screen
from lastgood.guards.repair import rows_of
from lastgood.records.memory import LongSample
from lastgood.records.scans import BatchFault, FailingSample
from lastgood.replay.diagnosis import batch_facts, search
from lastgood.replay.diagnosis.draws import Check, fails_again, fails_often, spoils_others
from lastgood.replay.diagnosis.lengths import shapes_in
from lastgood.replay.scan import chunks
from lastgood.replay.scan.chunks import Chunk
from lastgood.replay.scan.failing_samples import FailingSamples

UNLOADABLE = "it cannot be loaded"
_APART = "some samples do not collate with their neighbours, which the loader's own batch sampler may allow for"


# Yields a way to make a batch, and is sent the fault of a step on it, or None.
BatchesToTry = Generator[Callable[[], Any], BatchFault | None, Any]


@dataclass
class Sweep:
    loader: Loader
    failing: FailingSamples
    draws: int
    progress: Callable[[int, int], None]  # the draw, and how many samples of it are done
    _asked: int = 0  # steps on the cursor's chunk

    def _note_unloadable(self, chunk: Chunk, draw: int) -> None:
        for position, error in chunk.unloadable.items():
            self.failing.add(FailingSample(position=position, cause=UNLOADABLE, error=error), draw)
        if chunk.ends_stream:
            self.failing.scan.incomplete = "the stream ended at a sample that cannot be loaded"

    def by_limits(self, limits: list[Limit], tolerated: set[str] | None, good: list[Any] | None = None) -> None:
        """Checks each sample against limits.

        With `tolerated` None, NaN is not looked for. All must collate with `good`.
        """
        self._inspect_all(functools.partial(self._inspect, limits, tolerated), good)

    def _inspect_all(self, inspect: chunks.Inspect, good: list[Any] | None = None) -> None:
        for draw in range(self.draws):
            for chunk in chunks.read(self.loader, draw, inspect=inspect, good=good):
                self._note_unloadable(chunk, draw)
                if good and chunk.apart:
                    self.failing.scan.incomplete = _APART
                for sample in chunk.failing:
                    self.failing.add(sample, draw)
                for position in chunk.doubted:
                    self.failing.doubt(position)
                if chunk.positions:
                    self.progress(draw, chunk.positions[-1] + 1)

    def by_length(self, long: LongSample) -> None:
        """Lists the samples that are longer than the incident's was when it fitted."""
        cause = f"{long.path} is longer than {long.fits}, the most that was seen to fit"

        def inspect(chunk: Chunk) -> list[FailingSample]:
            shapes = (shapes_in(sample).get(long.path, ()) for sample in chunk.samples or ())
            return [
                FailingSample(position=position, cause=cause, values=[shape[long.side]])
                for position, shape in zip(chunk.positions, shapes, strict=False)
                if len(shape) > long.side and shape[long.side] > (long.fits or 0)
            ]

        self._inspect_all(inspect)

    def _inspect(self, limits: list[Limit], tolerated: set[str] | None, chunk: Chunk) -> list[FailingSample]:
        def breaches(batch: Any, size: int) -> list[Breach]:
            leaves = take_apart(batch).leaves
            return screen(leaves, limits, leaves if tolerated is None else tolerated, size)

        def sample(row: int, breach: Breach) -> FailingSample:
            fields = self._fields(chunk, row) if chunk.samples is None else None
            return FailingSample(position=chunk.positions[row], cause=breach.cause, values=breach.values, fields=fields)

        size = len(chunk.positions)
        whole = breaches(chunk.batch, size)
        if chunk.samples is None:
            return [sample(row, breach) for breach in whole for row in breach.rows or [0]]
        suspects = (rows_of(whole) if self.loader.keeps_order else []) or range(size if whole else 0)

        def by_itself(other: Any) -> list[Breach]:
            return breaches(self._alone(other), 1)

        alone = [(row, by_itself(chunk.samples[row])) for row in suspects]

        def check(other: Any) -> Generator[None, None, bool]:
            yield from ()  # it needs no step
            return bool(by_itself(other))

        found = [(row, broken[0]) for row, broken in alone if broken]
        chunk.doubted = [
            chunk.positions[row] for row, _ in found if not search.at_once(self._is_bad(check, chunk, row))
        ]
        return [sample(row, breach) for row, breach in found if chunk.positions[row] not in chunk.doubted]

    def _alone(self, sample: Any) -> Any:
        """A batch of one sample. None if it makes none, as when the collate function drops it."""
        try:
            return self.loader.collate([sample])
        except Exception:  # the user's collate function decides what is raised
            return None

    def _fields(self, chunk: Chunk, row: int) -> dict[str, str | bool | float]:
        if chunk.samples is not None and not self.loader.keeps_order:
            return batch_facts.identifying_fields(self._alone(chunk.samples[row]), 0, 1, self.failing.may_quote)
        return batch_facts.identifying_fields(chunk.batch, row, len(chunk.positions), self.failing.may_quote)

    def _step_on(self, chunk: Chunk, kept: Sequence[int], donor: Chunk | None) -> BatchesToTry:
        """A step that raises ends the script, so the next process is told the outcomes so far."""
        outcomes = self.failing.scan.outcomes
        if self._asked == len(outcomes):
            outcomes.append((yield functools.partial(self.batch_of, chunk, kept, donor)))
        self._asked += 1
        return outcomes[self._asked - 1]

    def _is_bad(self, check: Check, chunk: Chunk, row: int) -> Generator[Any, Any, bool]:
        """A sample that has failed once is bad if it does so again, or if its draw harms no other sample."""
        assert chunk.samples is not None
        dataset, index = self.loader.dataset, chunk.positions[row]
        try:
            if (yield from fails_again(check, dataset, index, chunk.samples[row])):
                return True
            if chunk.states is None:  # the dataset has a generator of its own, whose draw cannot be given to another
                return (yield from fails_often(check, dataset, index))
            return not (yield from spoils_others(check, dataset, chunk.positions, row, chunk.states))
        except Exception:  # the dataset's own, for a sample that cannot be loaded
            return False

    def by_steps(self, donor: Chunk | None) -> BatchesToTry:
        """Goes on from the scan's cursor, since the script may end before the dataset does."""
        scan = self.failing.scan
        for draw in range(scan.cursor[0], self.draws):
            for chunk in chunks.read(self.loader, draw, scan.cursor[1]):
                self._note_unloadable(chunk, draw)
                scan.incomplete = _APART if chunk.apart else scan.incomplete
                unknown = [row for row, position in enumerate(chunk.positions) if position not in self.failing]
                if unknown and (yield from self._step_on(chunk, unknown, donor)):
                    yield from self._search(chunk, unknown, donor, draw)
                elif len(unknown) == len(chunk.positions) > (len(donor.positions) if donor else 0):
                    donor = chunk
                scan.cursor, scan.outcomes, self._asked = (draw, scan.cursor[1] + 1), [], 0
                self.progress(draw, max(chunk.positions, default=0) + 1)
            scan.cursor = draw + 1, 0

    def batch_of(self, chunk: Chunk, kept: Sequence[int], donor: Chunk | None) -> Any:
        """The other rows come from a batch that passed, or else repeat a kept one. BatchNorm needs them filled."""
        size = len(chunk.positions)
        if chunk.samples is not None:
            fillers = (donor and donor.samples) or [chunk.samples[kept[0]]]
            full = max(size, chunks.batch_size(self.loader))
            mixed = [chunk.samples[row] if row in kept else fillers[row % len(fillers)] for row in range(full)]
            return self.loader.collate(refetch.copies(mixed))
        if left_out := [row for row in range(size) if row not in kept]:
            return rows.mix(chunk.batch, size, chunk.batch, dict.fromkeys(left_out, kept[0]))
        return copy_of(chunk.batch)

    def _search(self, chunk: Chunk, unknown: list[int], donor: Chunk | None, draw: int) -> BatchesToTry:
        faults: dict[int, BatchFault] = {}

        def test(places: Sequence[int]) -> BatchesToTry:
            fault = yield from self._step_on(chunk, [unknown[at] for at in places], donor)
            if fault and len(places) == 1:
                faults[places[0]] = fault
            return bool(fault)

        bad = search.BadRows()
        yield from search.find_bad_rows(len(unknown), test, bad)

        def check(other: Any) -> BatchesToTry:
            alone = Chunk([0], samples=[other])
            return bool((yield from self._step_on(alone, [0], donor)))

        found = []
        for at in bad.rows:
            if chunk.samples is not None and not (yield from self._is_bad(check, chunk, unknown[at])):
                self.failing.doubt(chunk.positions[unknown[at]])
                continue
            if at not in faults:
                yield from test([at])
            fault, fields = faults.get(at) or BatchFault("it fails", []), self._fields(chunk, unknown[at])
            found.append(FailingSample(position=chunk.positions[unknown[at]], fields=fields, **vars(fault)))
        for sample in found:  # only now, so that a later process asks for the same steps
            self.failing.add(sample, draw)
        if not bad.complete:
            self.failing.scan.incomplete = f"a batch fails, but {bad.problem}"
