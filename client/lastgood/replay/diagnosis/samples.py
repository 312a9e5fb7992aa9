"""Finds out what the failing rows of a batch are: which records, whether they are to blame, and what spoiled them."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lastgood.batches import datasets, marks, naming, quarantine, refetch, streams
from lastgood.batches.script_namers import ScriptNamers
from lastgood.records.codec import fields_of
from lastgood.records.conclusions import BadOperand, DatasetFacts, Diagnosis, Sample, ValueSummary
from lastgood.records.kinds import Claim, Family, Phase
from lastgood.records.places import OpPlace
from lastgood.replay import claims
from lastgood.replay.diagnosis import bad_files, batch_facts, draws, lengths, made_by, partners, random_steps, tokens
from lastgood.replay.diagnosis.experiments import Outcome, Trial
from lastgood.replay.diagnosis.search import BadRows
from lastgood.replay.diagnosis.trial_batches import TrialBatches
from lastgood.replay.runtime.player import Player

_MAX_TRACED_SAMPLES, _MAX_SHOWN_SAMPLES = 32, 3
_SCAN = "`lastgood scan` lists the bad samples of the dataset"

Inquiry = Generator[Trial, bool | None, None]


class SampleInquiry:
    def __init__(
        self,
        found: Diagnosis,
        player: Player,
        batches: TrialBatches,
        try_batch: Callable[[Callable[[], Any], str], Outcome],
    ) -> None:
        self._found, self._player, self._batches, self._try_batch = found, player, batches, try_batch
        self._loader, self._may_quote = batches.loader, player.recording.contents
        self._positions: dict[int, int] = {}  # among the sampler's indices, of the sample in each bad row

    def run(self, bad: BadRows, operand: BadOperand | None) -> Inquiry:
        found, batches, batch = self._found, self._batches, self._batches.whole()
        self._positions = {self._row_of(position, batch, operand): position for position in bad.rows}
        field_name = batch_facts.offending_field(batch, operand, list(self._positions), batches.row_count)
        found.batch_size, found.samples = batches.row_count, []
        for row, position in sorted(self._positions.items()):
            index = batches.indices[position] if batches.indices else None
            fields = batch_facts.identifying_fields(batch, row, batches.row_count, self._may_quote)
            found.samples.append(Sample(row=row, index=index, field=field_name, fields=fields))
        if operand and field_name and self._may_quote:
            self._place_tokens(batch_facts.fields_of(batch)[field_name], field_name, operand)
        if not bad.complete and (gap := f"whether other samples fail too: {bad.problem}") not in found.unknown:
            found.unknown.append(gap)
        regrouped = self._player.tracker.regrouped
        loader = None if self._player.room else self._loader or (regrouped and regrouped.loader())
        if loader and loader.dataset is not None:
            self._player.progress("tracing the samples through the dataset")
            self._trace(loader.dataset, batch, operand)
        if self._loader is not None and batches.indices:
            yield from self._weigh(bad.rows, operand)
        if found.samples:
            claims.support(found, Claim.SAMPLE, "the batch fails with each of them alone, and passes without them")
            if self._loader is not None and found.samples[0].fails_again is None and not found.made_by:
                claims.withhold(found, Claim.BLAME, "it could not be fetched again, so it may depend on the draw")
            if self._loader is not None and batches.indices:
                self._name(field_name if operand and batches.samples else None)
                yield from self._measure(bad.rows) if self._player.room else self._find_bad_files(bad.rows)
            elif self._may_quote:
                self._name_in_stream(batch)
        self._player.save()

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
            if not sample.name and own and position < _MAX_SHOWN_SAMPLES and isinstance(dataset, IterableDataset):
                with contextlib.suppress(Exception):  # the user's dataset decides what is raised
                    found = streams.find(dataset, max(own.values(), key=torch.numel))
                    is_same = found and batch_facts.is_in_row(found.sample, list(own.values()))
                    sample.name = (found.key or naming.carried_name(found.sample, True)) if found and is_same else None
        if any(sample.name for sample in self._found.samples):
            claims.support(
                self._found, Claim.NAME, "the row holds that name, or the stream's record has the row's values"
            )

    def _place_tokens(self, field: torch.Tensor, name: str, operand: BadOperand) -> None:
        is_text = "input_ids" in name or (operand.family == Family.INDEX_RANGE and name.endswith("[0]"))
        for sample in self._found.samples[:_MAX_SHOWN_SAMPLES] if field.shape[:1] == (self._batches.row_count,) else ():
            sample.token = tokens.describe(field[sample.row], operand, is_text)

    def _measure(self, bad_rows: list[int]) -> Inquiry:
        batches = self._batches

        def fails(sample: Any) -> Outcome:
            return self._try_batch(lambda: batches.among_good(sample, bad_rows), "trying the sample cut shorter")

        if batches.samples:
            sample = batches.samples[self._positions[self._found.samples[0].row]]
            self._found.long_sample = yield from lengths.measure(sample, batches.good_samples(bad_rows), fails)

    def _find_bad_files(self, bad_rows: list[int]) -> Inquiry:
        """Finds each sample's bad file. Only for a stored value: else any other file may pass by luck."""
        batches, indices = self._batches, self._batches.indices or []
        good = next((index for row, index in enumerate(indices) if row not in bad_rows), None)

        def check(fetch: Callable[[], Any]) -> Outcome:
            return self._try_batch(lambda: batches.among_good(fetch(), bad_rows), "trying a good sample's file")

        for sample in self._found.samples[:_MAX_SHOWN_SAMPLES]:
            if good is not None and sample.index is not None and sample.fails_again and not self._found.made_by:
                sample.bad_file = yield from bad_files.find(check, self._loader.dataset, sample.index, good)

    def _trace(self, dataset: Any, batch: Any, operand: BadOperand | None) -> None:
        found, sample = self._found, self._found.samples[0]
        try:
            traced = made_by.trace(self._batches, dataset, batch, sample, self._positions[sample.row], operand)
        except Exception as error:  # the user's dataset decides what is raised
            traced = made_by.Traced(problem=f"tracing the dataset raised {type(error).__name__}: {error}")
        if traced is None:
            return
        step, first, found.traced = traced.made_by, found.first_non_finite, not traced.problem
        if traced.problem:
            return claims.withhold(found, Claim.MADE_BY, traced.problem)
        if step and first and first.phase == Phase.BATCH:
            found.first_non_finite = replace(first, **fields_of(step, OpPlace), phase=Phase.DATASET)
        found.made_by = step if step and step.before != ValueSummary() else None  # else that line only read it
        seen = "that step took the field from valid to invalid" if found.made_by else "it was invalid when first read"
        claims.support(found, Claim.MADE_BY, seen)

    def _weigh(self, bad_rows: list[int], operand: BadOperand | None) -> Inquiry:
        """Fetches each sample again under other random states, and other samples under its own."""
        found, batches, dataset = self._found, self._batches, self._loader.dataset
        found.refetch_fails = batches.samples is not None
        if (
            batches.fetched is None
            or batches.indices is None
            or (batches.is_same_listing is False and not batches.is_exact)
        ):
            return

        def check(sample: Any) -> Outcome:
            return self._try_batch(lambda: batches.among_good(sample, bad_rows), "trying a sample under another draw")

        if not batches.samples and (yield from check(None)) is not False:
            return  # the samples that would fill the batch fail by themselves
        for sample in found.samples[:_MAX_TRACED_SAMPLES]:
            position = self._positions[sample.row]
            failing = batches.samples[position] if batches.samples else None
            try:
                sample.fails_again = yield from draws.fails_again(check, dataset, batches.indices[position], failing)
                if not (sample.fails_again or found.made_by):
                    yield from self._weigh_draw(sample, check, operand)
            except Exception as error:  # the user's dataset decides what is raised
                self._player.recorded.note(f"fetching a sample again raised {type(error).__name__}: {error}"[:300])
        found.refetch_fails |= any(sample.fails_again for sample in found.samples)

    def _weigh_draw(self, sample: Sample, check: draws.Check, operand: BadOperand | None) -> Inquiry:
        """For a sample that failed under the job's draw only: finds the partner that it drew, or the step that drew."""
        found, batches, dataset = self._found, self._batches, self._loader.dataset
        assert batches.indices and batches.fetched
        position, states = self._positions[sample.row], batches.built_rng
        up_to_it = batches.indices[: position + 1]
        if not batches.is_exact and not (yield from check(batches.fetched[position])):
            return  # the job's draw cannot be had again
        for index in partners.candidates(dataset, up_to_it, states):
            holds_it = batch_facts.offending_fields(batches.collate([refetch.sample_under(dataset, index, 0)]), operand)
            if holds_it and (yield from draws.fails_again(check, dataset, index)):
                sample.mixed_into, sample.index, sample.fields, sample.fails_again = sample.index, index, {}, True
                return
        if (yield from draws.spoils_others(check, dataset, batches.indices, position, states)):
            found.samples.remove(sample)
            seen = f"row {sample.row} fails, but so do other samples under the same random draw"
            claims.withhold(found, Claim.SAMPLE, seen, _SCAN)
        elif sample is found.samples[0] and (step := (yield from random_steps.find(check, dataset, up_to_it, states))):
            found.made_by = step
            claims.support(found, Claim.MADE_BY, "the sample passes when that step alone draws other numbers")

    def _name(self, surveyed_field: str | None) -> None:
        found, batches, dataset = self._found, self._batches, self._loader.dataset
        for sample in found.samples:
            sample.dataset = type(dataset).__name__
        gives_it = batches.samples is not None or all(sample.fails_again for sample in found.samples)
        if not (gives_it or batches.is_same_listing):
            seen = "the replay's dataset gives another sample at that index"
            return claims.withhold(found, Claim.NAME, seen, _SCAN)
        try:
            for position, sample in enumerate(found.samples):
                assert sample.index is not None
                namers = self._player.tracker.namers if gives_it else ScriptNamers()
                may_fetch = position < _MAX_TRACED_SAMPLES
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
