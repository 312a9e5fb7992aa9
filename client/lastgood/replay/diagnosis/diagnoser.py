"""The player of a diagnosis: it runs the recorded steps once under the guard, for the baseline, and then the trials."""

from pathlib import Path
from typing import NoReturn

import torch

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.guards.preconditions import Violation
from lastgood.guards.spares import Spares
from lastgood.intercept import registry
from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Failure, FirstNonFinite
from lastgood.records.kinds import NonFinite
from lastgood.records.recording import RecordedBatch, RecordedStep
from lastgood.records.replays import TrialsPlan, TrialsResult
from lastgood.replay.diagnosis import tokens
from lastgood.replay.diagnosis.baseline import Baseline
from lastgood.replay.diagnosis.experiments import Trial
from lastgood.replay.diagnosis.guard import Guard, OpCall
from lastgood.replay.diagnosis.loader_errors import LoaderInquiry
from lastgood.replay.diagnosis.trial_weights import TrialWeights
from lastgood.replay.diagnosis.trials import MAX_FETCHED_AHEAD, Trials
from lastgood.replay.runtime.feeder import Delivery, Supply
from lastgood.replay.runtime.player import Player
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.runtime.schedule import DueBatch
from lastgood.steps.errors import describe_error
from lastgood.steps.observer import Inputs, Step
from lastgood.system import frames

_SPARE_BYTES = 64 << 20  # the GPU may have room for the step and little more


class Diagnoser(Player):
    plan: TrialsPlan
    result: TrialsResult

    def __init__(self, plan: TrialsPlan, recorded: Recorded, folder: Path) -> None:
        super().__init__(plan, plan.resume, recorded, folder)
        self.guard, self._weights = Guard(self, self.models.path_of), TrialWeights(self)
        self._failing = next((step for step in self.wanted if step.step == plan.failing_step), self.wanted[-1])
        self._baseline = Baseline(self, plan, self.result, self.guard, self._failing)
        self._trials = Trials(self, self.result, self.guard, self._failing, self._weights)
        self._spares = Spares(_SPARE_BYTES)
        tokens.note_files_of_ids()
        if plan.error_type:
            registry.install_gate()  # which sees an exception inside DDP

    @property
    def _phase(self) -> Baseline | Trials:
        return self._trials if self.result.fails_by else self._baseline

    def _is_guarded(self, delivery: Delivery, number: int) -> bool:
        return self._phase is self._trials or self._baseline.is_guarded(delivery, number)

    # Batches

    def _failing_batch(self, source: str | None) -> RecordedBatch | None:
        return next((batch for batch in self._failing.batches if batch.source == source), None)

    def supply(self, loader: Loader, pass_: Pass) -> Supply:
        entry = self._failing_batch(self.feeder.key_of(pass_))
        if entry and self._weights.at_failure and self._phase is self._trials:
            self.loaders[entry.source] = loader
            yield from self._trials.supply(entry, loader)
            return
        delivery = Delivery()
        for batch, delivery in super().supply(loader, pass_):
            if self._phase is self._baseline and self._is_guarded(delivery, self.tracker.steps + 1):
                self.guard.trails.mark_fields(batch)
            yield batch, delivery
        if entry and not self.reruns and delivery.step is self.wanted[-1]:
            yield from self._stay_in_pass(entry, loader)

    def _stay_in_pass(self, entry: RecordedBatch, loader: Loader) -> Supply:
        """Keeps the script in this pass, since the next may change dataset or model. Look-ahead gets fillers."""
        for _ in range(MAX_FETCHED_AHEAD):
            if self._phase is self._trials:
                yield from self._trials.supply(entry, loader)
                return
            yield self.batches.load(self.batches.good(entry.source, self._failing.step) or entry, loader), Delivery()

    def take_over(self, due: DueBatch, loader: Loader) -> Supply | None:
        if due.batch.unbuilt and due.step is self._failing:
            self.result.fails_by = "error"
            LoaderInquiry(self.result.diagnosis, self, self.guard, due.batch, loader).run()
            self.finish(done=True)
        is_time = self._phase is self._trials and due.step.step >= self._failing.step
        return self._trials.supply(self._failing_batch(due.batch.source), loader) if is_time else None

    def fetched(self, fetch: Fetch) -> None:
        due = self.feeder.schedule.peek(key := self.feeder.key_of(fetch.pass_), 1)
        is_time = self._weights.at_failure or (due and due.step is self._failing)
        if is_time and self._phase is self._trials and key == self._failing.batches[0].source:
            return self._trials.feed_loose(fetch)
        super().fetched(fetch)
        if self._is_guarded(fetch.payload, self.tracker.steps + 1):
            self.guard.trails.mark_fields(fetch.batch)

    def delivered(self, fetch: Fetch) -> None:
        if fetch.payload.test is None or self._trials.is_current(fetch.payload):
            super().delivered(fetch)

    # Steps

    def keep_weights(self) -> None:
        self._weights.keep_new()

    def step_began(self, step: Step, inputs: object) -> None:
        if not all(self._trials.is_current(fetch.payload) for fetch in step.fetches if fetch.payload.test):
            for fetch in step.fetches:
                fetch.payload.step = fetch.payload.test = None
        super().step_began(step, inputs)
        if self._phase is self._baseline:
            self._baseline.step_began(step.number)

    def restore(self, step: RecordedStep, test: Trial | None) -> None:
        if test is None or self._weights.at_failure is None:
            super().restore(step, test)
            if step is self._failing:
                self._weights.keep_at_failure()
        if test is not None:
            self._weights.restore_for(test)
            self.restore_conditions(self._failing)

    def forward_starting(self, module: torch.nn.Module, inputs: Inputs) -> None:
        if self.plan.error_type and self.models.see(module).name:
            self._spares.keep(module, inputs)

    def forward_failed(self, module: torch.nn.Module, error: Exception, is_inside_ddp: bool) -> Inputs | None:
        """Answers the job's own exception with inputs that the model has taken well, so that the script goes on."""
        self._spares.forget_failed(module)
        self.lift_room()
        described = describe_error(error, outer=frames.callers())
        line = described.place and (described.place.file, described.place.line)
        is_jobs = (described.type, line) == (self.plan.error_type, self.plan.error_line)
        if not (is_jobs or (self.room and described.pool)) or not self._trials.catches_errors:
            return None
        if self._phase is self._baseline and self.current.step is not self._failing:
            return None
        if spare := self._spares.take(module, is_inside_ddp):
            self._phase.raised(self.current, described)
        return spare

    def went_non_finite(self, what: NonFinite, tensors: list[torch.Tensor]) -> None:
        self._phase.went_non_finite(self.current, tensors)
        super().went_non_finite(what, tensors)

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        self._phase.step_passed(delivery, step)

    def script_failed(self, delivery: Delivery, error: ErrorReport) -> NoReturn:
        self._phase.raised(delivery, error)
        self.finish(error=error)

    # What the guard reports

    def is_watching(self) -> bool:
        return self._is_guarded(self.active_delivery(), self.tracker.steps)

    def violated(self, violation: Violation, failure: Failure, call: OpCall | None) -> bool:
        if self.guard.checks_loaders:
            self._baseline.note_violation(violation, failure, call)
            return False
        delivery, line, tolerated = (
            self.active_delivery(),
            (failure.file, failure.line),
            self.result.diagnosis.tolerated,
        )
        if delivery.failure or not (violation.fails_on_cuda or violation.fails_on_cpu):
            return True
        is_elsewhere = self._phase is self._baseline and self.plan.error_line not in (None, line)
        if violation.tensor.is_cpu and (line in tolerated or is_elsewhere):
            tolerated += [line] if line not in tolerated else []
            return False  # the script catches this one
        delivery.failure = failure
        if self._phase is self._baseline:
            self._baseline.violated(delivery, violation, failure, call)
        if self.result.fails_by == "violation":
            self._trials.mended.add(violation)
        return True

    def made_non_finite(self, first: FirstNonFinite) -> None:
        self._baseline.newest_non_finite = first
