"""The listener under `--on-fault skip` or `stop`, or with a quarantine. It passes each event on to the recorder.

If the recorder fails, the protection goes on without it. If the protection fails, it stops the job: somebody trusts it.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from lastgood.batches.sources import Fetch, Pass
from lastgood.errors import BadBatchError
from lastgood.guards import agreement, causes, kernels
from lastgood.guards.flags import Flags
from lastgood.guards.gate import Gate, Verdict
from lastgood.guards.handlers import would_be_caught
from lastgood.guards.preconditions import check_distribution
from lastgood.hook.health.confirmer import Confirmer
from lastgood.hook.protection import cover
from lastgood.hook.protection.gate_reach import GateReach
from lastgood.hook.protection.quarantine import Quarantine
from lastgood.hook.protection.replacing import Replacer
from lastgood.hook.protection.updates import Updates
from lastgood.hook.rank import identity
from lastgood.hook.recorder import Recorder
from lastgood.hook.state.worker import IndicesOnly
from lastgood.intercept import events, registry, threads
from lastgood.intercept.boundary import boundary
from lastgood.intercept.events import Opened, Replacement
from lastgood.records.captures import ErrorReport
from lastgood.records.kinds import Family
from lastgood.records.spool import Notice
from lastgood.spool import layout
from lastgood.steps.errors import describe_error
from lastgood.steps.tracker import Step
from lastgood.system import documents, frames
from lastgood.system.warnings import warn_once, write_line
from lastgood.tensors.cuda_state import waiting_allowed

Result = TypeVar("Result")
_DECISIONS_BEFORE_COVER = 2
_BEFORE_A_GRAPH = (events.OptimizerCreated, events.Fetched, events.ForwardStarting, events.BackwardStarting)


class Protector:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self._tracker, self._settings = recorder, recorder.tracker, recorder.settings
        self._is_recording = True
        self._skips, self._training = recorder.skips, recorder.skips.training
        self._quarantine = Quarantine(self._settings.quarantine, self._training)
        self._replacer = Replacer(self._tracker, self._skips)
        self._gate = Gate(Flags(lambda tensor: recorder.device_for(tensor) is not None))
        self._updates = Updates(self._settings, self._gate, self._tracker.models, recorder.device_for, self)
        self._is_gated = self._settings.on_fault != "record"
        self._reach = GateReach()
        self._guards: kernels.Guards | None = None
        self._event: type = type(None)  # the one that is being handled
        self._has_waiting_steps = self._has_loader = self._has_seen_model = self._has_told_cover = False
        self._decisions_before_step = 0
        self._told_counts: cover.Counts | None = None
        self._causes_with_shards: set[int] = set()
        self._spared: ErrorReport | None = None  # in the open step
        self._tracker.observer = self
        recorder.skips.tell = self._notify
        if self._is_gated:
            registry.install_gate()
            recorder.buffer_before_step = self._updates.buffers.as_saved
            if kernels.are_available():
                self._guards = kernels.Guards(self._gate.flags, self._is_in_step, self._training.fetched_at)
                recorder.has_guards = True

    def _is_in_step(self) -> bool:
        is_ours = boundary.listener is self and threads.may_be_watched()
        return is_ours and bool(self._tracker.step or self._tracker.binder.pending)

    # Failures of our own

    def _record(self, work: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return work(*arguments) if self._is_recording else None
        except BadBatchError:
            raise
        except Exception as error:
            if frames.raised_by_signal_handler(error):
                raise
            self.broke(error)
            return None

    def _confirm(self, work: Callable[..., Result], *arguments: Any) -> Result | None:
        """For a method of the confirmer, which exists once a batch or a model has been seen."""
        return self._record(work, self.recorder.confirmer, *arguments) if self.recorder.is_open else None

    def _notify(self, notice: Notice) -> None:
        if self.recorder.is_open:
            self._record(self.recorder.spool.add_notice, notice)

    def broke(self, error: Exception) -> None:
        was_recording, self._is_recording = self._is_recording, False
        if was_recording:
            self.recorder.broke(error)
        if describe_error(error).on_device:
            return boundary.stop()
        boundary.listen(self)
        if self._is_gated and self.recorder.declared:
            raise self._give_up("the declared limits are checked only while recording", error)
        warn_once("unrecorded", f"{self._options} goes on, but no further fault will be diagnosed")

    @property
    def _options(self) -> str:
        return f"--on-fault {self._settings.on_fault}" if self._is_gated else "--quarantine"

    def _protect(self, work: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return work(*arguments)
        except BadBatchError:
            raise
        except Exception as error:
            if frames.raised_by_signal_handler(error) or describe_error(error).on_device:
                raise
            raise self._give_up("it has met an error", error) from None

    def _give_up(self, why: str, error: Exception) -> BadBatchError:
        boundary.stop()
        if self._guards:
            self._guards.remove()
        message = (
            f"lastgood stopped the run, since {self._options} cannot go on: {why}: {type(error).__name__}: {error}"
        )
        return BadBatchError(message, Family.PEER_LOST if describe_error(error).peer_lost else Family.NONE)

    # Events

    def handle(self, event: events.Event) -> Opened | Replacement | None:
        if isinstance(event, events.ExitEvent):
            self._event = type(event)
            if isinstance(event, events.Exiting | events.CellEnded):
                self._sum_up()
            return self.recorder.handle(event)
        return self._protect(self._handle, event)

    def _sum_up(self) -> None:
        if self._updates.backwards:
            self._tell_cover()
        self._skips.try_again(is_last_chance=True)
        left_out = len(self._quarantine.left_out)
        counts = cover.Counts(len(self._skips.different), self._skips.count, left_out, self._updates.dropped)
        if any(counts) and counts != self._told_counts:
            self._told_counts = counts
            write_line(cover.summary(counts, *identity.launched_as()))

    def _handle(self, event: events.Event) -> Opened | Replacement | None:
        self._event, generation = type(event), self._tracker.models.generation
        answer = self._record(self.recorder.handle, event) if self._is_recording else self._follow(event)
        self._follow_training(event)
        match event:
            case events.PassOpening(loader, held):
                opened = answer or Opened(self._tracker.new_pass(loader, held), IndicesOnly())
                assert isinstance(opened, Opened)
                self._training.pass_opened(opened.pass_)
                self._quarantine.apply_to(opened.pass_, loader)
                self._has_loader |= not isinstance(loader.dataset, IterableDataset)
                return opened
            case events.IndicesDrawn(pass_, indices):
                return Replacement(self._quarantine.without_listed(pass_, indices))
            case events.ForwardStarting() if self._is_gated and generation != self._tracker.models.generation:
                self._has_seen_model = True
                self._updates.buffers.save(only_new=True)
        skipped = self._under_skip(event) if self._settings.on_fault == "skip" else None
        answer = skipped or (self._at_gate(event) if self._is_gated else None) or answer
        if self._settings.on_fault != "record":
            self._arm_guards(event)
        return answer

    def _arm_guards(self, event: events.Event) -> None:
        self._reach.follow(event, self._updates.decisions)
        self._gate.flags.arm(self._reach.can_hold_back)
        if isinstance(event, _BEFORE_A_GRAPH):
            self._gate.flags.prepare(self._tracker.models.trained()[:1])
        if self._reach.bypass and self._is_gated:
            self._is_gated = False
            self.recorder.only_record()
        if (reason := self._reach.reason_to_tell) and identity.launched_as()[0] == 0:
            warn_once("bypass", cover.bypassed(self._settings.on_fault, reason), about=reason)

    def _follow(self, event: events.Event) -> Replacement | None:
        """What the recorder did to keep the steps going."""
        self._tracker.binder.dropped.clear()
        match event:
            case events.Fetched(pass_, batch):
                self._tracker.add_fetch(pass_, batch, None)  # type: ignore[arg-type]
            case events.PassStarted(pass_, iterator):
                pass_.outlive_loader(iterator)
            case events.LimitDeclared() if self._is_gated:
                raise ValueError("a limit was declared after the recording had stopped")
        return self._tracker.handle(event)

    def _follow_training(self, event: events.Event) -> None:
        match event:
            case events.BackwardDone() | events.OptimizerStepped() if self._tracker.step:
                self._training.step_trained(self._tracker.step)
            case events.ForwardStarting(module):
                self._training.check(module)
            case events.FetchStarting(pass_) | events.PassEnded(pass_):
                self._training.fetch_starting(pass_)
                self._training.check()
                self._skips.try_again()

    def _under_skip(self, event: events.Event) -> Replacement | None:
        may_drop = self._reach.can_hold_back
        match event:
            case events.FetchFailed(pass_) if rebuilt := self._replacer.batch_after(event):
                answer = self._handle(events.Fetched(pass_, rebuilt.batch, rebuilt.indices))
                return answer if isinstance(answer, Replacement) else Replacement(rebuilt.batch)
            case events.ForwardStarting():
                self._replacer.before_forward(event)
            case events.ForwardFailed(_, error) if may_drop and (spare := self._replacer.inputs_after(event)):
                self._gate.flags.raise_on_host(causes.ERROR)
                found = describe_error(error)
                self._spared = replace(found, family=found.family or Family.HOST_ERROR)
                return Replacement(spare)
        return None

    def _at_gate(self, event: events.Event) -> Replacement | None:
        updates, models, step = self._updates, self._tracker.models, self._tracker.step
        match event:
            case events.FetchStarting() | events.ForwardStarting() if self._settings.on_fault == "stop":
                self._stop_at_known_fault()
            case events.DistributionRefused(distribution) if self._is_in_step() and self._reach.can_hold_back:
                is_scripts = would_be_caught(ValueError, fetched_at=self._training.fetched_at)
                if not is_scripts and check_distribution(distribution):
                    self._gate.flags.raise_on_host(causes.DISTRIBUTION)
                    return Replacement(distribution)
            case events.BackwardStarting():
                updates.before_backward()
            case events.BackwardDone():
                updates.after_backward(is_scaled=bool(step and step.scaler))
            case events.OptimizerStepping(optimizer, None):
                if not models.knows(optimizer):
                    models.add_optimizer(optimizer)
                updates.before_step(optimizer)
                self._confirm(Confirmer.catch_up)  # the wait has shown the earlier steps, whose state is still there
            case events.OptimizerStepping(optimizer, closure) if closure:
                return Replacement(functools.partial(_then_gate, closure, optimizer))
            case events.OptimizerStepped(optimizer) if not updates.after_step(optimizer):
                self._confirm(lambda confirmer: confirmer.state.note_update(self._tracker.steps))
            case events.ScalerStepping(scaler, optimizer) if updates.before_scaler_step(scaler, optimizer):
                return Replacement(None)
            case events.ScalerUpdating(scaler) if updates.keeps_scale(scaler):
                with waiting_allowed():  # as a number: a scaler that was given a torch.device refuses any tensor
                    return Replacement(scaler.get_scale())
        if updates.decisions >= _DECISIONS_BEFORE_COVER:
            self._tell_cover()
        return None

    def _stop_at_known_fault(self) -> None:
        """Of a step that has not come to the gate, as in an evaluation. With peers, it waits for the next update."""
        if code := self._confirm(Confirmer.take_fault):
            self._gate.note(code)
            if agreement.place_in_job()[1] == 1:
                self._updates.verdict = None
                self._updates.is_dropped(None)

    def _tell_cover(self) -> None:
        was_told, self._has_told_cover = self._has_told_cover, True
        if self._is_gated and not was_told and identity.launched_as()[0] == 0:
            peers = self._updates.peers if self._updates.decisions else None
            seen = {"has_optimizer": self._updates.has_optimizer, "sees_model": self._has_seen_model}
            write_line(cover.describe(self._settings.on_fault, peers, has_loader=self._has_loader, **seen))

    # What `Updates` tells its witness

    def update_dropped(self, verdict: Verdict) -> None:
        drop, step = causes.describe(verdict.code), self._tracker.steps
        message = f"dropped the update of step {step}: {drop.cause}"
        if agreement.place_in_job()[0] == verdict.rank:
            write_line(message + verdict.where)
        self._notify(Notice(kind="drop", step=step, message=message, field=drop.key))
        self._confirm(Confirmer.update_dropped, verdict, self._decisions_before_step)
        self._confirm(self._keep_shards, verdict)

    def _keep_shards(self, confirmer: Confirmer, verdict: Verdict) -> None:
        """For the replay of whichever rank is at fault. Only the first update of each cause has one."""
        if verdict.code not in self._causes_with_shards:
            self._causes_with_shards.add(verdict.code)
            if shards := confirmer.state.shards_for_peer(self._tracker.steps, self.recorder.spool.identity):
                documents.write(self.recorder.spool.folder / layout.SHARDS, shards)

    def stopping(self, verdict: Verdict, in_a_row: int) -> None:
        self._confirm(Confirmer.update_dropped, verdict, self._decisions_before_step)
        self._confirm(self._keep_shards, verdict)
        self._tracker.end_step()
        self._confirm(Confirmer.stopping, verdict, self._decisions_before_step - in_a_row)

    # What the tracker tells its observer

    def delivered(self, fetch: Fetch[Any]) -> None:
        self._record(self.recorder.delivered, fetch)

    def loose_batch(self, pass_: Pass, batch: Any, indices: Any) -> tuple[Any, None]:
        return self._record(self.recorder.loose_batch, pass_, batch, indices) or (None, None)

    def step_began(self, step: Step[Any], inputs: Any) -> None:
        self._record(self.recorder.step_began, step, inputs)
        if self._is_gated:
            self._protect(self._prepare)

    def _prepare(self) -> None:
        if self._decisions_before_step != self._updates.decisions or not self._has_waiting_steps:
            self._updates.buffers.save()
            self._has_waiting_steps = False
        self._decisions_before_step = self._updates.decisions

    def loss_known(self, step: Step[Any]) -> None:
        if self._is_gated and self._event is events.BackwardStarting and step.loss is not None:
            self._protect(self._gate.note_loss, step.loss)
        self._record(self.recorder.loss_known, step)
        step.loss = None

    def gradients_known(self, step: Step[Any]) -> None:
        self._record(self.recorder.gradients_known, step)

    def step_ended(self, step: Step[Any]) -> None:
        self._training.step_ended(step)
        self._reach.step_ended(step)
        if self._is_gated:
            self._protect(self._close, step)
        self._record(self.recorder.step_ended, step)

    def _close(self, step: Step[Any]) -> None:
        verdict = self._updates.verdict if self._decisions_before_step != self._updates.decisions else None
        waits = step.training and verdict is None
        # Where no fetch lies between two steps, what ran after the update may have prepared the next batch.
        leaves_flags = verdict is not None and self._event in (events.ForwardStarting, events.StepMarked)
        feeds_update = waits or self._settings.on_fault == "stop"
        code = self._gate.end_step(
            feeds_update=feeds_update, has_backward=step.backwards > 0, leaves_flags=leaves_flags
        )
        self._has_waiting_steps |= waits
        self._updates.step_ended()
        spared, self._spared = self._spared, None
        if self._is_recording:
            measures = self.recorder.measures
            measures.update, measures.error = self._decisions_before_step, spared
            measures.feeds_update = waits or bool(verdict and verdict.code)
            measures.has_passed_gate = verdict is not None and not verdict.code
            measures.is_left_to_script = waits and (not step.backwards or issubclass(self._event, events.ExitEvent))
            self._record(measures.put, "guard", code)


def _then_gate(closure: Callable[[], Any], optimizer: torch.optim.Optimizer) -> Any:
    loss = closure()
    boundary.emit(events.OptimizerStepping(optimizer))
    return loss
