"""The observer that carries out `--on-fault skip` or `stop`, and a quarantine.

If the recorder fails, the protection goes on without it. If the protection fails, it stops the job: somebody trusts it.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.errors import BadBatchError
from lastgood.guards import agreement, causes, kernels
from lastgood.guards.flags import Flags
from lastgood.guards.gate import Decision, Gate
from lastgood.guards.handlers import would_be_caught
from lastgood.guards.preconditions import check_distribution
from lastgood.hook.device import devices
from lastgood.hook.gate_status import GateStatus, Gating
from lastgood.hook.protection import cover
from lastgood.hook.protection.drop_log import DropLog
from lastgood.hook.protection.gate_reach import GateReach
from lastgood.hook.protection.gradient_use import GradientUse
from lastgood.hook.protection.healing import Healing
from lastgood.hook.protection.quarantine import Quarantine
from lastgood.hook.protection.replacing import Replacer
from lastgood.hook.protection.skips import Skips
from lastgood.hook.protection.updates import Updates
from lastgood.hook.rank import identity
from lastgood.hook.recorder import Recorder
from lastgood.intercept import registry, threads
from lastgood.intercept.boundary import boundary
from lastgood.records.captures import ErrorReport
from lastgood.records.kinds import Family, Pool
from lastgood.records.memory import Growth
from lastgood.settings import Settings
from lastgood.steps.errors import describe_error
from lastgood.steps.observer import Inputs, Observer, Step, StepEnd, StepPart
from lastgood.steps.tracker import StepTracker
from lastgood.system.warnings import warn_once, write_line
from lastgood.tensors.cuda_state import waiting_allowed

_DECISIONS_BEFORE_COVER = 2
_UNCHECKED = "the declared limits are checked only while recording"


class Protector(Observer):
    def __init__(self, settings: Settings, tracker: StepTracker, skips: Skips, status: GateStatus) -> None:
        self._settings, self._tracker, self._status = settings, tracker, status
        self._skips, self._training = skips, skips.training
        self._quarantine = Quarantine(settings.quarantine, self._training)
        self._replacer = Replacer(tracker, skips, self._growth_of) if settings.on_fault == "skip" else None
        self._gate = Gate(Flags(lambda tensor: devices.device_for(tensor) is not None))
        healing = Healing(self._quarantine, status, lambda: tracker.tell(Recorder.newly_blamed))
        self._updates = Updates(settings, self._gate, tracker.models, healing, self)
        self._drop_log = DropLog(settings, tracker, self._updates.repeats, skips.hide)
        self._reach, self._gradient_use = GateReach(), GradientUse(tracker.models)
        self._guards: kernels.Guards | None = None
        self._has_waiting_steps = self._has_loader = self._has_seen_model = self._has_told_cover = False
        self._decisions_before_step = 0
        self._told_counts: cover.Counts | None = None
        self._spared: ErrorReport | None = None  # in the open step
        self._recorders_error: Exception | None = None
        if self._is_gated:
            registry.install_gate()
            status.buffer_before_step, status.has_guards = self._updates.buffers.as_saved, kernels.are_available()
            if status.has_guards:
                self._guards = kernels.Guards(self._gate.flags, self._is_in_step, self._training.fetched_at)

    @property
    def _is_gated(self) -> bool:
        return self._status.policy != "record"

    def _growth_of(self, pool: Pool) -> Growth | None:
        return self._tracker.tell(Recorder.memory_growth, pool)

    def _is_in_step(self) -> bool:
        is_ours = self in boundary.tracker.observers and threads.may_be_watched()
        return is_ours and bool(self._tracker.step or self._tracker.binder.pending)

    def _arm_guards(self) -> None:
        """Lets the guards change values only while the gate can hold an update back."""
        if self._settings.on_fault == "record":
            return
        self._reach.follow(self._updates.decisions)
        self._gate.flags.arm(self._reach.can_hold_back)
        self._gate.flags.prepare(self._tracker.models.trained)
        if self._reach.bypass:
            self._status.policy, self._status.has_guards, self._status.reads_gradients = "record", False, False
        if (reason := self._reach.reason_to_tell) and identity.launched_as()[0] == 0:
            warn_once("bypass", cover.bypassed(self._settings.on_fault, reason), about=reason)
        if self._updates.decisions >= _DECISIONS_BEFORE_COVER:
            self._tell_cover()

    optimizer_created = graph_captured = _arm_guards

    # Batches

    def pass_opened(self, pass_: Pass, loader: Loader) -> None:
        pass_.in_workers = pass_.in_workers or Observer()  # with any, a worker says which samples were behind an error
        self._training.pass_opened(pass_)
        self._quarantine.apply_to(pass_, loader)
        self._has_loader |= loader.has_indices

    def indices_drawn(self, pass_: Pass, indices: Any) -> Any:
        return self._quarantine.without_listed(pass_, indices)

    def fetch_starting(self, pass_: Pass) -> None:
        self.pass_ended(pass_)
        self._stop_at_known_fault()

    def fetched(self, fetch: Fetch) -> None:
        self._arm_guards()

    def fetch_failed(self, fetch: Fetch, error: Exception) -> bool:
        return self._replacer is not None and self._replacer.mend(fetch, error)

    def pass_ended(self, pass_: Pass) -> None:
        self._training.fetch_starting(pass_)
        self._training.check()
        self._skips.try_again()

    # Steps

    def step_began(self, step: Step, inputs: Any) -> None:
        if self._replacer:
            self._updates.repeats.step_began(step, begins_update=self._decisions_before_step != self._updates.decisions)
        if self._is_gated and (self._decisions_before_step != self._updates.decisions or not self._has_waiting_steps):
            self._updates.buffers.save()
            self._has_waiting_steps = False
        self._decisions_before_step = self._updates.decisions

    def model_seen(self) -> None:
        if self._is_gated:
            self._has_seen_model = True
            self._updates.buffers.save(only_new=True)

    def forward_starting(self, module: Module, inputs: Inputs) -> None:
        self._training.check(module)
        if self._replacer:
            self._replacer.before_forward(module, inputs)
        self._stop_at_known_fault()
        self._arm_guards()

    def _stop_at_known_fault(self) -> None:
        """Stops for a step that never came to the gate, as in an evaluation. With peers, the next update does."""
        if self._status.policy == "stop" and (code := self._tracker.tell(Recorder.take_fault)):
            self._gate.note(code)
            if agreement.place_in_job()[1] == 1:
                self._updates.decision = None
                self._updates.is_dropped(None)

    def forward_failed(self, module: Module, error: Exception, is_inside_ddp: bool) -> Inputs | None:
        if not (self._replacer and self._reach.can_hold_back):
            return None
        if spare := self._replacer.inputs_after(module, error, is_inside_ddp):
            found = describe_error(error)
            self._gate.flags.raise_on_host(causes.MEMORY if found.pool else causes.ERROR)
            self._spared = replace(found, family=found.family or Family.HOST_ERROR)
        return spare

    def distribution_refused(self, distribution: Any) -> bool:
        if not (self._is_gated and self._is_in_step() and self._reach.can_hold_back):
            return False
        if would_be_caught(ValueError, fetched_at=self._training.fetched_at) or not check_distribution(distribution):
            return False
        self._gate.flags.raise_on_host(causes.DISTRIBUTION)
        return True

    def backward_starting(self, gradients: Any) -> None:
        if self._is_gated:
            if (step := self._tracker.step) and step.loss is not None:
                self._gate.note_loss(step.loss)
            self._updates.before_backward()
            self._gradient_use.backward_starting(is_scaled=step is not None and step.scale is not None)
            self._status.reads_gradients = self._gradient_use.is_direct
        self._arm_guards()

    def backward_done(self) -> None:
        if step := self._tracker.step:
            self._training.step_trained(step)
        if self._is_gated:
            self._gradient_use.backward_done()
            self._updates.after_backward(is_scaled=step is not None and step.scale is not None)
        self._arm_guards()

    def optimizer_stepping(self, optimizer: Optimizer) -> None:
        if self._is_gated:
            self._tracker.models.see_optimizer(optimizer)
            self._gradient_use.optimizer_stepping()
            self._updates.before_step(optimizer)
            self._tracker.tell(Recorder.gate_waited)
        self._arm_guards()

    def closure_given(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any] | None:
        return functools.partial(_then_gate, closure, optimizer) if self._is_gated else None

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if step := self._tracker.step:
            self._training.step_trained(step)
        if self._is_gated and not self._updates.after_step(optimizer):
            self._tracker.tell(Recorder.update_passed)

    def scaler_stepping(self, scaler: Any, optimizer: Optimizer) -> bool:
        is_left_out = self._is_gated and self._updates.before_scaler_step(scaler, optimizer)
        self._arm_guards()
        return is_left_out

    def scaler_updating(self, scaler: Any) -> float | None:
        if not (self._is_gated and self._updates.keeps_scale(scaler)):
            return None
        with waiting_allowed():  # as a number: a scaler that was given a torch.device refuses any tensor
            return scaler.get_scale()

    def graph_capturing(self, part: StepPart) -> None:
        self._reach.graph_capturing(part)
        self._arm_guards()

    def optimizer_in_backward(self) -> None:
        self._reach.bypass = "an optimizer steps inside the backward pass"
        self._arm_guards()

    def step_ending(self, step: Step, by: StepEnd) -> None:
        self._training.step_ended(step)
        self._reach.step_ended(step)
        self._status.of_step = self._close(step, by) if self._is_gated else None
        self._arm_guards()

    def _close(self, step: Step, by: StepEnd) -> Gating:
        decision = self._updates.decision if self._decisions_before_step != self._updates.decisions else None
        waits = step.training and decision is None
        code = self._gate.end_step(
            feeds_update=waits or self._settings.on_fault == "stop",
            has_backward=step.backwards > 0,
            # Where no fetch lies between two steps, what ran after the update may have prepared the next batch.
            leaves_flags=decision is not None and by == "model",
        )
        self._has_waiting_steps |= waits
        self._updates.step_ended()
        spared, self._spared = self._spared, None
        return Gating(
            code,
            update=self._decisions_before_step,
            feeds_update=waits or bool(decision and decision.code),
            has_passed=decision is not None and not decision.code,
            is_left_to_script=waits and (not step.backwards or by == "exit"),
            error=spared,
        )

    # What `Updates` tells its witness

    def gradients_read(self, norm: Tensor | float | None) -> None:
        self._tracker.tell(Recorder.gate_read_gradients, norm)

    def dropping(self, decision: Decision, times: int) -> None:
        for notice in self._drop_log.tell(decision, times, self._status.healed):
            self._tracker.tell(Recorder.add_notice, notice)
        self._tracker.tell(Recorder.update_dropped, decision, self._decisions_before_step)

    def stopping(self, decision: Decision, in_a_row: int) -> None:
        self._tracker.tell(Recorder.update_dropped, decision, self._decisions_before_step)
        self._tracker.end_step("loader")
        self._tracker.tell(Recorder.gate_stopping, decision, self._decisions_before_step - in_a_row)

    # Endings

    def _tell_cover(self) -> None:
        was_told, self._has_told_cover = self._has_told_cover, True
        if not was_told and self._is_gated and identity.launched_as()[0] == 0:
            peers = self._updates.peers if self._updates.decisions else None
            seen = {"has_optimizer": self._updates.has_optimizer, "sees_model": self._has_seen_model}
            write_line(cover.describe(self._settings.on_fault, peers, has_loader=self._has_loader, **seen))

    def exiting(self) -> None:
        if self._updates.backwards:
            self._tell_cover()
        self._skips.try_again(is_final=True)
        left_out = len(self._quarantine.left_out)
        counts = cover.Counts(len(self._skips.different), self._skips.count, left_out, self._updates.dropped)
        if any(counts) and counts != self._told_counts:
            self._told_counts = counts
            write_line(cover.summary(counts, *identity.launched_as()))

    def part_ended(self, error: BaseException | None) -> None:
        self.exiting()

    @property
    def _options(self) -> str:
        return f"--on-fault {self._settings.on_fault}" if self._is_gated else "--quarantine"

    def other_broke(self, error: Exception) -> None:
        self._recorders_error = error
        self.limit_declared()
        warn_once("unrecorded", f"{self._options} goes on, but no further fault will be diagnosed")

    def limit_declared(self) -> None:
        if self._recorders_error and self._is_gated and (self._settings.limits or self._tracker.limits):
            raise self._give_up(_UNCHECKED, self._recorders_error)

    def broke(self, error: Exception) -> None:
        if not describe_error(error).on_device:  # else the script is about to meet it too
            raise self._give_up("it has met an error", error) from None

    def _give_up(self, why: str, error: Exception) -> BadBatchError:
        self._tracker.stop()
        if self._guards:
            self._guards.remove()
        message = (
            f"lastgood stopped the run, since {self._options} cannot go on: {why}: {type(error).__name__}: {error}"
        )
        return BadBatchError(message, Family.PEER_LOST if describe_error(error).peer_lost else Family.NONE)


def _then_gate(closure: Callable[[], Any], optimizer: Optimizer) -> Any:
    loss = closure()
    boundary.tell(Observer.optimizer_stepping, optimizer)
    return loss
