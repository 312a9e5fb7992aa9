"""Finds how the recorded step fails under the guard: at which op, from which first NaN, or by which exception."""

import contextlib
from dataclasses import replace
from typing import NoReturn

import torch

from lastgood.guards.preconditions import Violation
from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Failure, FirstNonFinite
from lastgood.records.kinds import Family, Origin, Phase
from lastgood.records.recording import RecordedStep
from lastgood.records.replays import FailsBy, TrialsPlan, TrialsResult
from lastgood.replay import claims, exchange
from lastgood.replay.diagnosis import batch_facts
from lastgood.replay.diagnosis.guard import Guard, OpCall
from lastgood.replay.diagnosis.numpy_events import NumpyEvents
from lastgood.replay.diagnosis.repro import write_repro
from lastgood.replay.runtime import state
from lastgood.replay.runtime.feeder import Delivery
from lastgood.replay.runtime.player import Player
from lastgood.replay.runtime.recorded import UnusableBatchError
from lastgood.steps.errors import signature
from lastgood.system import frames
from lastgood.tensors.pieces import is_finite

_RERUN_LEAD = 2  # steps before the failing one that a rerun guards


class Baseline:
    """Runs the recorded steps up to the failure. It is over once it has set the result's `fails_by`."""

    def __init__(
        self, player: Player, plan: TrialsPlan, result: TrialsResult, guard: Guard, failing: RecordedStep
    ) -> None:
        self._player, self._plan, self._result, self._guard, self._failing = player, plan, result, guard, failing
        self._found = result.diagnosis
        self._has_nan_weights = False  # as the newest guarded step began
        self.newest_non_finite: FirstNonFinite | None = None
        self._numpy = NumpyEvents(player.tracker)
        if not result.fails_by:
            self._numpy.listen()

    def is_guarded(self, delivery: Delivery, number: int) -> bool:
        if self._player.reruns:
            return number >= self._plan.failing_step - _RERUN_LEAD
        return delivery.step is not None and delivery.step.step >= self._failing.step

    def step_began(self, number: int) -> None:
        if self.is_guarded(self._player.current, number):
            counts = state.count_non_finite(state.all_tensors(self._player.models))
            self._has_nan_weights = any(nans for nans, _ in counts.values())

    def note_violation(self, violation: Violation, failure: Failure, call: OpCall | None) -> None:
        operand = replace(violation.bad_operand(), counts_up=batch_facts.counts_up(violation.tensor))
        with contextlib.suppress(UnusableBatchError):
            fields = (leaf for one in self._failing.batches for leaf in self._player.recorded.leaves(one).values())
            operand.is_from_batch = any(batch_facts.has_all_of(field, violation.tensor) for field in fields)
        self._found.failure = replace(failure, operand=operand, source=frames.source_around(failure))
        if violation.tensor.is_floating_point() and not is_finite(violation.tensor):
            self._note_trail([violation.tensor])
        if self._player.recording.contents and call:
            with contextlib.suppress(OSError):
                write_repro(self._player.folder / exchange.ATTACHMENTS, *call, violation)

    def violated(self, delivery: Delivery, violation: Violation, failure: Failure, call: OpCall | None) -> None:
        self.note_violation(violation, failure, call)
        self._end("violation" if self._player.reruns or delivery.step is self._failing else "non_finite")

    def _note_trail(self, tensors: list[torch.Tensor]) -> None:
        if first := self._guard.trails.source_of(tensors):
            self._found.first_non_finite = replace(first, source=frames.source_around(first))
            if first.op is None and self._has_nan_weights:
                self._found.first_non_finite.in_weights = True
            elif first.op is None:
                self._found.first_non_finite.numpy = self._numpy.new_ones() or None

    def went_non_finite(self, delivery: Delivery, tensors: list[torch.Tensor]) -> None:
        if not delivery.non_finite and not self._found.first_non_finite:
            self._note_trail(tensors)
        is_the_fault = self._plan.by_non_finite and self._plan.last_step == self._plan.failing_step
        if is_the_fault and (self._player.reruns or delivery.step is self._failing):
            self._end("non_finite")

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        if self._player.reruns:
            return
        self._result.ran.append(step.step)
        if step.step >= self._plan.last_step and self._plan.by_non_finite:
            self._end("non_finite")
        elif step.step >= self._plan.last_step:
            self._finish_without_violation()

    def raised(self, delivery: Delivery, error: ErrorReport) -> None:
        if not (delivery.step and self.is_guarded(delivery, self._player.tracker.steps)):
            return
        is_jobs = error.type == self._plan.error_type or (self._plan.limits_room and error.pool)
        if is_jobs and delivery.step is self._failing:
            self._found.no_violation, self._result.raised = True, signature(error)
            if error.family == Family.NON_FINITE and (first := self.newest_non_finite):  # anomaly mode stopped at it
                self._found.first_non_finite = replace(first, source=frames.source_around(first))
            self._end("error")
        elif error.family:
            self._finish_without_violation()

    def _finish_without_violation(self) -> NoReturn:
        self._found.no_violation = True
        self._player.finish(done=True)

    def _end(self, fails_by: FailsBy) -> None:
        self._result.fails_by, self._result.lacks = fails_by, self._player.shards.lacks
        self._player.save()
        self._guard.follows_non_finite = False
        self._guard.trails.clear()
        if (first := self._found.first_non_finite) and first.phase == Phase.OPTIMIZER:
            claims.blame(self._found, Origin.MODEL, "the optimizer made it from finite gradients")
            self._player.finish(done=True)
        if self._player.reruns:
            self._player.finish(done=True)
