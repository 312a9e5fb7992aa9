"""The first replay process: it runs the recorded steps as the job did, unguarded, and stops at the first failure."""

from pathlib import Path
from typing import NoReturn

import torch

from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import LossCheck
from lastgood.records.kinds import Family, NonFinite
from lastgood.records.recording import RecordedStep
from lastgood.records.replays import ConfirmPlan, ConfirmResult
from lastgood.replay import verdict
from lastgood.replay.runtime import state
from lastgood.replay.runtime.feeder import Delivery
from lastgood.replay.runtime.player import Player
from lastgood.replay.runtime.recorded import Recorded
from lastgood.steps.errors import is_plain
from lastgood.steps.observer import Step

_LOSS_TOLERANCE = 1e-3


class Confirm(Player):
    plan: ConfirmPlan
    result: ConfirmResult

    def __init__(self, plan: ConfirmPlan, recorded: Recorded, folder: Path) -> None:
        super().__init__(plan, ConfirmResult(), recorded, folder)
        self._takes_groups = self._made_by_optimizer = False
        self._was_spoiled = False  # as the step began: after an assert the weights cannot be read
        self._first_weights = state.StateCopy()
        self._by_design = state.NonFiniteByDesign(self.models)

    def keep_weights(self) -> None:
        if self.plan.holds_weights:
            self._first_weights.add([weight.tensor for weight in self.models.weights() if not weight.is_buffer])

    def step_began(self, step: Step, inputs: object) -> None:
        super().step_began(step, inputs)
        if self.reruns:
            self._by_design.add_new()
        if self.plan.holds_weights:
            state.hold_weights(self.models)
            if step.number >= self.wanted[0].step:
                self.result.have_weights_moved |= self._first_weights.has_moved()
        self._takes_groups |= step.pass_.held and bool(self.tracker.binder.of_pass(step.pass_))
        self._was_spoiled = self.result.non_finite_step is not None and self._is_spoiled()
        if self.current.step and not self.reruns:
            self.progress(f"replaying step {self.current.step.step}")
            self.result.running = self.current.step.step
            self.save()
        elif step.number % 100 == 1:
            self.progress(f"rerunning from the start, at step {step.number}" if self.reruns else "reaching the step")
            self.save()

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        self.result.running = None
        if not (step.good or delivery.non_finite):
            self._note_stand_ins()
        if not self.reruns:
            self.result.ran.append(step.step)
            self._compare(step, delivery.loss)
        self._note_non_finite(delivery)
        if self.reruns and self.result.non_finite_step and not delivery.non_finite and not self._is_spoiled():
            self.result.non_finite_step = None  # the script has got over it, as the job had
        is_shown = self.result.non_finite_step is not None and (self.reruns or not self._was_good(step, delivery))
        if is_shown and self.plan.family == Family.NON_FINITE:
            self.finish()
        if not self.reruns and step.step == self.wanted[-1].step:
            self.all_passed()

    def went_non_finite(self, what: NonFinite, tensors: list[torch.Tensor]) -> None:
        if not self.current.non_finite and self.current.step and not self.shards.is_before(self.current.step.step):
            self._note_stand_ins()
        super().went_non_finite(what, tensors)

    def _note_stand_ins(self) -> None:
        self.result.lacks = self.result.lacks or self.shards.lacks

    def all_passed(self) -> NoReturn:
        self.finish(done=True)

    def _compare(self, step: RecordedStep, loss: float | None) -> None:
        has_weights = self.recording.weights.fit(step.step).state != "absent" or self.shards.covers(step.step)
        if not (step.good and has_weights) or step.loss is None or loss is None:
            return
        same = abs(loss - step.loss) <= _LOSS_TOLERANCE * max(abs(step.loss), 1e-6)
        if self._takes_groups and not same:
            return  # HF Trainer divides each loss by its accumulation group's size, and our groups start elsewhere
        self.result.losses.append(LossCheck(step=step.step, recorded=float(step.loss), replayed=loss, same=same))

    def restore(self, step: RecordedStep, test: None) -> None:
        super().restore(step, test)
        if self._made_by_optimizer and not self._is_spoiled():
            self.result.non_finite_step, self._made_by_optimizer = None, False  # the job's own update was finite
        self._by_design.add_new()

    def _is_spoiled(self) -> bool:
        return self._by_design.is_exceeded()

    def _was_good(self, step: RecordedStep, delivery: Delivery) -> bool:
        """A step whose gradient overflowed under GradScaler is recorded as good, even where that is the fault."""
        return step.good and not (self.plan.counts_overflow and delivery.non_finite == NonFinite.GRADIENT)

    def _is_jobs_nan(self, step: int) -> bool:
        """The job got over any earlier one. A later one is another fault, and a rerun's verdict says so."""
        first = self.recording.non_finite_step
        return first is None or step == first or (step > first and (self.reruns or not self.plan.is_jobs_code))

    def _is_work_of_stand_ins(self, step: RecordedStep) -> bool:
        """A NaN on weights that are not the job's says nothing against a fault that cannot follow from it."""
        is_of_integers = self.plan.family in (Family.CLASS_TARGET, Family.INDEX_RANGE)
        return self.shards.is_before(step.step) or (is_of_integers and self.shards.lacks is not None)

    def _note_non_finite(self, delivery: Delivery) -> None:
        """A NaN in a step that the job finished well is the replay's own, unless the optimizer made it afterwards."""
        result, step, what = self.result, delivery.step, delivery.non_finite
        if step is None or (step.good and self._is_work_of_stand_ins(step)):
            return
        if what is None:
            if step.good and result.non_finite_step and not self._is_spoiled():
                result.non_finite_step = None  # it has left no trace, so a later error has another cause
        elif what != NonFinite.WEIGHTS and self._was_good(step, delivery):
            result.stray = result.stray or (step.step, what)
        elif result.non_finite_step is None and (what == NonFinite.WEIGHTS or self._is_jobs_nan(step.step)):
            result.non_finite_step, self._made_by_optimizer = step.step, what == NonFinite.WEIGHTS

    def _is_for_want_of_network(self, error: ErrorReport) -> bool:
        """Whether a missing network may explain the error. A lost upload can only explain one unlike the job's."""
        is_like_jobs = self.plan.error is not None and self.plan.error.type == error.type
        return is_plain(error) and bool(self.network.downloads() if is_like_jobs else self.network.connections())

    def script_failed(self, delivery: Delivery, error: ErrorReport) -> NoReturn:
        if self._is_for_want_of_network(error):
            self._note_non_finite(delivery)
            self.finish(error=error)
        if self.plan.family == Family.HOST_ERROR and self.plan.error and self.plan.error.type == error.type:
            error.family = Family.HOST_ERROR if is_plain(error) else error.family
        may_be_apart = self.recording.non_finite_step is None or error.family == Family.CLASS_TARGET
        if error.in_loader or (may_be_apart and not (self._was_spoiled if error.on_device else self._is_spoiled())):
            self.result.non_finite_step = None  # an earlier step's NaN cannot reach a loader, or has left no trace
        self._note_non_finite(delivery)
        step = delivery.step.step if delivery.step else None
        if step in self.result.ran and not verdict.is_same_family(self.plan.family, error.family):
            step = None  # code between passes, such as a metric, can object to how short the replay's passes are
        self.result.error_step = step
        self.finish(error=error)
