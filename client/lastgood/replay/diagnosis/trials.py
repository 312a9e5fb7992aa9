"""Runs the recorded steps once under the guard, then the investigation's trials, through the script's own loop."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from lastgood.batches.sources import Fetch, Pass, length_of
from lastgood.guards.preconditions import Violation
from lastgood.intercept.events import Start
from lastgood.intercept.patch import Patch
from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Failure, FirstNonFinite
from lastgood.records.kinds import Family, NonFinite, Origin, Phase
from lastgood.records.recording import RecordedBatch, RecordedStep
from lastgood.records.replays import FailsBy, TrialsPlan, TrialsResult
from lastgood.replay import claims, exchange
from lastgood.replay.diagnosis import batch_facts, tokens
from lastgood.replay.diagnosis.experiments import Trial
from lastgood.replay.diagnosis.guard import Guard, OpCall
from lastgood.replay.diagnosis.investigation import Investigation, TrialSequence
from lastgood.replay.diagnosis.loader_errors import LoaderInquiry
from lastgood.replay.diagnosis.mended import Mended
from lastgood.replay.diagnosis.repro import write_repro
from lastgood.replay.runtime import state
from lastgood.replay.runtime.player import Delivery, Player, Supply
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.runtime.schedule import DueBatch
from lastgood.replay.standins.traffic import traffic
from lastgood.steps.errors import signature
from lastgood.steps.tracker import Step
from lastgood.system import frames
from lastgood.tensors.pieces import is_finite

_RERUN_LEAD = 2  # steps before the failing one that a rerun guards
_MAX_FETCHED_AHEAD = 64


class Trials(Player[Trial]):
    """A script may exit in the middle of a trial. The driver then starts it again with the result so far."""

    plan: TrialsPlan
    result: TrialsResult

    def __init__(self, plan: TrialsPlan, recorded: Recorded, folder: Path) -> None:
        super().__init__(plan, plan.resume, recorded, folder)
        self.guard = Guard(self, self.models.path_of)
        self._found = self.result.diagnosis
        self._failing = next((step for step in self.wanted if step.step == plan.failing_step), self.wanted[-1])
        self._starts: dict[str, Start] = {}
        self._startup, self._unloaded = state.SavedState(), state.SavedState()
        self._has_nan_weights = False  # as the newest guarded step began
        self._newest_non_finite: FirstNonFinite | None = None
        self._at_failure: state.SavedState | None = None
        self._investigation: TrialSequence | None = None
        self._trial: Trial | None = None
        self._mended = Mended()
        self._led_in = True
        self._concluded = False
        Patch("torch.nn:Module.load_state_dict", self._keeping_unloaded, "keeps untrained weights").apply()
        tokens.note_files_of_ids()

    def _keeping_unloaded(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def load_state_dict(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self.result.started:
                traffic.has_loaded_checkpoint = True
                self._unloaded.add([*module.parameters(), *module.buffers()])
            return original(module, *args, **kwargs)

        return load_state_dict

    @property
    def _has_baseline(self) -> bool:
        return self.result.fails_by is not None

    # Supplying batches

    def _failing_batch(self, source: str | None) -> RecordedBatch | None:
        return next((batch for batch in self._failing.batches if batch.source == source), None)

    def supply(self, loader: Any, pass_: Pass, start: Start) -> Supply[Trial]:
        key = self.key_of(pass_)
        self._starts[key or ""] = start
        entry = self._failing_batch(key)
        if self._at_failure and self._has_baseline and entry:
            self.loaders[entry.source] = loader
            yield from self._trial_batches(entry, loader, start)
            return
        delivery: Delivery[Trial] = Delivery()
        for batch, delivery in super().supply(loader, pass_, start):
            if not self._has_baseline and self._is_guarded(delivery, self.tracker.steps + 1):
                self.guard.trails.mark_fields(batch)
            yield batch, delivery
        if entry and not self.reruns and delivery.step is self.wanted[-1]:
            yield from self._stay_in_pass(entry, loader, start)

    def _stay_in_pass(self, entry: RecordedBatch, loader: Any, start: Start) -> Supply[Trial]:
        """The next epoch may change the dataset or the model. A loop that fetches ahead gets fillers meanwhile."""
        for _ in range(_MAX_FETCHED_AHEAD):
            if self._has_baseline:
                yield from self._trial_batches(entry, loader, start)
                return
            yield (
                self.batches.load(self.batches.good(entry.source, self._failing.step) or entry, loader, start),
                Delivery(),
            )

    def take_over(self, due: DueBatch, loader: Any, start: Start) -> Supply[Trial] | None:
        if due.batch.unbuilt and due.step is self._failing:
            self.result.fails_by = "error"
            LoaderInquiry(self._found, self, self.guard, due.batch, loader, start).run()
            self.finish(done=True)
        is_time = self._has_baseline and due.step.step >= self._failing.step
        return self._trial_batches(self._failing_batch(due.batch.source), loader, start) if is_time else None

    def _trial_batches(self, entry: RecordedBatch | None, loader: Any, start: Start) -> Supply[Trial]:
        """A loop that fetches ahead gets the same trial again, until a step has run it or the pass is used up."""
        trial, repeats, length = None, 0, max(_MAX_FETCHED_AHEAD, length_of(loader) or math.inf)
        while entry and repeats < length:
            before, trial = trial, self._current_trial()
            repeats = repeats + 1 if trial is before else 0
            make = trial.batches.get(entry.source)
            batch = self._marked(make() if make else self.batches.load(entry, loader, start))
            yield batch, Delivery(self._failing, entry, trial)

    def _marked(self, batch: Any) -> Any:
        if self.guard.follows_non_finite:
            self.guard.trails.mark_fields(batch)
        return batch

    def loose_batch(self, pass_: Pass, batch: Any, indices: Any) -> tuple[Delivery[Trial], Any]:
        entry, key = self._failing.batches[0], self.key_of(pass_)
        due = self.schedule.peek(key, 1)
        is_time = self._at_failure or (due and due.step is self._failing)
        if not (self._has_baseline and is_time and key == entry.source):
            delivery, replacement = super().loose_batch(pass_, batch, indices)
            if self._is_guarded(delivery, self.tracker.steps + 1):
                self.guard.trails.mark_fields(replacement or batch)
            return delivery, replacement
        before = next((step for step in self.wanted if step.step == self._failing.step - 1), None)
        if not self._led_in and before and before.batches[0].source == entry.source:
            self._led_in = True  # its random numbers are what the script draws the step's labels from
            return Delivery(before, before.batches[0]), self.load_loose(before.batches[0], batch, pass_)
        trial, self._led_in = self._current_trial(), False
        make = trial.batches.get(entry.source)
        return Delivery(self._failing, entry, trial), self._marked(
            make() if make else self.load_loose(entry, batch, pass_)
        )

    def _current_trial(self) -> Trial:
        self._mended.undo()
        try:
            if self._investigation is None:
                loads = self._unloaded.differs_from(self._startup)
                self._investigation = Investigation(self, self.result, self._failing, self._starts, loads).run()
                self._trial = next(self._investigation)
                for outcome in list(self.result.outcomes):
                    self._trial = self._investigation.send(outcome)
            elif self._concluded:
                self._trial = self._investigation.send(self.result.outcomes[-1])
        except StopIteration:
            self.finish(done=True)
        assert self._trial
        self._concluded = False
        self.guard.follows_non_finite = self._trial.checks_source and self.result.fails_by == "non_finite"
        self.progress(f"trial {len(self.result.outcomes) + 1}: {self._trial.purpose}")
        return self._trial

    # Steps

    def model_seen(self) -> None:
        self._startup.add_new(self.models)
        if self._at_failure:
            self._at_failure.add_new(self.models)

    def _is_current(self, delivery: Delivery[Trial]) -> bool:
        return delivery.test is not None and delivery.test is self._trial and not self._concluded

    def step_began(self, step: Step[Delivery[Trial]], inputs: object) -> None:
        if not all(self._is_current(fetch.payload) for fetch in step.fetches if fetch.payload.test):
            for fetch in step.fetches:
                fetch.payload.step = fetch.payload.test = None
        super().step_began(step, inputs)
        if not self._has_baseline and self._is_guarded(self.current, step.number):
            self._has_nan_weights = any(
                nans for nans, _ in state.count_non_finite(state.all_tensors(self.models)).values()
            )

    def delivered(self, fetch: Fetch[Delivery[Trial]]) -> None:
        if fetch.payload.test is None or self._is_current(fetch.payload):
            super().delivered(fetch)

    def restore(self, step: RecordedStep, test: Trial | None) -> None:
        if test is None or self._at_failure is None:
            super().restore(step, test)
            if step is self._failing:
                self._at_failure = state.SavedState().add_new(self.models).add_optimizers(self.models)
        if test is not None and self._at_failure:
            self._at_failure.restore()
            self.shards.use_recorded(test.weights == "recorded")
            if test.weights != "recorded":
                self._weights.load([])
                self._startup.restore()
            if test.weights == "unloaded":
                self._unloaded.restore()
            state.clear_gradients(self.models)
            self.restore_conditions(self._failing)

    # What the guard reports

    def _is_guarded(self, delivery: Delivery[Trial], number: int) -> bool:
        if self.reruns:
            return number >= self.plan.failing_step - _RERUN_LEAD
        return self._has_baseline or (delivery.step is not None and delivery.step.step >= self._failing.step)

    def is_watching(self) -> bool:
        return self._is_guarded(self.active_delivery(), self.tracker.steps)

    def violated(self, violation: Violation, failure: Failure, call: OpCall | None) -> bool:
        if self.guard.checks_loaders:
            self._note_violation(violation, failure, call)
            return False
        delivery, line = self.active_delivery(), (failure.file, failure.line)
        if delivery.failure or not (violation.fails_on_cuda or violation.fails_on_cpu):
            return True
        is_elsewhere = not self._has_baseline and self.plan.error_line not in (None, line)
        if violation.tensor.is_cpu and (line in self._found.tolerated or is_elsewhere):
            self._found.tolerated += [line] if line not in self._found.tolerated else []
            return False  # the script catches this one
        delivery.failure = failure
        if not self._has_baseline:
            self._note_violation(violation, failure, call)
            self._end_baseline("violation" if self.reruns or delivery.step is self._failing else "non_finite")
        if self.result.fails_by == "violation":
            self._mended.add(violation)
        return True

    def _note_violation(self, violation: Violation, failure: Failure, call: OpCall | None) -> None:
        operand = replace(violation.bad_operand(), counts_up=batch_facts.counts_up(violation.tensor))
        self._found.failure = replace(failure, operand=operand, source=frames.source_around(failure))
        if violation.tensor.is_floating_point() and not is_finite(violation.tensor):
            self._note_trail([violation.tensor])
        if self.recording.contents and call:
            with contextlib.suppress(OSError):
                write_repro(self.folder / exchange.ATTACHMENTS, *call, violation)

    def made_non_finite(self, first: FirstNonFinite) -> None:
        self._newest_non_finite = first

    def _source_of(self, tensors: list[torch.Tensor]) -> FirstNonFinite | None:
        trails = [trail.first for tensor in tensors if (trail := self.guard.trails.of(tensor)) and trail.first]
        return min(trails, key=lambda first: len(first.path), default=None)

    def _note_trail(self, tensors: list[torch.Tensor]) -> None:
        if first := self._source_of(tensors):
            self._found.first_non_finite = replace(first, source=frames.source_around(first))
            if first.op is None and self._has_nan_weights:
                self._found.first_non_finite.in_weights = True

    def went_non_finite(self, what: NonFinite, tensors: list[torch.Tensor]) -> None:
        if not self._has_baseline and not self.current.non_finite and not self._found.first_non_finite:
            self._note_trail(tensors)
        if self._is_current(self.current) and self.guard.follows_non_finite and not self.current.non_finite:
            jobs, here = self._found.first_non_finite, self._source_of(tensors)
            if jobs and here and _start_of(jobs) != _start_of(here):
                self._conclude(None)
        super().went_non_finite(what, tensors)
        is_the_fault = self.plan.by_non_finite and self.plan.last_step == self.plan.failing_step
        if not self._has_baseline and is_the_fault and (self.reruns or self.current.step is self._failing):
            self._end_baseline("non_finite")

    def _end_baseline(self, fails_by: FailsBy) -> None:
        self.result.fails_by, self.result.lacks = fails_by, self.shards.lacks
        self.save()
        self.guard.follows_non_finite = False
        self.guard.trails.clear()
        self._led_in = False
        if (first := self._found.first_non_finite) and first.phase == Phase.OPTIMIZER:
            claims.blame(self._found, Origin.MODEL, "the optimizer made it from finite gradients")
            self.finish(done=True)
        if self.reruns:
            self.finish(done=True)

    # Conclusions

    def _fails(self, delivery: Delivery[Trial]) -> bool:
        if self.result.fails_by == "violation":
            return _signature(delivery.failure) == _signature(self._found.failure)
        return self.result.fails_by == "non_finite" and delivery.non_finite is not None

    def _conclude(self, outcome: bool | None) -> None:
        if self._trial and self._trial.weights == "startup" and self.result.startup == "own":
            self.result.startup = self.shards.startup
        self._concluded = True
        self.result.outcomes.append(outcome)
        self.save()

    def step_passed(self, delivery: Delivery[Trial], step: RecordedStep) -> None:
        self._mended.undo()
        if self._is_current(delivery):
            self._conclude(self._fails(delivery))
        elif not self._has_baseline and not self.reruns:
            self.result.ran.append(step.step)
            if step.step >= self.plan.last_step and self.plan.by_non_finite:
                self._end_baseline("non_finite")
            elif step.step >= self.plan.last_step:
                self._finish_without_violation()

    def script_failed(self, delivery: Delivery[Trial], error: ErrorReport) -> NoReturn:
        if self._is_current(delivery):
            self._conclude(self._fails(delivery) or signature(error) == self.result.raised or None)
        elif not self._has_baseline and delivery.step and self._is_guarded(delivery, self.tracker.steps):
            if error.type == self.plan.error_type and delivery.step is self._failing:
                self._note_error(error)
            elif error.family:
                self._finish_without_violation()
        self.finish(error=error)

    def _note_error(self, error: ErrorReport) -> None:
        """No guard can avert it, so each trial that fails will end its process."""
        self._found.no_violation, self.result.raised = True, signature(error)
        if error.family == Family.NON_FINITE and (first := self._newest_non_finite):  # anomaly mode has stopped at it
            self._found.first_non_finite = replace(first, source=frames.source_around(first))
        self._end_baseline("error")

    def _finish_without_violation(self) -> NoReturn:
        self._found.no_violation = True
        self.finish(done=True)


def _start_of(first: FirstNonFinite) -> object:
    """Without an op, the place only says where the value was first noticed."""
    return first.op and (first.op, first.file, first.line)


def _signature(failure: Failure | None) -> object:
    return (failure.operand.family, failure.file, failure.line) if failure and failure.operand else None
