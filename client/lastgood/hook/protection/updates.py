"""Lets each optimizer step through, drops it, or stops the job, by the gate's decision."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.errors import StoppedAtGateError
from lastgood.guards import agreement, causes
from lastgood.guards.agreement import Peers
from lastgood.guards.gate import Decision, Gate
from lastgood.hook.device import devices
from lastgood.hook.device.devices import CpuDevice
from lastgood.hook.device.gradient_norm import gradient_norm
from lastgood.hook.protection.buffers import SavedBuffers
from lastgood.hook.protection.healing import Healing
from lastgood.hook.protection.repeats import Repeats
from lastgood.records.kinds import Family
from lastgood.settings import Settings
from lastgood.steps.models import Models
from lastgood.tensors import statistics, torch_private

MAX_IN_A_ROW = 5
_MAX_ACCUMULATED = 1024  # backward passes before the first optimizer step


class Witness(Protocol):
    def gradients_read(self, norm: Tensor | float | None) -> None: ...

    def dropping(self, decision: Decision, times: int) -> None: ...

    def stopping(self, decision: Decision, in_a_row: int) -> None: ...


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Updates:
    """A round is one step of each optimizer. Once an update is dropped, so is the rest of its round."""

    def __init__(self, settings: Settings, gate: Gate, models: Models, healing: Healing, witness: Witness) -> None:
        self.buffers = SavedBuffers(models)
        self.repeats, self._healing = Repeats(), healing
        self.decisions = self.dropped = 0
        self._new_faults = 0  # of the dropped updates
        self.has_optimizer = self._had_gradients = False
        self.backwards = 0
        self._first_version: int | None = None  # of a weight
        self.decision: Decision | None = None  # until the next backward pass
        self.peers = Peers()  # who have that decision too
        self._settings, self._gate, self._models = settings, gate, models
        self._witness = witness
        self._in_a_row = self._lingering = 0
        self._round: set[int] = set()
        self._is_round_counted = False
        self._known_peers: tuple[int, dict[int, Peers]] = (-1, {})
        self._hidden: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._idle_scalers: weakref.WeakSet[Any] = weakref.WeakSet()

    def step_ended(self) -> None:
        self._lingering = 0

    def _begin_round(self) -> None:
        self._round, self.decision, self._lingering, self._is_round_counted = set(), None, 0, False

    def _peers_of(self, optimizer: Optimizer | None) -> Peers:
        if self._known_peers[0] != self._models.generation:
            self._known_peers = self._models.generation, {}
        known = self._known_peers[1]
        if id(optimizer) not in known:
            parameters = _parameters(optimizer) if optimizer else self._models.trained()
            known[id(optimizer)] = agreement.peers_of(parameters, self._models.called())
        return known[id(optimizer)]

    def _of_gradients(self) -> causes.Code:
        by_device: dict[torch.device, list[Tensor]] = {}
        for parameter in self._models.trained():
            by_device.setdefault(parameter.device, []).append(parameter)
        code: causes.Code = 0.0
        for parameters in by_device.values():
            norm = gradient_norm(parameters, devices.device_for(parameters[0]) or CpuDevice())
            code = causes.gravest(code, self._gate.code_if_non_finite(norm, causes.GRADIENT))
            if len(by_device) == 1:
                self._witness.gradients_read(norm)
        return code

    def _read(self, values: Tensor) -> list[float]:
        return (devices.device_for(values) or CpuDevice()).read(values)

    def is_dropped(self, optimizer: Optimizer | None, *, is_scaled: bool = False) -> bool:
        """Decides on this update.

        Raises BadBatchError to stop the job. Under loss scaling, a gradient that overflows is routine. Whether the
        ranks talk here depends only on the calls that the script makes, so they all do or none does.
        """
        if id(optimizer) in self._round:
            self._begin_round()
        peers = self._peers_of(optimizer)
        self.has_optimizer |= optimizer is not None
        if self.decision is None or not set(peers.groups) <= set(self.peers.groups):
            self._gate.note(self._lingering)
            has_news = self.dropped > 0 and self._healing.has_news()
            self.decision = self._gate.decide(0.0 if is_scaled else self._of_gradients(), peers, self._read, has_news)
            self.peers, self._lingering = peers, self.decision.code
            if self.decision.has_news:
                self._healing.share(self._whole_job() or Peers())
            self._act_on(self.decision)
            self.decisions += 1
        return bool(self.decision.code)

    def _whole_job(self) -> Peers | None:
        """The ranks of the newest decision, if those are all that there are."""
        return self.peers if self.peers.can_be_asked and self.peers.size >= agreement.place_in_job()[1] else None

    def _act_on(self, decision: Decision) -> None:
        if not decision.code:
            self._in_a_row = 0
            return
        self.buffers.restore()
        for gradient in statistics.gradients(self._models.trained()):
            gradient.detach().zero_()
        if self._is_round_counted:
            return
        self._is_round_counted, self._in_a_row = True, self._in_a_row + 1
        peers = self._whole_job() if self._settings.on_fault == "skip" else None
        times = 1 if peers is None else self.repeats.count(decision, peers)
        if (why := self._reason_to_stop(decision, is_new=times == 1)) is None:
            self.dropped, self._new_faults = self.dropped + 1, self._new_faults + (times == 1)
            return self._witness.dropping(decision, times)
        self._witness.stopping(decision, self._in_a_row)
        self._begin_round()  # the script may catch the error and go on
        self._in_a_row = 0
        drop = causes.describe(decision.code)
        message = f"lastgood stopped the run before the update: {drop.cause}{decision.where}{why}"
        raise StoppedAtGateError(message, drop.family if decision.is_own else Family.PEER_LOST)

    def _reason_to_stop(self, decision: Decision, is_new: bool) -> str | None:
        if self._settings.on_fault == "stop":
            return ""
        if not decision.is_shared:
            return ". It cannot drop the step on all ranks, since not all share this model through DDP or FSDP"
        if self._in_a_row >= MAX_IN_A_ROW:
            return f". The last {MAX_IN_A_ROW} steps have all failed: the model has diverged, or all its data is bad"
        if is_new and self._new_faults >= self._settings.skip_budget:
            repeats = ", not counting repeats" * (self.dropped > self._new_faults)
            return f". It has dropped {self._new_faults} steps{repeats}, which is its --skip-budget"
        return None

    def before_step(self, optimizer: Optimizer) -> None:
        """An optimizer passes over a parameter that has no gradient."""
        if self.is_dropped(optimizer):
            hidden = self._hidden.setdefault(id(optimizer), [])
            for parameter in _parameters(optimizer):
                if parameter.grad is not None:
                    hidden.append((parameter, parameter.grad))
                    parameter.grad = None
        self._round.add(id(optimizer))

    def before_backward(self) -> None:
        is_afresh = self._had_gradients and all(parameter.grad is None for parameter in self._models.trained())
        self._gate.note_backward(starts_afresh=is_afresh and self._settings.on_fault == "skip")
        self.decision, self.backwards = None, self.backwards + 1

    def after_backward(self, *, is_scaled: bool) -> None:
        """A script that updates by hand, or with a compiled optimizer, can only be given zeros for gradients."""
        peers = self._peers_of(None)
        is_sharded = peers.groups and not peers.replicated  # FSDP keeps gradients elsewhere while they accumulate
        self._had_gradients = not is_sharded and any(each.grad is not None for each in self._models.trained())
        if not self.has_optimizer and self._is_bypassed() and not torch_private.are_gradients_in_flight():
            self.is_dropped(None, is_scaled=is_scaled)
            self._round.add(id(None))

    def _is_bypassed(self) -> bool:
        version = sum(map(torch_private.version, self._models.trained()[-1:]))
        self._first_version = version if self._first_version is None else self._first_version
        return not self._models.optimizers() or version != self._first_version or self.backwards > _MAX_ACCUMULATED

    def after_step(self, optimizer: Optimizer) -> bool:
        """The script gets the gradients back as zeros, since it may log them. True if they were hidden."""
        hidden = self._hidden.pop(id(optimizer), None)
        for parameter, gradient in hidden or ():
            parameter.grad = gradient
        return hidden is not None

    def before_scaler_step(self, scaler: Any, optimizer: Optimizer) -> bool:
        if is_dropped := self.is_dropped(optimizer, is_scaled=True):
            self._round.add(id(optimizer))
            self._idle_scalers.add(scaler)
        return is_dropped

    def keeps_scale(self, scaler: Any) -> bool:
        """Whether the scale must stay, as after a dropped step: its NaN is no sign that the scale is too high."""
        is_idle = scaler in self._idle_scalers
        self._idle_scalers.discard(scaler)
        return is_idle
