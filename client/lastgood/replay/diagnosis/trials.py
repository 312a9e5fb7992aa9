"""Runs the investigation's trials through the script's own loop, one in each step, and notes how each ends."""

import math
from typing import Any

import torch

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch
from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Failure, FirstNonFinite
from lastgood.records.recording import RecordedBatch, RecordedStep
from lastgood.records.replays import TrialsResult
from lastgood.replay.diagnosis.experiments import Trial
from lastgood.replay.diagnosis.guard import Guard
from lastgood.replay.diagnosis.investigation import Investigation, TrialSequence
from lastgood.replay.diagnosis.mended import Mended
from lastgood.replay.diagnosis.trial_weights import TrialWeights
from lastgood.replay.runtime.feeder import Delivery, Supply
from lastgood.replay.runtime.player import Player
from lastgood.steps.errors import signature

MAX_FETCHED_AHEAD = 64


class Trials:
    """The script may end in the middle of one. A later process then goes on from the outcomes so far."""

    def __init__(
        self, player: Player, result: TrialsResult, guard: Guard, failing: RecordedStep, weights: TrialWeights
    ) -> None:
        self._player, self._result, self._guard, self._failing, self._weights = player, result, guard, failing, weights
        self.mended = Mended()
        self._investigation: TrialSequence | None = None
        self._trial: Trial | None = None
        self._is_concluded = False
        self._is_led_in = result.fails_by is not None  # the step before the failing one has just run

    def _current(self) -> Trial:
        self.mended.undo()
        try:
            if self._investigation is None:
                self._investigation = Investigation(self._player, self._result, self._failing, self._weights).run()
                self._trial = next(self._investigation)
                for outcome in list(self._result.outcomes):
                    self._trial = self._investigation.send(outcome)
            elif self._is_concluded:
                self._trial = self._investigation.send(self._result.outcomes[-1])
        except StopIteration:
            self._player.finish(done=True)
        assert self._trial
        self._is_concluded = False
        self._guard.follows_non_finite = self._trial.checks_source and self._result.fails_by == "non_finite"
        self._player.progress(f"trial {len(self._result.outcomes) + 1}: {self._trial.purpose}")
        return self._trial

    @property
    def catches_errors(self) -> bool:
        """Whether the model's errors are caught. Not once the trials have had to start in a process of their own."""
        return 0 not in self._result.first_trials

    def is_current(self, delivery: Delivery) -> bool:
        return delivery.test is not None and delivery.test is self._trial and not self._is_concluded

    def _marked(self, batch: Any) -> Any:
        if self._guard.follows_non_finite:
            self._guard.trails.mark_fields(batch)
        return batch

    def supply(self, entry: RecordedBatch | None, loader: Loader) -> Supply:
        """A loop that fetches ahead gets the same trial again, until a step has run it or the pass is used up."""
        trial, repeats, length = None, 0, max(MAX_FETCHED_AHEAD, loader.length or math.inf)
        while entry and repeats < length:
            before, trial = trial, self._current()
            repeats = repeats + 1 if trial is before else 0
            make = trial.batches.get(entry.source)
            batch = self._marked(make() if make else self._player.batches.load(entry, loader))
            yield batch, Delivery(self._failing, entry, trial)

    def feed_loose(self, fetch: Fetch) -> None:
        """Feeds a loop without a loader. Each trial follows the step before, whose random numbers draw its labels."""
        feeder, entry = self._player.feeder, self._failing.batches[0]
        before = next((step for step in feeder.wanted if step.step == self._failing.step - 1), None)
        if not self._is_led_in and before and before.batches[0].source == entry.source:
            self._is_led_in = True
            fetch.payload, fetch.batch = (
                Delivery(before, before.batches[0]),
                feeder.load_loose(before.batches[0], fetch),
            )
            return
        trial, self._is_led_in = self._current(), False
        make = trial.batches.get(entry.source)
        fetch.payload = Delivery(self._failing, entry, trial)
        fetch.batch = self._marked(make() if make else feeder.load_loose(entry, fetch))

    def _fails(self, delivery: Delivery) -> bool:
        if self._result.fails_by == "violation":
            return _signature(delivery.failure) == _signature(self._result.diagnosis.failure)
        return self._result.fails_by == "non_finite" and delivery.non_finite is not None

    def _conclude(self, outcome: bool | None) -> None:
        if self._trial and self._trial.weights == "startup" and self._result.startup == "own":
            self._result.startup = self._player.shards.startup
        self._is_concluded = True
        self._result.outcomes.append(outcome)
        self._player.save()

    def went_non_finite(self, delivery: Delivery, tensors: list[torch.Tensor]) -> None:
        if self.is_current(delivery) and self._guard.follows_non_finite and not delivery.non_finite:
            jobs, here = self._result.diagnosis.first_non_finite, self._guard.trails.source_of(tensors)
            if jobs and here and _start_of(jobs) != _start_of(here):
                self._conclude(None)

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        self.mended.undo()
        if not self.is_current(delivery):
            return
        if self._result.fails_by == "error" and self.catches_errors and delivery.test.checks_source:
            self._result.outcomes = []  # the error does not come in every step, so trials must start at the job's own
            self._player.finish()
        self._conclude(self._fails(delivery))

    def raised(self, delivery: Delivery, error: ErrorReport) -> None:
        if self.is_current(delivery):
            self._conclude(self._fails(delivery) or signature(error) == self._result.raised or None)


def _start_of(first: FirstNonFinite) -> object:
    """The op and place at which a NaN began. Without an op, the place only says where it was first noticed."""
    return first.op and (first.op, first.file, first.line)


def _signature(failure: Failure | None) -> object:
    return (failure.operand.family, failure.file, failure.line) if failure and failure.operand else None
