"""Finds out what the failing rows of a batch are: which records, whether they are to blame, and what spoiled them."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import torch

from lastgood.batches import refetch
from lastgood.records.codec import fields_of
from lastgood.records.conclusions import BadOperand, Diagnosis, Sample, ValueSummary
from lastgood.records.kinds import Claim, Family, Phase
from lastgood.records.places import OpPlace
from lastgood.replay import claims
from lastgood.replay.diagnosis import bad_files, batch_facts, draws, lengths, made_by, partners, random_steps, tokens
from lastgood.replay.diagnosis.experiments import Outcome, Trial
from lastgood.replay.diagnosis.sample_names import MAX_SHOWN_SAMPLES, MAX_TRACED_SAMPLES, SCAN, SampleNames
from lastgood.replay.diagnosis.search import BadRows
from lastgood.replay.diagnosis.trial_batches import TrialBatches
from lastgood.replay.runtime.player import Player

Inquiry = Generator[Trial, bool | None, None]


class SampleInquiry(SampleNames):
    def __init__(
        self,
        found: Diagnosis,
        player: Player,
        batches: TrialBatches,
        try_batch: Callable[[Callable[[], Any], str], Outcome],
    ) -> None:
        super().__init__(found, player, batches)
        self._try_batch = try_batch

    def run(self, bad: BadRows, operand: BadOperand | None) -> Inquiry:
        found, batches, batch = self._found, self._batches, self._batches.whole()
        field_name = self._list(bad.rows, batch, operand)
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
            if (self._loader or regrouped) and found.samples[0].fails_again is None and not found.made_by:
                claims.withhold(found, Claim.BLAME, "it could not be fetched again, so it may depend on the draw")
            if self._loader is not None and batches.indices:
                self._name(field_name if operand and batches.samples else None)
                yield from self._measure(bad.rows) if self._player.room else self._find_bad_files(bad.rows)
            elif self._may_quote:
                self._name_in_stream(batch)
        self._player.save()

    def _place_tokens(self, field: torch.Tensor, name: str, operand: BadOperand) -> None:
        is_text = "input_ids" in name or (operand.family == Family.INDEX_RANGE and name.endswith("[0]"))
        for sample in self._found.samples[:MAX_SHOWN_SAMPLES] if field.shape[:1] == (self._batches.row_count,) else ():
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

        for sample in self._found.samples[:MAX_SHOWN_SAMPLES]:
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
        for sample in found.samples[:MAX_TRACED_SAMPLES]:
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
            claims.withhold(found, Claim.SAMPLE, seen, SCAN)
        elif sample is found.samples[0] and (step := (yield from random_steps.find(check, dataset, up_to_it, states))):
            found.made_by = step
            claims.support(found, Claim.MADE_BY, "the sample passes when that step alone draws other numbers")
