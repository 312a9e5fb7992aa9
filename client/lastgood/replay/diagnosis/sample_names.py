"""Names the samples in some rows of a batch: by index, by file or by their own text."""

import contextlib
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lastgood.batches import datasets, marks, naming, quarantine, streams
from lastgood.batches.script_namers import ScriptNamers
from lastgood.records.conclusions import BadOperand, DatasetFacts, Diagnosis, Sample
from lastgood.records.kinds import Claim
from lastgood.replay import claims
from lastgood.replay.diagnosis import batch_facts
from lastgood.replay.diagnosis.trial_batches import TrialBatches
from lastgood.replay.runtime.player import Player

MAX_TRACED_SAMPLES, MAX_SHOWN_SAMPLES = 32, 3
SCAN = "`lastgood scan` lists the bad samples of the dataset"


class SampleNames:
    def __init__(self, found: Diagnosis, player: Player, batches: TrialBatches) -> None:
        self._found, self._player, self._batches = found, player, batches
        self._loader, self._may_quote = batches.loader, player.recording.contents
        self._positions: dict[int, int] = {}  # among the sampler's indices, of the sample in each bad row

    def add(self, positions: list[int]) -> None:
        """Adds the samples at these places among the sampler's indices to the diagnosis."""
        self._list(positions, batch := self._batches.whole(), None)
        if self._loader is not None and self._batches.indices:
            self._name(None)
        elif self._may_quote:
            self._name_in_stream(batch)

    def _list(self, positions: list[int], batch: Any, operand: BadOperand | None) -> str | None:
        """Lists the samples without their names, and returns the offending field."""
        found, batches = self._found, self._batches
        self._positions = {self._row_of(position, batch, operand): position for position in positions}
        field_name = batch_facts.offending_field(batch, operand, list(self._positions), batches.row_count)
        found.batch_size, found.samples = batches.row_count, []
        for row, position in sorted(self._positions.items()):
            index = batches.indices[position] if batches.indices else None
            fields = batch_facts.identifying_fields(batch, row, batches.row_count, self._may_quote)
            found.samples.append(Sample(row=row, index=index, field=field_name, fields=fields))
        return field_name

    def _row_of(self, position: int, batch: Any, operand: BadOperand | None) -> int:
        """A sample's row. Of several, the first with an offending value."""
        span = self._batches.span
        own = range(position * span, (position + 1) * span)
        masks = batch_facts.offending_fields(batch, operand).values() if span > 1 else ()
        return next(
            (row for row in own for mask in masks if mask[row].any()), self._batches.moved.get(position, own[0])
        )

    def _name_in_stream(self, batch: Any) -> None:
        """Names samples that have no index by the text in their rows, or else by their record in the stream."""
        size, dataset = self._batches.row_count, self._loader and self._loader.dataset
        for position, sample in enumerate(self._found.samples):
            own = {
                path: tensor[sample.row]
                for path, tensor in batch_facts.fields_of(batch).items()
                if tensor.shape[:1] == (size,)
            }
            record = {path.rpartition('["')[2].removesuffix('"]'): part for path, part in (own | sample.fields).items()}
            sample.name = naming.carried_name(record, may_quote=True)
            if not sample.name and own and position < MAX_SHOWN_SAMPLES and isinstance(dataset, IterableDataset):
                with contextlib.suppress(Exception):  # the user's dataset decides what is raised
                    found = streams.find(dataset, max(own.values(), key=torch.numel))
                    is_same = found and batch_facts.is_in_row(found.sample, list(own.values()))
                    sample.name = (found.key or naming.carried_name(found.sample, True)) if found and is_same else None
        if any(sample.name for sample in self._found.samples):
            claims.support(
                self._found, Claim.NAME, "the row holds that name, or the stream's record has the row's values"
            )

    def _name(self, surveyed_field: str | None) -> None:
        found, batches, dataset = self._found, self._batches, self._loader.dataset
        for sample in found.samples:
            sample.dataset = type(dataset).__name__
        gives_it = batches.samples is not None or all(sample.fails_again for sample in found.samples)
        if not (gives_it or batches.is_same_listing):
            seen = "the replay's dataset gives another sample at that index"
            return claims.withhold(found, Claim.NAME, seen, SCAN)
        try:
            for position, sample in enumerate(found.samples):
                assert sample.index is not None
                namers = self._player.tracker.namers if gives_it else ScriptNamers()
                may_fetch = position < MAX_TRACED_SAMPLES
                name = naming.Namer(namers, self._may_quote, gives_it and may_fetch).describe(dataset, sample.index)
                sample.name, sample.through = name.name, name.through
                sample.mark = marks.mark_of(dataset, sample.index) if gives_it else ""
            seen = "gives the failing sample at that index" if gives_it else "lists its samples as the job's did"
            claims.support(found, Claim.NAME, f"the replay's dataset {seen}")
            found.dataset = quarantine.identify(dataset)
            self._survey(found.samples[0].index or 0, surveyed_field)
        except Exception as error:  # the user's dataset decides what is raised
            self._player.recorded.note(f"reading the dataset raised {type(error).__name__}: {error}"[:300])

    def _survey(self, index: int, field_name: str | None) -> None:
        part = datasets.resolve(self._loader.dataset, index)[-1][0]
        self._found.evidence = DatasetFacts(
            class_lists=batch_facts.class_lists(part, self._player.loaders.values()),
            survey=batch_facts.survey(self._loader, index, field_name) if field_name else None,
        )
